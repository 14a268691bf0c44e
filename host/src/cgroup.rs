//! A container's cgroup, and the processes in it.

#![forbid(unsafe_code)]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpuslice_model::process::Cgroup;
use gpuslice_model::units::HostPid;

use crate::process::read;

/// How many cgroups of one container are searched. A tenant can make any number.
const MAX_CGROUPS: usize = 1024;

/// The cgroup that a new container's first process has to itself, on cgroup v1, v2 or a mix of the two.
pub fn of(pid: HostPid) -> Option<Cgroup> {
    read(format!("/proc/{pid}/cgroup")).ok()?.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let hierarchies = if controllers.is_empty() { &["", "unified"][..] } else { &[controllers] };
        hierarchies.iter().find_map(|hierarchy| {
            let path = Path::new("/sys/fs/cgroup").join(hierarchy).join(path.trim_start_matches('/'));
            let inode = fs::metadata(&path).ok()?.ino();
            (members(&path)? == [pid]).then_some(Cgroup { path, inode })
        })
    })
}

/// The processes in it and below it. `None` if it is gone, or cannot be seen from here.
pub fn processes(cgroup: &Cgroup) -> Option<Vec<HostPid>> {
    let folder = fs::metadata(&cgroup.path).ok().filter(|folder| folder.ino() == cgroup.inode)?;
    let mut processes = members(&cgroup.path)?;
    // A folder has two links, and one more for each folder in it.
    let mut pending = if folder.nlink() > 2 { children(&cgroup.path) } else { Vec::new() };
    for _ in 0..MAX_CGROUPS {
        let Some(path) = pending.pop() else { break };
        processes.extend(members(&path).unwrap_or_default());
        pending.extend(children(&path));
    }
    Some(processes)
}

fn members(cgroup: &Path) -> Option<Vec<HostPid>> {
    Some(read(cgroup.join("cgroup.procs")).ok()?.lines().filter_map(|pid| pid.parse().ok().map(HostPid)).collect())
}

fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}
