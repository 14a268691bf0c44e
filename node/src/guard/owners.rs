//! Which slice each process on a card belongs to, kept from one look to the next.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::time::{Duration, Instant, SystemTime};

use crate::Result;
use crate::config::Config;
use crate::processes::Processes;
use crate::slice::Slice;
use crate::state::Store;
use crate::units::HostPid;

/// How long the records are kept when nothing shows a change.
const LONGEST_KEPT: Duration = Duration::from_secs(60);
/// A file's time is coarse, so a change this soon after another may leave it as it is.
const TIME_GRAIN: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Owners {
    /// As they were at the last [`Owners::refresh`].
    pub slices: Vec<Slice>,
    /// When they were read, and the state folder's time then. Every change of a record makes and removes a file there.
    read: Option<(Instant, SystemTime)>,
    /// Positions in `slices`; `None` for a process of no slice.
    by_pid: HashMap<HostPid, Option<usize>>,
}

impl Owners {
    /// Makes sure that the owner of each of these processes is known. Returns whether it had to find them out again.
    pub fn refresh(&mut self, config: &Config, pids: &HashSet<HostPid>) -> Result<bool> {
        let changed = fs::metadata(&config.state_dir).and_then(|folder| folder.modified()).ok();
        if !self.read.is_some_and(|(at, then)| Some(then) == changed && at.elapsed() < LONGEST_KEPT) {
            let settled = changed.filter(|changed| !changed.elapsed().is_ok_and(|age| age < TIME_GRAIN));
            self.slices = Store::new(config).slices()?;
            self.read = settled.map(|changed| (Instant::now(), changed));
            self.by_pid.clear();
        }
        self.by_pid.retain(|pid, _| pids.contains(pid));
        if self.by_pid.len() == pids.len() {
            return Ok(false);
        }
        self.by_pid = pids.iter().map(|&pid| (pid, None)).collect();
        let processes = Processes::default();
        for (position, slice) in self.slices.iter().enumerate() {
            for pid in slice.tenants().flat_map(|member| processes.host_pids(member)) {
                self.by_pid.entry(pid).and_modify(|owner| *owner = Some(position));
            }
        }
        Ok(true)
    }

    /// Makes the next refresh read everything again.
    pub fn forget(&mut self) {
        self.read = None;
    }

    /// The position in `slices` of the process's slice.
    pub fn of(&self, pid: HostPid) -> Option<usize> {
        self.by_pid.get(&pid).copied().flatten()
    }
}
