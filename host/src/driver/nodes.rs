//! The driver's device nodes.

#![forbid(unsafe_code)]

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use gpuslice_model::cards::{Card, Location};
use gpuslice_model::{Error, Result};
use nix::sys::stat::{Mode, SFlag, major, makedev, minor, mknod};

use super::files::{self, CONTROL};
use crate::process;

const UVM: &str = "nvidia-uvm";
const UVM_TOOLS: &str = "nvidia-uvm-tools";
const MODPROBE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceNode {
    /// In the container.
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub major: u64,
    pub minor: u64,
}

/// The nodes that CUDA needs to use these cards.
pub fn needed(location: &Location, cards: &[&Card]) -> Result<Vec<DeviceNode>> {
    if find(location, UVM).is_none() {
        make_uvm(location);
    }
    let names =
        [CONTROL.into(), UVM.into()].into_iter().chain(cards.iter().map(|card| format!("nvidia{}", card.minor)));
    let required = names.map(|name: String| {
        let cure = if name == UVM { "nvidia-modprobe -u -c 0" } else { "nvidia-smi" };
        let missing = || Error::host(format!("{} is missing", location.nodes.join(&name).display()));
        find(location, &name).ok_or_else(|| missing().with_cure(format!("run `{cure}` as root to make it")))
    });
    let nodes = required.chain(find(location, UVM_TOOLS).map(Ok)).collect::<Result<Vec<_>>>()?;
    nodes.iter().for_each(|node| link_by_number(location, node));
    Ok(nodes)
}

/// runc 1.1.3 to 1.1.6, and any runc under systemd before 240, tell systemd only of nodes that `/dev/char` has. The
/// container would lose the others at `systemctl daemon-reload`, and udev makes no links for NVIDIA's.
fn link_by_number(location: &Location, node: &DeviceNode) {
    // This fails where the link is there already, and where there is no udev.
    let _ = symlink(&node.host_path, location.nodes.join(format!("char/{}:{}", node.major, node.minor)));
}

fn find(location: &Location, name: &str) -> Option<DeviceNode> {
    let host_path = location.nodes.join(name);
    let device = fs::metadata(&host_path).ok().filter(|node| node.file_type().is_char_device())?.rdev();
    Some(DeviceNode { path: Path::new("/dev").join(name), host_path, major: major(device), minor: minor(device) })
}

/// Nothing makes the UVM nodes at boot: libcuda does on its first use, which it cannot do from a container.
/// The caller reports a failure, as a missing node.
fn make_uvm(location: &Location) {
    if let Some(modprobe) = files::program(location, "nvidia-modprobe") {
        let mut command = Command::new(&modprobe);
        if let Ok(mut child) = command.args(["-u", "-c", "0"]).env_clear().stdout(Stdio::null()).spawn()
            && process::wait_within(&mut child, MODPROBE_TIMEOUT).is_none()
        {
            log::warn!("{} has not ended in {MODPROBE_TIMEOUT:?}", modprobe.display());
            let _ = child.kill();
        }
    }
    let devices = fs::read_to_string("/proc/devices").unwrap_or_default();
    let number = devices.lines().find_map(|line| line.strip_suffix(UVM)?.trim().parse().ok());
    let Some(number) = number else { return };
    for (name, minor) in [(UVM, 0), (UVM_TOOLS, 1)] {
        let path = location.nodes.join(name);
        if mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(number, minor)).is_ok() {
            let _ = fs::set_permissions(&path, fs::Permissions::from_mode(0o666));
        }
    }
}
