//! What a bundle has of NVIDIA's already, and what it must not keep beside its slice.

use std::path::Path;

use gpuslice_bundle::{Spec, card_minor, foreign};
use gpuslice_host::driver::nodes;
use gpuslice_host::edits::{Driver, Gpus, ProgramFolder, USR_BIN};
use gpuslice_model::Result;
use gpuslice_model::cards::{DriverFile, Inventory, Location};
use gpuslice_model::slice::{Container, Slice};
use nix::sys::stat::makedev;
use nix::sys::statvfs::{FsFlags, statvfs};
use oci_spec::runtime::{LinuxDeviceType, Mount};

use crate::draft::Draft;
use crate::writer::{DEVICES, MOUNTS, RULES, path_at};
use crate::{drm, toolkit};

/// Finds all that a tenant's edits depend on.
pub fn describe<'a>(
    spec: &'a Spec,
    container: &Container,
    by_toolkit: bool,
    slice: &Slice,
    inventory: &'a Inventory,
) -> Result<Gpus<'a>> {
    let cards = slice.gpus.iter().map(|gpu| inventory.card(gpu.uuid)).collect::<Result<Vec<_>>>()?;
    let nodes = nodes::needed(&inventory.location, &cards)?;
    let mounts_driver = |mount: &Mount| {
        let name = mount.destination().file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libcuda.so") || mount.destination() == Path::new("/usr/local/nvidia")
    };
    let driver = if spec.mounts.iter().any(mounts_driver) {
        Driver::Present
    } else if by_toolkit {
        Driver::ByToolkit
    } else {
        let root = container.bundle.join(&spec.root);
        let missing = inventory.programs.iter().filter(|program| !finds_hosts_own(spec, program));
        let programs = missing.map(|program| (program, folder_for(program, spec, &root))).collect();
        Driver::Missing { folder: spec.driver_folder(), libraries: &inventory.libraries, programs }
    };
    Ok(Gpus { cards, nodes, driver, variables: &spec.variables })
}

/// Whether the container has the program where the host has it, and in its `PATH`, as under `gpuslice run`.
fn finds_hosts_own(spec: &Spec, program: &DriverFile) -> bool {
    let in_place = |mount: &Mount| mount.source().as_ref() == Some(mount.destination());
    let mut folders = spec.variables.get("PATH").into_iter().flat_map(std::env::split_paths);
    spec.mount_over(&program.path).is_some_and(in_place)
        && folders.any(|folder| folder.join(&program.name) == program.path)
}

/// A mount point in a `/usr/bin` that is not the image's would be made in the host's own folder.
fn folder_for(program: &DriverFile, spec: &Spec, root: &Path) -> ProgramFolder {
    let writable = statvfs(root).is_ok_and(|root| !root.flags().contains(FsFlags::ST_RDONLY));
    let is_hosts = root.canonicalize().is_ok_and(|root| root == Path::new("/"));
    let is_mounted = spec.mount_over(Path::new(USR_BIN).join(&program.name)).is_some();
    if writable && !is_hosts && !is_mounted { ProgramFolder::UsrBin } else { ProgramFolder::Ours }
}

/// Takes from the bundle every card but the slice's, and any other limiter.
pub fn confine(draft: &mut Draft, spec: &Spec, gpus: &Gpus, location: &Location) -> Result<()> {
    let is_others = |minor| gpus.cards.iter().all(|card| card.minor != minor);
    let has_drm = spec.devices.iter().any(|device| device.path().starts_with("/dev/dri"));
    let drm = if has_drm { drm::nodes(location) } else { Vec::new() };
    for device in spec.devices.iter().filter(|device| device.typ() != LinuxDeviceType::B) {
        let number = makedev(device.major().cast_unsigned(), device.minor().cast_unsigned());
        let card = card_minor(device.path()).or_else(|| Some(drm.iter().find(|(node, _)| *node == number)?.1));
        if card.is_some_and(is_others) {
            draft.remove(RULES, |rule| {
                rule["allow"] == true && rule["major"] == device.major() && rule["minor"] == device.minor()
            });
            draft.remove(DEVICES, |entry| path_at(entry, "path") == device.path());
        }
    }
    draft.remove(MOUNTS, |mount| card_minor(path_at(mount, "destination")).is_some_and(is_others));
    toolkit::remove_gpu_mounts(draft);

    if let Some(others) = foreign::preload_without_hami(&spec.variables) {
        draft.set_variable("LD_PRELOAD", &others)?;
    }
    Ok(())
}
