//! Puts together what the driver, the records, the ledgers and earlier looks say of one card.

use std::collections::{HashMap, HashSet};

use gpuslice_host::status::{Observer, SliceStatus};
use gpuslice_host::store::{Store, loan};
use gpuslice_host::{clock, process};
use gpuslice_model::lending::Lenders;
use gpuslice_model::moment::Moment;
use gpuslice_model::slice::Slice;
use gpuslice_model::units::{Bytes, HostPid};
use gpuslice_model::unreserved::Limits;

use super::borrowed::Borrowed;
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
    /// The borrowers at the last look, by key, if that read the ledgers.
    borrowers: HashMap<String, Borrowed>,
    /// A borrower has more than its allowance. What it says of that can change while no figure of the driver's does.
    pub has_debtor: bool,
}

/// A slice on the card, before its ledger is read.
struct Present<'a> {
    slice: &'a Slice,
    position: usize,
    limit: Limit,
    /// The most that its limiter can ever have granted.
    highest_limit: Bytes,
    allowed: Allowed,
    borrowed: Option<Borrowed>,
    processes: Vec<(HostPid, Bytes)>,
}

impl Present<'_> {
    fn is_suspect(&self) -> bool {
        let allowed = self.borrowed.map_or(self.allowed.bytes, |borrowed| borrowed.allowance + borrowed.overhead);
        verdict::is_suspect(sum(&self.processes), self.processes.len(), allowed)
    }
}

impl Watch {
    /// The slices on this card, and the card as a verdict needs it. `None`, with no ledger read, if no slice is suspect.
    pub fn examine<'a>(
        &mut self,
        store: Store,
        reading: &Reading,
        owners: &'a Owners,
        settled: Moment,
    ) -> Option<(Vec<&'a Slice>, Evidence)> {
        let [before, after] = reading.used;
        let swaps = |pid| owners.of(pid).is_some_and(|owner| owners.slices[owner].is_borrower());
        self.imports.note(before, &reading.processes, after, swaps);
        let mut by_owner = HashMap::<Option<usize>, Vec<(HostPid, Bytes)>>::new();
        for (&pid, &seen) in &reading.processes {
            by_owner.entry(owners.of(pid)).or_default().push((pid, seen));
        }
        let (limits, lenders) = (Limits::new(&owners.slices), Lenders::new(&owners.slices));
        let present = owners.slices.iter().enumerate().filter_map(|(owner, slice)| {
            let position = slice.gpus.iter().position(|gpu| gpu.uuid == reading.card)?;
            let (gpu, processes) = (&slice.gpus[position], by_owner.remove(&Some(owner)).unwrap_or_default());
            // One whose loan cannot be read is held to its limit.
            let loan = lenders.of(slice, position).and_then(|_| loan::read(store, slice));
            let most = limits.most(slice, position).unwrap_or(NO_LIMIT);
            let Some(loan) = loan else { return Some(self.present(slice, position, most, processes)) };
            if !gpu.is_borrower() {
                let lent = Bytes(loan.gpus[position].allowance.total);
                let present = self.present(slice, position, most.min(lent), processes);
                // Its ledger is not believed beyond what it was lent, or has kept.
                return Some(Present { highest_limit: present.allowed.bytes, ..present });
            }
            let borrowed = Borrowed::new(gpu.guaranteed(), &loan, position, processes.len());
            let present = self.present(slice, position, borrowed.allowance, processes);
            // Each PID namespace has an arbiter of its own.
            let is_ours = slice.members.iter().all(|member| process::is_visible(&member.holder));
            let allowed = present.allowed.settle(clock::now(), if is_ours { settled } else { Moment::ZERO });
            Some(Present { borrowed: Some(borrowed), allowed, ..present })
        });
        let present: Vec<Present> = present.collect();
        self.allowed = Some(present.iter().map(|each| (each.slice.key.clone(), each.allowed)).collect());
        self.has_debtor = present.iter().any(|each| each.borrowed.is_some() && each.is_suspect());
        let earlier = std::mem::take(&mut self.borrowers);
        if !present.iter().any(Present::is_suspect) {
            return None;
        }

        let observer = Observer::new(store);
        let on_card = |each: &Present| {
            let status = observer.status(each.slice);
            let plain = self.on_card(each, &status);
            let Some(borrowed) = each.borrowed else { return plain };
            // The arbiter too counts one whose ledger cannot be read as keeping what it had.
            let resident = if status.ledger_damaged { sum(&each.processes) } else { plain.charged };
            self.allowed.get_or_insert_default().insert(each.slice.key.clone(), each.allowed.at_most(resident));
            let borrowed = Borrowed { resident: Some(resident), ..borrowed };
            self.borrowers.insert(each.slice.key.clone(), borrowed);
            let Borrowed { allowance, credible, overhead, resident } =
                borrowed.since(earlier.get(&each.slice.key).copied(), sum(&each.processes));
            SliceOnCard {
                kept: allowance + overhead,
                // What it has kept from under a higher reserve or loan is credible until the arbiter has seen to it.
                highest_limit: credible.max(each.allowed.bytes) + overhead,
                charged: resident.unwrap_or_default() + overhead,
                ..plain
            }
        };
        let slices = present.iter().map(on_card).collect();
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
        Present { slice, position, limit, highest_limit, allowed, borrowed: None, processes }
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
        // Only a borrower is believed to have swapped anything out, and any of that may be this process's.
        let gpu = &status.gpus[position];
        let swapped = if present.slice.gpus[position].is_borrower() { gpu.memory_swapped_bytes } else { Bytes(0) };
        let process = |&(pid, seen)| {
            let charged = slots.get(&Some(pid)).copied().or(unmatched);
            let uncharged =
                if importers.contains(&pid) { seen - (charged.unwrap_or_default() - swapped) } else { Bytes(0) };
            Listed { pid, seen, charged, imported: self.imports.of(pid).max(uncharged) }
        };
        SliceOnCard {
            limit: present.limit.now,
            kept: present.allowed.bytes,
            highest_limit: present.highest_limit,
            charged: gpu.memory_used_bytes - swapped,
            listed: present.processes.iter().map(process).collect(),
        }
    }
}

fn sum(processes: &[(HostPid, Bytes)]) -> Bytes {
    processes.iter().map(|&(_, seen)| seen).sum()
}
