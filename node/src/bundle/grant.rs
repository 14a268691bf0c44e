//! The GPUs that the engine or NVIDIA's toolkit gives a container by itself.

use std::path::Path;

use oci_spec::runtime::LinuxDeviceType;
use serde_json::Value;

use super::{Engine, Spec};
use crate::Result;
use crate::request::{Device, Devices, bad_value};
use crate::units::Minor;

pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// Where the device plugin's volume-mounts strategy names each GPU.
pub const GRANT_MOUNTS: &str = "/var/run/nvidia-container-devices";
/// The major number of the cards' nodes, which is fixed.
const MAJOR: i64 = 195;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Grant {
    /// The container gets no GPU unless gpuslice adds one.
    Nothing,
    /// It would get every GPU, but only by privilege, by a rule for them all, or on the word of the `all` that CUDA images carry.
    Unspecific,
    /// Named in a pod's variable: by the device plugin, or by the tenant.
    Claimed(Devices),
    /// Named where no tenant writes.
    Given(Devices),
}

impl Grant {
    pub fn read(spec: &Spec, engine: Engine, in_pod: bool) -> Result<Self> {
        // A pod's author chooses where its volumes go, so a mount or a disk named like a node proves nothing.
        let bound = spec.mounts.iter().map(|mount| mount.destination()).filter(|_| !in_pod);
        let nodes = spec.devices.iter().filter(|device| device.typ() != LinuxDeviceType::B);
        let paths = nodes.map(|device| device.path()).chain(bound);
        let mut minors: Vec<Minor> = paths.filter_map(|path| card_minor(path)).collect();
        minors.sort_unstable();
        minors.dedup();
        // A privileged container has every node, which must not stretch its pod's slice over every card.
        let by_privilege = in_pod && spec.privileged && engine != Engine::HookAlone && minors.len() > 1;
        if !minors.is_empty() && !by_privilege {
            return Ok(Self::Given(Devices::Listed(minors.into_iter().map(Device::Minor).collect())));
        }

        let (hooked, toolkit) = (spec.has_toolkit_hook(), has_toolkit(spec, engine));
        let unnamed = if by_privilege || spec.may_open_cards { Self::Unspecific } else { Self::Nothing };
        if engine == Engine::HookAlone && !toolkit {
            return Ok(unnamed);
        }
        let mounted: Vec<&str> = (spec.mounts.iter())
            .filter(|mount| mount.source().as_deref() == Some(Path::new("/dev/null")))
            .filter_map(|mount| mount.destination().strip_prefix(GRANT_MOUNTS).ok()?.file_name()?.to_str())
            .collect();
        if !mounted.is_empty() {
            return parse(GRANT_MOUNTS, &mounted.join(",")).map(Self::Given);
        }

        let variable = spec.variables.get(VISIBLE_DEVICES).map_or("", |text| text.trim());
        if matches!(variable, "" | "none" | "void") || (in_pod && !toolkit) {
            return Ok(unnamed);
        }
        Ok(match parse(VISIBLE_DEVICES, variable)? {
            Devices::All if !toolkit => unnamed,
            Devices::All if !hooked => Self::Unspecific,
            devices if in_pod => Self::Claimed(devices),
            devices => Self::Given(devices),
        })
    }

    /// Whether the container is granted a GPU. Names that only the toolkit can read grant one where the toolkit is.
    pub fn is_any(spec: &Spec, engine: Engine, in_pod: bool) -> bool {
        Self::read(spec, engine, in_pod).map_or_else(|_| has_toolkit(spec, engine), |grant| grant != Self::Nothing)
    }

    pub fn devices(&self) -> Option<&Devices> {
        match self {
            Self::Claimed(devices) | Self::Given(devices) => Some(devices),
            Self::Nothing | Self::Unspecific => None,
        }
    }
}

fn has_toolkit(spec: &Spec, engine: Engine) -> bool {
    spec.has_toolkit_hook() || engine == Engine::ShimBeforeToolkit
}

/// Whether a rule of the device cgroup names the cards' major number and no minor one, for more than `mknod`.
pub(super) fn opens_every_card(rule: &Value) -> bool {
    let opens = rule["allow"] == true && rule["access"].as_str().is_none_or(|access| access.contains(['r', 'w']));
    opens && rule["type"] != "b" && rule["major"] == MAJOR && rule["minor"].as_i64().is_none_or(|minor| minor < 0)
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
