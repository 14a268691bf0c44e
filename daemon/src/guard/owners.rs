//! Which slice each process on a card belongs to, kept from one look to the next.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use gpuslice_host::members::Processes;
use gpuslice_host::store::Store;
use gpuslice_host::store::stamp::Stamp;
use gpuslice_model::Result;
use gpuslice_model::slice::Slice;
use gpuslice_model::units::HostPid;

/// How long the records are kept when nothing shows a change.
const LONGEST_KEPT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Owners {
    /// As they were at the last [`Owners::refresh`].
    pub slices: Vec<Slice>,
    /// When they were read, and their stamp then.
    read: Option<(Instant, Stamp)>,
    /// Positions in `slices`; `None` for a process of no slice.
    by_pid: HashMap<HostPid, Option<usize>>,
}

impl Owners {
    /// Makes sure that the owner of each of these processes is known. Returns whether it had to find them out again.
    pub fn refresh(&mut self, store: Store, pids: &HashSet<HostPid>) -> Result<bool> {
        let stamp = store.stamp();
        let is_kept = |(at, then): &(Instant, Stamp)| Some(then) == stamp.as_ref() && at.elapsed() < LONGEST_KEPT;
        if self.read.as_ref().is_some_and(is_kept) {
            self.by_pid.retain(|pid, _| pids.contains(pid));
            if self.by_pid.len() == pids.len() {
                return Ok(false);
            }
        } else {
            self.slices = store.slices()?;
            self.read = stamp.map(|stamp| (Instant::now(), stamp));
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
