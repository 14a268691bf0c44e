//! The GPUs that the engine or NVIDIA's toolkit gives a container by itself.

use std::collections::BTreeSet;
use std::path::Path;

use gpuslice_model::Result;
use gpuslice_model::application::{Grant, VISIBLE_DEVICES};
use gpuslice_model::request::{Device, Devices, bad_value};
use gpuslice_model::units::Minor;
use oci_spec::runtime::LinuxDeviceType;

use crate::spec::Spec;
use crate::toolkit::{ACCEPTS_ALL, GRANT_MOUNTS, Toolkit, gpu, in_lists, in_mount};

/// How gpuslice was reached, which says whether it can still add and remove GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Via<'a> {
    Shim,
    /// NVIDIA's toolkit comes next, as a runtime or a hook. What it would not grant is no grant.
    ShimBeforeToolkit(&'a Toolkit),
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

    let toolkit = toolkit(spec, via);
    let unnamed = if by_privilege || spec.may_open_cards { Grant::Unspecific } else { Grant::Nothing };
    if via == Via::HookAlone && toolkit.is_none() {
        return Ok(unnamed);
    }
    let written_by_tenant = if in_pod { Grant::Claimed } else { Grant::Given };

    // As in the toolkit, the first of these three that names any device is the only one that counts.
    let annotated = toolkit.map(|toolkit| toolkit.in_annotations(spec));
    if let Some(names) = annotated.filter(|names| !names.is_empty()) {
        return Ok(parse("the CDI annotation", &names)?.map_or(unnamed, written_by_tenant));
    }
    let mounts = spec.mounts.iter().filter(|_| toolkit.is_none_or(|toolkit| toolkit.accepts_mounts));
    let mounted: Vec<String> = mounts.filter_map(in_mount).filter(|name| !name.starts_with("imex/")).collect();
    if !mounted.is_empty() {
        return Ok(parse(GRANT_MOUNTS, &mounted)?.map_or(unnamed, Grant::Given));
    }
    let names = match toolkit {
        Some(toolkit) => toolkit.in_variables(spec),
        None => in_lists(spec.variables.get(VISIBLE_DEVICES).filter(|_| !in_pod)),
    };
    Ok(match parse(VISIBLE_DEVICES, &names)? {
        None => unnamed,
        Some(Devices::All) if toolkit.is_none() => unnamed,
        Some(Devices::All) if spec.toolkit_hook().is_none() => Grant::Unspecific,
        Some(devices) => written_by_tenant(devices),
    })
}

/// Whether the container is granted a GPU. Names that only the toolkit can read grant one where the toolkit is.
pub fn is_any(spec: &Spec, via: Via, in_pod: bool) -> bool {
    read(spec, via, in_pod).map_or_else(|_| toolkit(spec, via).is_some(), |grant| grant != Grant::Nothing)
}

fn toolkit<'a>(spec: &Spec, via: Via<'a>) -> Option<&'a Toolkit> {
    match via {
        Via::ShimBeforeToolkit(toolkit) => Some(toolkit),
        Via::Shim | Via::HookAlone => spec.toolkit_hook().map(|_| &ACCEPTS_ALL),
    }
}

/// The N of `/dev/nvidiaN`.
pub fn card_minor(path: &Path) -> Option<Minor> {
    path.to_str()?.strip_prefix("/dev/nvidia")?.parse().ok().map(Minor)
}

/// The GPUs among these devices, if there are any. One that is named twice counts once.
fn parse(source: &str, names: &[impl AsRef<str>]) -> Result<Option<Devices>> {
    let mut seen = BTreeSet::new();
    let gpus: Vec<&str> = names.iter().filter_map(|name| gpu(name.as_ref())).filter(|gpu| seen.insert(*gpu)).collect();
    let list = if seen.contains("all") { "all".into() } else { gpus.join(",") };
    (!gpus.is_empty()).then(|| list.parse().map_err(|why: String| bad_value(source, &list, &why))).transpose()
}
