//! What NVIDIA's container toolkit would make of a bundle. This follows `VisibleDevices` of its version 1.20, in
//! `internal/config/image/cuda_image.go`.

use std::path::Path;

use oci_spec::runtime::Mount;

use gpuslice_model::application::VISIBLE_DEVICES;

use crate::spec::Spec;

/// Where the device plugin's volume-mounts strategy names each device.
pub const GRANT_MOUNTS: &str = "/var/run/nvidia-container-devices";
/// With the value `enabled`, each has the toolkit add devices that gpuslice does not.
const FEATURES: [&str; 4] = ["NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_GDRCOPY", "NVIDIA_NVSWITCH"];

/// The requests that the toolkit's config has it accept.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Toolkit {
    /// Otherwise variables count only in a container that has `CAP_SYS_ADMIN`.
    pub accepts_variables: bool,
    pub accepts_mounts: bool,
    /// Of the annotations that name CDI devices.
    pub annotation_prefixes: Vec<String>,
    /// It ignores all of those annotations unless each name in them has its kind, as in the mode `auto`.
    pub needs_kinds: bool,
    /// Variables that it reads in place of `NVIDIA_VISIBLE_DEVICES`, if the container has any.
    pub swarm_variables: Vec<String>,
}

/// Stands for a toolkit that can no longer be kept from adding a GPU, whatever its config says.
pub(crate) static ACCEPTS_ALL: Toolkit = Toolkit {
    accepts_variables: true,
    accepts_mounts: true,
    annotation_prefixes: Vec::new(),
    needs_kinds: false,
    swarm_variables: Vec::new(),
};

impl Toolkit {
    pub fn reads_variables(&self, spec: &Spec) -> bool {
        self.accepts_variables || spec.has_sys_admin
    }

    /// The variables in which it would look for devices.
    pub fn variables(&self, spec: &Spec) -> Vec<&str> {
        let swarm = self.swarm_variables.iter().map(String::as_str);
        let swarm: Vec<&str> = swarm.filter(|name| spec.variables.contains_key(*name)).collect();
        if swarm.is_empty() { vec![VISIBLE_DEVICES] } else { swarm }
    }

    /// The devices that it would read from variables.
    pub fn in_variables<'a>(&self, spec: &'a Spec) -> Vec<&'a str> {
        let lists: Vec<&String> = self.variables(spec).iter().filter_map(|name| spec.variables.get(*name)).collect();
        let has = |name| spec.variables.get(name).is_some_and(|text| !text.is_empty());
        match &lists[..] {
            _ if !self.reads_variables(spec) => Vec::new(),
            // An image that is older than the variable gets every card.
            [] if has("CUDA_VERSION") && !has("NVIDIA_REQUIRE_CUDA") => vec!["all"],
            _ => in_lists(lists),
        }
    }

    /// The annotations in which it would look for devices, with their values.
    pub fn annotations<'a>(&self, spec: &'a Spec) -> impl Iterator<Item = (&'a String, &'a String)> {
        spec.annotations.iter().filter(|(name, _)| self.annotation_prefixes.iter().any(|start| name.starts_with(start)))
    }

    /// The devices that it would read from annotations.
    pub fn in_annotations<'a>(&self, spec: &'a Spec) -> Vec<&'a str> {
        let names = in_lists(self.annotations(spec).map(|(_, list)| list));
        let has_kind = |name: &&str| name.split_once('=').is_some_and(|(kind, _)| kind.contains('/'));
        if self.needs_kinds && !names.iter().all(has_kind) { Vec::new() } else { names }
    }

    /// Whether the container asks for more than cards and their driver, in a way that the toolkit would accept.
    pub fn is_asked_for_more(&self, spec: &Spec) -> bool {
        let list = |name| in_lists(spec.variables.get(name));
        FEATURES.iter().any(|name| list(*name) == ["enabled"])
            || (self.reads_variables(spec) && list("NVIDIA_IMEX_CHANNELS").iter().any(|channel| *channel != "all"))
            || (self.accepts_mounts && spec.mounts.iter().filter_map(in_mount).any(|name| name.starts_with("imex/")))
    }
}

/// The devices in lists such as that of `NVIDIA_VISIBLE_DEVICES`.
pub fn in_lists<'a>(lists: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    let names = lists.into_iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty());
    let names: Vec<&str> = names.collect();
    match names.iter().find(|name| matches!(**name, "all" | "none")) {
        _ if names.contains(&"void") => Vec::new(),
        Some(&"all") => vec!["all"],
        Some(_) => Vec::new(),
        None => names,
    }
}

/// The device that a mount names. A CDI name comes as `nvidia.com/gpu=0`, however it was written.
pub fn in_mount(mount: &Mount) -> Option<String> {
    mount.source().as_deref().filter(|source| *source == Path::new("/dev/null"))?;
    let name = mount.destination().strip_prefix(GRANT_MOUNTS).ok()?.to_str().filter(|name| !name.is_empty())?;
    Some(match name.strip_prefix("cdi/") {
        Some(name) if name.contains('=') => name.into(),
        Some(name) => name.rsplit_once('/').map(|(kind, device)| format!("{kind}={device}"))?,
        None => name.into(),
    })
}

/// The GPU that a device's name stands for: `0` for `nvidia.com/gpu=0`. Other kinds of device have numbers too.
pub fn gpu(name: &str) -> Option<&str> {
    let is_nvidias = |kind: &str| kind.ends_with("nvidia.com/gpu") || kind.contains("nvidia.com/gpu.");
    match name.split_once('=') {
        Some((kind, device)) => (is_nvidias(kind) || kind == "gpuslice.dev/gpu").then_some(device),
        None => (!name.starts_with("imex/")).then_some(name),
    }
}
