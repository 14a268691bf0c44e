//! Puts together what the driver, the records, the ledgers and earlier looks say of one card.

use std::collections::{HashMap, HashSet};

use gpuslice_host::status::{Observer, SliceStatus};
use gpuslice_host::store::Store;
use gpuslice_model::slice::Slice;
use gpuslice_model::units::{Bytes, HostPid};
use gpuslice_model::unreserved::Limits;

use super::history::{Allowed, Imports, Limit};
use super::owners::Owners;
use super::reading::Reading;
use super::verdict::{self, Evidence, Listed, SliceOnCard};

/// For a slice with no `memory` whose record does not say what its card can give.
const NO_LIMIT: Bytes = Bytes(u64::MAX);

/// What the guard remembers of one card.
#[derive(Default)]
pub struct Watch {
    imports: Imports,
    /// By the slice's key. `None` before the first look.
    allowed: Option<HashMap<String, Allowed>>,
}

/// A slice on the card, before its ledger is read.
struct Present<'a> {
    slice: &'a Slice,
    position: usize,
    limit: Limit,
    /// The most that its limiter can ever have granted.
    highest_limit: Bytes,
    allowed: Allowed,
    processes: Vec<(HostPid, Bytes)>,
}

impl Watch {
    /// The slices on this card, and the card as a verdict needs it. `None`, with no ledger read, if no slice is suspect.
    pub fn examine<'a>(
        &mut self,
        store: Store,
        reading: &Reading,
        owners: &'a Owners,
    ) -> Option<(Vec<&'a Slice>, Evidence)> {
        let [before, after] = reading.used;
        self.imports.note(before, &reading.processes, after);
        let mut by_owner = HashMap::<Option<usize>, Vec<(HostPid, Bytes)>>::new();
        for (&pid, &seen) in &reading.processes {
            by_owner.entry(owners.of(pid)).or_default().push((pid, seen));
        }
        let limits = Limits::new(&owners.slices);
        let present = owners.slices.iter().enumerate().filter_map(|(owner, slice)| {
            let position = slice.gpus.iter().position(|gpu| gpu.uuid == reading.card)?;
            let limit = limits.most(slice, position).unwrap_or(NO_LIMIT);
            Some(self.present(slice, position, limit, by_owner.remove(&Some(owner)).unwrap_or_default()))
        });
        let present: Vec<Present> = present.collect();
        self.allowed = Some(present.iter().map(|each| (each.slice.key.clone(), each.allowed)).collect());
        if !present
            .iter()
            .any(|each| verdict::is_suspect(sum(&each.processes), each.processes.len(), each.allowed.bytes))
        {
            return None;
        }

        let observer = Observer::new(store);
        let slices = present.iter().map(|each| self.on_card(each, &observer.status(each.slice))).collect();
        let outsiders = by_owner.into_values().flatten().map(|(_, seen)| seen).collect();
        Some((present.iter().map(|each| each.slice).collect(), Evidence { used: before.min(after), outsiders, slices }))
    }

    fn present<'a>(
        &self,
        slice: &'a Slice,
        position: usize,
        now: Bytes,
        processes: Vec<(HostPid, Bytes)>,
    ) -> Present<'a> {
        let earlier = slice.earlier_memory.get(position).copied().unwrap_or_default();
        let limit = Limit { now, earlier, shrunk: slice.shrunk };
        let highest_limit = slice.highest_memory(position).max(now);
        let allowed = match self.allowed.as_ref().map(|allowed| allowed.get(&slice.key)) {
            Some(Some(allowed)) => allowed.next(limit, sum(&processes)),
            Some(None) => Allowed::new(limit, earlier),
            None => Allowed::new(limit, sum(&processes).min(highest_limit)),
        };
        Present { slice, position, limit, highest_limit, allowed, processes }
    }

    fn on_card(&self, present: &Present, status: &SliceStatus) -> SliceOnCard {
        let position = present.position;
        let slots =
            status.processes.iter().map(|process| (process.host_pid, process.memory_used_bytes_by_gpu[position]));
        let slots: HashMap<Option<HostPid>, Bytes> = slots.collect();
        let importers = status.processes.iter().filter(|process| process.has_imported);
        let importers: HashSet<HostPid> = importers.filter_map(|process| process.host_pid).collect();
        // A process may have a slot that could not be read, or not be matched with it. Then the card's total decides.
        let unmatched = (status.ledger_damaged || slots.contains_key(&None)).then_some(Bytes(0));
        let process = |&(pid, seen)| {
            let charged = slots.get(&Some(pid)).copied().or(unmatched);
            let uncharged = if importers.contains(&pid) { seen - charged.unwrap_or_default() } else { Bytes(0) };
            Listed { pid, seen, charged, imported: self.imports.of(pid).max(uncharged) }
        };
        SliceOnCard {
            limit: present.limit.now,
            kept: present.allowed.bytes,
            highest_limit: present.highest_limit,
            charged: status.gpus[position].memory_used_bytes,
            listed: present.processes.iter().map(process).collect(),
        }
    }
}

fn sum(processes: &[(HostPid, Bytes)]) -> Bytes {
    processes.iter().map(|&(_, seen)| seen).sum()
}
