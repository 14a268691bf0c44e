//! Gathers what the driver and the ledgers say of one card.

use std::collections::{BTreeMap, HashMap};

use nvml_wrapper::enums::device::UsedGpuMemory;

use super::owners::Owners;
use super::verdict::{self, Listed, SliceOnCard};
use crate::config::Config;
use crate::driver::{Card, Nvml};
use crate::slice::Slice;
use crate::status::{Observer, SliceStatus};
use crate::units::{Bytes, HostPid, Uuid};
use crate::{Context, Result};

/// The driver's word on one card.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reading {
    pub card: Uuid,
    used: Bytes,
    pub processes: BTreeMap<HostPid, Bytes>,
}

impl Reading {
    /// The lists of processes cost the driver far more than the total. While that is as in `steady`, they are not asked for.
    pub fn take(nvml: &Nvml, card: &Card, steady: &[Self]) -> Result<Self> {
        let describe = || format!("NVML does not list the processes on GPU {}", card.nvml_index);
        let device = nvml.device(card.nvml_index).context(describe)?;
        let used = Bytes(device.memory_info().context(describe)?.used);
        if let Some(same) = steady.iter().find(|reading| reading.card == card.uuid && reading.used == used) {
            return Ok(same.clone());
        }
        let compute = device.running_compute_processes().context(describe)?;
        // A process that is on both lists has one figure.
        let listed = compute.into_iter().chain(device.running_graphics_processes().unwrap_or_default());
        let processes = listed.filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((HostPid(process.pid), Bytes(bytes))),
            UsedGpuMemory::Unavailable => None,
        });
        Ok(Self { card: card.uuid, used, processes: processes.collect() })
    }

    /// The slices on this card, and the card as a verdict needs it. `None`, with no ledger read, if no slice is suspect.
    pub fn examine<'a>(&self, config: &Config, owners: &'a Owners) -> Option<(Vec<&'a Slice>, verdict::Evidence)> {
        let mut by_owner = HashMap::<Option<usize>, Vec<(HostPid, Bytes)>>::new();
        for (&pid, &seen) in &self.processes {
            let owner = owners.of(pid).filter(|&position| owners.slices[position].on(self.card).is_some());
            by_owner.entry(owner).or_default().push((pid, seen));
        }
        let is_suspect = |(owner, processes): (&Option<usize>, &Vec<(HostPid, Bytes)>)| {
            let limit = owner.and_then(|position| owners.slices[position].on(self.card)?.memory);
            let seen = processes.iter().map(|&(_, seen)| seen).sum();
            limit.is_some_and(|limit| verdict::is_suspect(seen, processes.len(), limit))
        };
        if !by_owner.iter().any(is_suspect) {
            return None;
        }

        let observer = Observer::new(config);
        let present = owners.slices.iter().enumerate().filter_map(|(owner, slice)| {
            let position = slice.gpus.iter().position(|gpu| gpu.uuid == self.card)?;
            let processes = by_owner.remove(&Some(owner)).unwrap_or_default();
            Some((slice, on_card(slice, &observer.status(slice), position, &processes)))
        });
        let (records, slices) = present.unzip();
        let outside = by_owner.into_values().flatten().map(|(_, seen)| seen).collect();
        Some((records, verdict::Evidence { used: self.used, outside, slices }))
    }
}

fn on_card(slice: &Slice, status: &SliceStatus, position: usize, processes: &[(HostPid, Bytes)]) -> SliceOnCard {
    let slots = status.processes.iter().map(|process| (process.host_pid, process.memory_used_bytes_by_gpu[position]));
    let slots: HashMap<Option<HostPid>, Bytes> = slots.collect();
    // A process may have a slot that could not be read, or not be matched with it. Then the card's total decides.
    let unmatched = (status.ledger_damaged || slots.contains_key(&None)).then_some(Bytes(0));
    let process = |&(pid, seen)| Listed { pid, seen, charged: slots.get(&Some(pid)).copied().or(unmatched) };
    SliceOnCard {
        limit: slice.gpus[position].memory,
        highest_limit: slice.earlier_memory.get(position).copied().unwrap_or_default(),
        charged: status.gpus[position].memory_used_bytes,
        listed: processes.iter().map(process).collect(),
    }
}
