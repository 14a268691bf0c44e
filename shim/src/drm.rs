//! The cards' nodes in `/dev/dri`, which CDI gives along with `/dev/nvidiaN`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpuslice_model::cards::Location;
use gpuslice_model::units::Minor;

/// The device number of each such node, with its card. As in NVIDIA's toolkit, the PCI address ties the two together.
pub fn nodes(location: &Location) -> Vec<(u64, Minor)> {
    // A driver in a container has a /dev of its own, and CDI may have taken the nodes from either.
    let roots = || location.nodes.parent().into_iter().chain([Path::new("/")]);
    let cards = roots().find_map(|root| root.join("proc/driver/nvidia/gpus").read_dir().ok());
    let mut nodes = Vec::new();
    for card in cards.into_iter().flatten().flatten() {
        let text = fs::read_to_string(card.path().join("information")).unwrap_or_default();
        let minor = text.lines().find_map(|line| line.strip_prefix("Device Minor:")?.trim().parse().ok());
        let Some(minor) = minor.map(Minor) else { continue };
        for kind in ["card", "render"] {
            let link = format!("dev/dri/by-path/pci-{}-{kind}", card.file_name().display());
            nodes.extend(roots().find_map(|root| root.join(&link).metadata().ok()).map(|node| (node.rdev(), minor)));
        }
    }
    nodes
}
