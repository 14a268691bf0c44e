//! How much of each card is in use beyond what its slices use within their limits.
//!
//! That is the card's figure less the ledgers', but the two cannot be read at one moment. While tenants allocate and
//! free, the difference errs either way. So it is read until it agrees with NVML's list of the processes that are in
//! no slice, which no tenant disturbs. That list alone would miss managed memory, and count shared memory twice.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use gpuslice_model::arbiter::Holding;
use gpuslice_model::cards::Card;
use gpuslice_model::lending::Lenders;
use gpuslice_model::slice::Slice;
use gpuslice_model::units::{Bytes, Uuid};
use gpuslice_model::{Error, Result};
use gpuslice_region::swap::{Amounts, GpuReport};

use crate::driver::Nvml;
use crate::members::Processes;
use crate::store::{Store, ledger, swap};

/// What an idle card shows as used, and what each process costs it beyond its own allocations, is less than this.
const OVERHEAD: Bytes = Bytes::mib(16);
/// So many equal readings in a row show that nothing moves.
const STEADY_READINGS: usize = 8;
const MAX_READINGS: usize = 64;
/// For each card. A tenant can make its ledger slow to read.
const MAX_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Unmanaged {
    pub all: BTreeMap<Uuid, Bytes>,
    /// The part that slices with no memory limit hold, by their ledgers.
    pub unreserved_bytes: BTreeMap<Uuid, Bytes>,
    /// All but what those of them hold that ask the arbiter.
    outsiders: BTreeMap<Uuid, Bytes>,
}

/// What is on each card, and covered neither by a reservation nor by the report of a slice that asks the arbiter.
pub fn outsiders(store: Store, nvml: &Nvml, cards: &[Card]) -> Result<BTreeMap<Uuid, Bytes>> {
    Ok(read(store, nvml, cards)?.outsiders)
}

pub fn read(store: Store, nvml: &Nvml, cards: &[Card]) -> Result<Unmanaged> {
    let (mut unmanaged, mut busy) = (Unmanaged::default(), Vec::new());
    for card in cards.iter().filter(|card| card.unusable.is_none()) {
        if used(nvml, card)? > OVERHEAD {
            busy.push(card);
        }
    }
    if busy.is_empty() {
        return Ok(unmanaged);
    }

    let (slices, ledgers) = (store.slices()?, ledger::Reader::new(store));
    for card in busy {
        let here: Vec<&Slice> = slices.iter().filter(|slice| slice.on(card.uuid).is_some()).collect();
        let (others, last) = estimate(
            || Reading::take(nvml, card, &ledgers, &here),
            || Listed::take(nvml, card, &here),
            || uncharged(nvml, card, &ledgers, &here),
        )?;
        if others + last.unreserved_bytes > OVERHEAD {
            unmanaged.all.insert(card.uuid, others + last.unreserved_bytes);
        }
        if others + last.unreserved_bytes - last.held > OVERHEAD {
            unmanaged.outsiders.insert(card.uuid, others + last.unreserved_bytes - last.held);
        }
        if last.unreserved_bytes > Bytes(0) {
            unmanaged.unreserved_bytes.insert(card.uuid, last.unreserved_bytes);
        }
    }
    Ok(unmanaged)
}

