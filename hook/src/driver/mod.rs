//! Has a container's programs find the driver's files that its spec mounts.
//!
//! All that is left in the container's layer leads into one folder, [`SHOWN`], which is a mount. So in an image that is
//! made of the layer, nothing passes for a driver.

mod cache;
mod compat;
mod links;
mod mounted;
mod stale;

use std::io;
use std::path::Path;

use gpuslice_bundle::Spec;
use gpuslice_host::driver::files::CUDA;
use gpuslice_host::ld_cache;
use gpuslice_model::cards::Inventory;
use gpuslice_model::requirement::{self, Offer};
use gpuslice_model::units::Uuid;
use gpuslice_model::{Context, Result, capability};

use crate::mounts::Tree;
use crate::rootfs::Rootfs;
use compat::Compat;
use mounted::{Mounted, SHOWN, or_log};

const NIX_STORE: &str = "/nix/store";
/// Nix's loader reads no cache of ours. Its programs that link the driver have this folder in their search path.
const NIX_DRIVER: &str = "/run/opengl-driver/lib";

/// Does nothing for a container that has its driver from elsewhere.
pub fn provide(rootfs: &mut Rootfs, spec: &Spec, inventory: &Inventory, cards: &[Uuid]) -> Result<()> {
    let mut mounted = Mounted::of(spec);
    if mounted.libraries.is_empty() {
        return Ok(());
    }
    let compat = Compat::find(rootfs, inventory, cards);
    capability::check(&spec.variables)?;
    check_requirements(spec, inventory, cards, compat.as_ref())?;

    let describe = || format!("cannot add the driver to {SHOWN} and {}", ld_cache::PATH);
    if let Some(compat) = &compat {
        compat.mount(rootfs, &mut mounted).context(|| "cannot use the image's compat driver")?;
    }
    let theirs = cache::of_the_image(rootfs).context(describe)?;
    let aliases = links::aliases(&mounted, inventory, compat.as_ref().map(|compat| compat.version.as_str()));
    links::fill(rootfs, &mounted, &aliases, inventory).context(describe)?;
    let listed = cache::write(rootfs, &mounted, &aliases, &theirs).context(describe)?;
    show(rootfs, &mounted).context(describe)?;
    cache::switch(rootfs, &listed).context(describe)?;

    // Programs that ask the loader need none of this, so an odd image still starts.
    let version = compat.as_ref().map_or(&inventory.driver_version, |compat| &compat.version);
    stale::cover(rootfs, spec, &links::names(&mounted, &aliases).collect::<Vec<_>>(), &theirs, version);
    links::spread(rootfs, &mounted, &aliases, inventory);
    Ok(())
}

fn check_requirements(spec: &Spec, inventory: &Inventory, cards: &[Uuid], compat: Option<&Compat>) -> Result<()> {
    let traits = &inventory.traits;
    let cuda = compat.and_then(|compat| compat.cuda.as_deref()).or(traits.cuda.as_deref());
    cards.iter().try_for_each(|card| {
        let (arch, brand) = (traits.arch.get(card).map(String::as_str), traits.brand.get(card).map(String::as_str));
        requirement::check(&spec.variables, Offer { driver: &inventory.driver_version, cuda, arch, brand })
    })
}

fn show(rootfs: &mut Rootfs, mounted: &Mounted) -> io::Result<()> {
    let show_at =
        |rootfs: &mut Rootfs, path: &str| rootfs.mount(Tree::of_file(rootfs.resolve(&mounted.folder)?)?, path.as_ref());
    show_at(rootfs, SHOWN)?;
    if rootfs.resolve(NIX_STORE).is_ok() && rootfs.resolve(Path::new(NIX_DRIVER).join(CUDA)).is_err() {
        or_log(NIX_DRIVER.as_ref(), show_at(rootfs, NIX_DRIVER).map(drop));
    }
    Ok(())
}
