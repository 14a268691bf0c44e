//! How a record names a process and a cgroup.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::units::HostPid;

/// One process, told apart from any later one with its PID.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: HostPid,
    pub start_ticks: u64,
    pub boot_id: String,
    /// The PID namespace in which `pid` has its meaning.
    pub seen_from: u64,
}

/// A container's cgroup, told apart from any later one at its path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroup {
    pub path: PathBuf,
    pub inode: u64,
}