/// A card that gives no figure must not be taken for an empty one.
fn used(nvml: &Nvml, card: &Card) -> Result<Bytes> {
    let index = card.nvml_index;
    let failure = || Error::host(format!("NVML does not give the memory in use on GPU {index}"));
    nvml.memory_used(index).ok_or_else(|| failure().with_cure("see whether nvidia-smi works"))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Reading {
    /// The card's figure, before and after the ledgers were read.
    used: [Bytes; 2],
    /// What the slices are charged and have not swapped out, within their limits and beyond them.
    within: Bytes,
    beyond: Bytes,
    /// What those with no limit are charged, and of them those that ask the arbiter.
    unreserved_bytes: Bytes,
    held: Bytes,
    /// How far the card's figure may be from the charges.
    slack: Bytes,
    has_tenants: bool,
}

impl Reading {
    fn take(nvml: &Nvml, card: &Card, ledgers: &ledger::Reader, slices: &[&Slice]) -> Result<Self> {
        let (before, mut reading) = (used(nvml, card)?, Self::default());
        let lenders = Lenders::new(slices.iter().copied());
        for slice in slices {
            let Some(position) = slice.gpus.iter().position(|gpu| gpu.uuid == card.uuid) else { continue };
            let Some(holding) = holding(ledgers, slice, position) else { continue };
            let (gpu, charged) = (&slice.gpus[position], Bytes(holding.amounts.resident).min(card.memory));
            // What a borrower keeps above a lowered limit can still be swapped out.
            let limit = if holding.swaps { slice.highest_memory(position) } else { gpu.memory.unwrap_or(charged) };
            let sum = if gpu.memory.is_some() { &mut reading.within } else { &mut reading.unreserved_bytes };
            *sum = *sum + charged.min(limit);
            if gpu.memory.is_none() && lenders.of(slice, position).is_some() {
                reading.held = reading.held + charged;
            }
            reading.beyond = reading.beyond + (charged - limit);
            // The count of processes is the tenant's word, and each true one has paid many times its overhead.
            let overhead =
                if holding.swaps { Bytes(holding.overhead()) } else { OVERHEAD.scaled(holding.processes, 1) };
            reading.slack = reading.slack + overhead.min(limit.scaled(1, 16));
        }
        let has_tenants = slices.iter().flat_map(|slice| slice.tenants()).any(|member| member.attached.is_some());
        Ok(Self { used: [before, used(nvml, card)?], has_tenants, ..reading })
    }

    fn covered(&self) -> Bytes {
        self.within + self.unreserved_bytes
    }

    /// The least and the most that it leaves to others.
    fn unmanaged(&self) -> (Bytes, Bytes) {
        let [first, second] = self.used.map(|used| used - self.covered() - self.slack);
        (first.min(second), first.max(second))
    }

    fn adds_up(&self) -> bool {
        self.used.iter().all(|used| used.0.abs_diff(self.covered().0) <= (self.slack + OVERHEAD).0)
    }
}

/// What the slice says that it has on the GPU at this position. Only a borrower is believed to have swapped anything out.
fn holding(ledgers: &ledger::Reader, slice: &Slice, position: usize) -> Option<Holding> {
    let gpu = &slice.gpus[position];
    let (amounts, processes) = if gpu.is_borrower() {
        let GpuReport { standing, processes, .. } = swap::report(ledgers, slice)?.0.gpus[position];
        (standing, processes)
    } else {
        let usage = ledgers.usage(slice)?;
        (Amounts::all(usage.gpus[position].used_bytes), usage.processes.len() as u64)
    };
    Some(Holding { reserve: gpu.reserved(), swaps: gpu.is_borrower(), amounts, processes })
}

/// What NVML lists for the card's processes.
struct Listed {
    /// For each one that is in no slice.
    unmanaged: Vec<Bytes>,
    /// For all that are in one. `None` if there is none, as where the driver's PIDs are not ours.
    inside: Option<Bytes>,
}

impl Listed {
    fn take(nvml: &Nvml, card: &Card, slices: &[&Slice]) -> Self {
        let (before, processes) = (nvml.memory_by_process(card.nvml_index), Processes::default());
        let members = slices.iter().flat_map(|slice| slice.tenants());
        let tenants: HashSet<_> = members.flat_map(|member| processes.host_pids(member)).collect();
        // A tenant's process that began or ended meanwhile is missing from one of the two lists.
        let after = nvml.memory_by_process(card.nvml_index).into_iter();
        let (inside, unmanaged): (Vec<_>, Vec<_>) = after
            .filter_map(|(pid, bytes)| Some((pid, bytes.min(*before.get(&pid)?))))
            .partition(|(pid, _)| tenants.contains(pid));
        Self {
            unmanaged: unmanaged.into_iter().map(|(_, bytes)| bytes).collect(),
            inside: inside.into_iter().map(|(_, bytes)| bytes).reduce(|sum, bytes| sum + bytes),
        }
    }

    /// What others hold at the least. A charge comes before its memory, so the ledgers can hide that for long.
    fn certain(&self, used: Bytes) -> Bytes {
        let Some(inside) = self.inside else { return Bytes(0) };
        let largest = self.unmanaged.iter().copied().max().unwrap_or_default();
        self.unmanaged.iter().copied().sum::<Bytes>().min(used - inside).max(largest)
    }
}

/// What slices hold within their reserves and have wiped from their ledgers. Their reservations cover it all the same.
fn uncharged(nvml: &Nvml, card: &Card, ledgers: &ledger::Reader, slices: &[&Slice]) -> Bytes {
    let (listed, processes) = (nvml.memory_by_process(card.nvml_index), Processes::default());
    let of_slice = |slice: &&Slice| {
        let position = slice.gpus.iter().position(|gpu| gpu.uuid == card.uuid)?;
        let limit = slice.gpus[position].guaranteed();
        let charged = Bytes(holding(ledgers, slice, position).unwrap_or_default().amounts.resident);
        let pids = slice.tenants().flat_map(|member| processes.host_pids(member));
        let seen: Vec<Bytes> = pids.filter_map(|pid| listed.get(&pid).copied()).collect();
        // Shared memory is listed for each holder, but sharing puts no one process above the whole slice's charge.
        let is_false = seen.iter().any(|&seen| seen > charged + OVERHEAD);
        is_false.then(|| limit.min(seen.into_iter().sum()) - charged)
    };
    slices.iter().filter_map(of_slice).sum()
}

/// What no ledger covers, and the last reading.
fn estimate(
    mut read: impl FnMut() -> Result<Reading>,
    list: impl FnOnce() -> Listed,
    uncharged: impl FnOnce() -> Bytes,
) -> Result<(Bytes, Reading)> {
    let (began, mut reading) = (Instant::now(), read()?);
    if reading.adds_up() {
        return Ok((Bytes(0), reading));
    }
    if !reading.has_tenants {
        return Ok((reading.unmanaged().0, reading));
    }
    let listed = list();
    let expected = listed.unmanaged.iter().copied().sum::<Bytes>() + reading.beyond;
    let unlisted_overhead = OVERHEAD.scaled(listed.unmanaged.len() as u64 + 1, 1);
    let ((mut least, mut most), mut steady) = (reading.unmanaged(), 1);
    for _ in 1..MAX_READINGS {
        most = most.max(listed.certain(reading.used[0].max(reading.used[1])));
        let agrees = least <= expected + unlisted_overhead && expected <= most + reading.slack + OVERHEAD;
        if agrees || steady == STEADY_READINGS || began.elapsed() > MAX_TIME {
            break;
        }
        let next = read()?;
        steady = if next == reading { steady + 1 } else { 1 };
        reading = next;
        (least, most) = (least.min(reading.unmanaged().0), most.max(reading.unmanaged().1));
    }
    if steady == STEADY_READINGS && least > expected {
        least = least - uncharged();
    }
    Ok((expected.clamp(least, most), reading))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading is the card's figure and the ledgers', in GiB.
    fn estimate_of(readings: &[(u64, u64)], unmanaged: &[u64], inside: Option<u64>) -> Bytes {
        let listed =
            Listed { unmanaged: unmanaged.iter().copied().map(Bytes::gib).collect(), inside: inside.map(Bytes::gib) };
        let mut readings = readings.iter().cycle().map(|&(used, within)| Reading {
            used: [Bytes::gib(used); 2],
            within: Bytes::gib(within),
            has_tenants: true,
            ..Reading::default()
        });
        estimate(|| Ok(readings.next().unwrap()), || listed, Bytes::default).unwrap().0
    }

    #[test]
    fn a_block_that_is_freed_while_the_ledgers_are_read_is_not_blamed_on_others() {
        assert_eq!(estimate_of(&[(5, 1), (5, 1), (5, 1), (1, 1)], &[], Some(1)), Bytes(0));
    }

    #[test]
    fn a_block_that_is_taken_meanwhile_does_not_hide_an_outsider() {
        assert_eq!(estimate_of(&[(4, 5), (8, 1), (4, 1)], &[3], None), Bytes::gib(3));
        assert_eq!(estimate_of(&[(4, 5)], &[1, 2], Some(1)), Bytes::gib(3));
    }

    #[test]
    fn steady_figures_count_whatever_the_list_misses_or_has_twice() {
        assert_eq!(estimate_of(&[(4, 1)], &[], Some(1)), Bytes::gib(3));
        assert_eq!(estimate_of(&[(4, 1)], &[3, 3], Some(1)), Bytes::gib(3));
        assert_eq!(estimate_of(&[(4, 4)], &[4], None), Bytes(0));
    }
}
