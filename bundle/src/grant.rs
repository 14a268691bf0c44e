//! The GPUs that the engine or NVIDIA's toolkit gives a container by itself.

use std::path::Path;

use gpuslice_model::Result;
use gpuslice_model::application::{Grant, VISIBLE_DEVICES};
use gpuslice_model::request::{Device, Devices, bad_value};
use gpuslice_model::units::Minor;
use oci_spec::runtime::LinuxDeviceType;

use crate::spec::Spec;

/// Where the device plugin's volume-mounts strategy names each GPU.
pub const GRANT_MOUNTS: &str = "/var/run/nvidia-container-devices";

/// How gpuslice was reached, which says whether it can still add and remove GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Via {
    Shim,
    /// The next runtime is NVIDIA's, which acts on `NVIDIA_VISIBLE_DEVICES`.
    ShimBeforeToolkit,
    HookAlone,
}

pub(crate) fn read(spec: &Spec, via: Via, in_pod: bool) -> Result<Grant> {
    // A pod's author chooses where its volumes go, so a mount or a disk named like a node proves nothing.
    let bound = spec.mounts.iter().map(|mount| mount.destination()).filter(|_| !in_pod);
    let nodes = spec.devices.iter().filter(|device| device.typ() != LinuxDeviceType::B);
    let paths = nodes.map(|device| device.path()).chain(bound);
    let mut minors: Vec<Minor> = paths.filter_map(|path| card_minor(path)).collect();
    minors.sort_unstable();
    minors.dedup();
    // A privileged container has every node, which must not stretch its pod's slice over every card.
    let by_privilege = in_pod && spec.privileged && via != Via::HookAlone && minors.len() > 1;
    if !minors.is_empty() && !by_privilege {
        return Ok(Grant::Given(Devices::Listed(minors.into_iter().map(Device::Minor).collect())));
    }

    let (hooked, toolkit) = (spec.has_toolkit_hook(), has_toolkit(spec, via));
    let unnamed = if by_privilege || spec.may_open_cards { Grant::Unspecific } else { Grant::Nothing };
    if via == Via::HookAlone && !toolkit {
        return Ok(unnamed);
    }
    let mounted: Vec<&str> = (spec.mounts.iter())
        .filter(|mount| mount.source().as_deref() == Some(Path::new("/dev/null")))
        .filter_map(|mount| mount.destination().strip_prefix(GRANT_MOUNTS).ok()?.file_name()?.to_str())
        .collect();
    if !mounted.is_empty() {
        return parse(GRANT_MOUNTS, &mounted.join(",")).map(Grant::Given);
    }

    let variable = spec.variables.get(VISIBLE_DEVICES).map_or("", |text| text.trim());
    if matches!(variable, "" | "none" | "void") || (in_pod && !toolkit) {
        return Ok(unnamed);
    }
    Ok(match parse(VISIBLE_DEVICES, variable)? {
        Devices::All if !toolkit => unnamed,
        Devices::All if !hooked => Grant::Unspecific,
        devices if in_pod => Grant::Claimed(devices),
        devices => Grant::Given(devices),
    })
}

/// Whether the container is granted a GPU. Names that only the toolkit can read grant one where the toolkit is.
pub fn is_any(spec: &Spec, via: Via, in_pod: bool) -> bool {
    read(spec, via, in_pod).map_or_else(|_| has_toolkit(spec, via), |grant| grant != Grant::Nothing)
}

fn has_toolkit(spec: &Spec, via: Via) -> bool {
    spec.has_toolkit_hook() || via == Via::ShimBeforeToolkit
}

/// The N of `/dev/nvidiaN`.
pub fn card_minor(path: &Path) -> Option<Minor> {
    path.to_str()?.strip_prefix("/dev/nvidia")?.parse().ok().map(Minor)
}

/// Reads a list whose items may be CDI names, such as `nvidia.com/gpu=0`.
fn parse(name: &str, list: &str) -> Result<Devices> {
    let items: Vec<&str> = list.split(',').map(|item| item.rsplit('=').next().unwrap_or(item)).collect();
    items.join(",").parse().map_err(|why: String| bad_value(name, list, &why))
}
