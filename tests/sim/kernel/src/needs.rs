//! The memory that a process's kernels may touch, and the fault of work that runs without it.
//!
//! The simulated kernels touch nothing, so libcuda says which addresses the program has. If anybody else unmaps one,
//! then before any more work runs it must be mapped again, to pages that were copied from it after the last work.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::atomic::Ordering::SeqCst;

use crate::PAGE;
use crate::abi::{Need, Status, status};
use crate::addresses::Target;
use crate::machine::Card;
use crate::memory::Memory;
use crate::objects::Objects;

struct Range {
    length: u64,
    /// The name of its first page, from when it was first mapped.
    first_name: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Needs {
    /// By card and address.
    ranges: BTreeMap<(usize, u64), Range>,
    /// Those that were unmapped since work last ran.
    displaced: BTreeSet<(usize, u64)>,
    /// After a fault the process's work fails for good.
    has_faulted: bool,
}

impl Needs {
    pub fn set(&mut self, card: &Card, &Need { address, length }: &Need) {
        self.displaced.remove(&(card.index, address));
        match length {
            0 => self.ranges.remove(&(card.index, address)),
            _ => self.ranges.insert((card.index, address), Range { length, first_name: None }),
        };
    }

    pub fn note_mapped(&mut self, card: usize, address: u64, memory: &Memory, offset: u64) {
        if let Some(range) = self.ranges.get_mut(&(card, address)) {
            range.first_name.get_or_insert_with(|| memory.contents().name_at(offset));
        }
    }

    pub fn check_health(&self) -> Result<(), Status> {
        if self.has_faulted { Err(status::CHANNEL_FAULT) } else { Ok(()) }
    }
}

impl Objects {
    /// Counts a fault in the account, and says what it was.
    pub fn report_fault(&self, what: &str) {
        self.machine.faults().fetch_add(1, SeqCst);
        let _ = io::stderr().write_all(format!("gpuslice-sim: GPU fault: {what}\n").as_bytes());
    }

    fn fault(&mut self, what: &str) {
        if !std::mem::replace(&mut self.needs.has_faulted, true) {
            self.report_fault(what);
        }
    }

    /// A figure that grows with all that the process does on a card.
    pub fn progress(&self, card: &Card) -> u64 {
        let queued_ns = self.machine.schedule(card).remaining_ns(self.slot.ticket());
        self.usage(card).submitted_ns.load(SeqCst).saturating_sub(queued_ns) + self.accesses[card.index]
    }

    pub fn note_unmapped(&mut self, card: usize, address: u64, length: u64) {
        let Needs { ranges, displaced, .. } = &mut self.needs;
        let below_end = ranges.range((card, 0)..(card, address + length)).rev();
        let lost: Vec<_> = below_end.take_while(|((_, base), it)| base + it.length > address).map(|it| *it.0).collect();
        displaced.extend(&lost);
        let runs = |card| {
            let queues = self.machine.schedule(card).queues;
            queues.iter().any(|queue| queue.process == self.slot.ticket() && queue.weight > 0)
        };
        if !lost.is_empty() && self.machine.cards().iter().any(runs) {
            self.fault(&format!("{address:#x} was unmapped under a running kernel"));
        }
    }

    /// Call it before any work runs.
    pub fn check_memory(&mut self) -> Result<(), Status> {
        if !self.needs.displaced.is_empty() {
            let progress: Vec<_> = self.machine.cards().iter().map(|card| self.progress(card)).collect();
            let displaced = std::mem::take(&mut self.needs.displaced);
            if let Err(what) = displaced.into_iter().try_for_each(|key| self.check_range(key, &progress)) {
                self.fault(&what);
            }
        }
        self.needs.check_health()
    }

    fn check_range(&self, (card, base): (usize, u64), progress: &[u64]) -> Result<(), String> {
        let Some(&Range { length, first_name: Some(first) }) = self.needs.ranges.get(&(card, base)) else {
            return Ok(());
        };
        (0..length.div_ceil(PAGE)).try_for_each(|page| {
            let address = base + page * PAGE;
            let Some((Target::Video(memory), offset)) = self.addresses.resolve(card, address) else {
                return Err(format!("work ran while {address:#x} was not mapped"));
            };
            let mut contents = memory.contents();
            if contents.name_at(offset) != first + page {
                return Err(format!("work ran while {address:#x} held garbage"));
            }
            match contents.take_copied_at(offset) {
                Some(then) if then != progress[memory.card.index] => {
                    Err(format!("{address:#x} came back from a copy that was older than the last work"))
                }
                _ => Ok(()),
            }
        })
    }
}
