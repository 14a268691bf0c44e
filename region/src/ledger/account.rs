//! The protocol that grants a charge, and the sweep that clears what the dead have left.

use super::layout::{self, AMOUNT, GpuWord};
use super::shared_blocks::{SharedBlock, SharedBlockId};
use super::slots::{Charge, Ledger, SlotId, bytes_word, contexts_word};
use crate::Words;

/// A charge did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub used: u64,
}

/// The kernel's word on who still lives. In doubt, the answer is yes.
pub trait Liveness {
    fn slot_lives(&self, slot: SlotId) -> bool;
    fn block_lives(&self, id: SharedBlockId, block: &SharedBlock) -> bool;
}

impl<W: Words> Ledger<W> {
    /// Grants a charge if the slice stays within `limit`.
    ///
    /// The charge is written first and then confirmed by moving the card's generation on. That only moves if nobody was
    /// granted anything since the sum was taken, so no two processes get the same room. A charge is only withdrawn when
    /// another was granted, so of those that race for the last room, one gets it.
    pub fn charge(&self, slot: SlotId, charge: Charge, limit: u64, live: &impl Liveness) -> Result<(), Refusal> {
        let generation = layout::gpu(charge.gpu, GpuWord::Generation);
        let mut swept = false;
        loop {
            let seen = self.0.load(generation);
            let used = self.used(charge.gpu);
            let total = used.saturating_add(charge.bytes);
            if total <= limit.min(AMOUNT) {
                self.add(slot, charge);
                if self.0.replace(generation, seen, seen.wrapping_add(1)) {
                    return Ok(());
                }
                self.credit(slot, charge);
            } else if swept {
                return Err(Refusal { used });
            } else {
                // The dead are only looked for when they matter.
                self.sweep(charge.gpu, live);
                swept = true;
            }
        }
    }

    /// Adds a charge whatever the limit, for memory that the process already has.
    pub fn force(&self, slot: SlotId, charge: Charge) {
        self.add(slot, charge);
        self.0.update(layout::gpu(charge.gpu, GpuWord::Generation), |generation| generation.wrapping_add(1));
    }

    /// Records the present use as a peak, once the driver has granted it too.
    ///
    /// The sum may hold charges that are about to be withdrawn, so it counts only as far as `limit`.
    pub fn note_peak(&self, gpu: usize, limit: u64, live: &impl Liveness) {
        let peak = layout::gpu(gpu, GpuWord::PeakBytes);
        // A peak must leave out the dead, and finding them may cost a system call for each slot. A slice of many
        // processes therefore looks only at every so many charges, which keeps their cost level.
        let entries = (self.slots_taken() + self.block_ids().count()) as u64;
        let due = self.0.load(layout::gpu(gpu, GpuWord::Generation)).is_multiple_of(entries / 16 + 1);
        if due && self.used(gpu).min(limit) > self.0.load(peak) {
            self.sweep(gpu, live);
            let used = self.used(gpu).min(limit);
            self.0.update(peak, |peak| peak.max(used));
        }
    }

    pub fn note_refusal(&self, charge: Charge) {
        self.0.store(layout::gpu(charge.gpu, GpuWord::LastRefusedBytes), charge.bytes);
        self.0.update(layout::gpu(charge.gpu, GpuWord::Refusals), |count| count.wrapping_add(1));
    }

    /// The sum of all charges on a card, with those of the dead until they are [swept](Self::sweep).
    pub fn used(&self, gpu: usize) -> u64 {
        // Slots before shared blocks: memory on its way from one to the other is then seen at least once.
        self.slots().map(|slot| self.own_bytes(slot, gpu)).sum::<u64>() + self.shared_bytes(gpu)
    }

    pub(crate) fn shared_bytes(&self, gpu: usize) -> u64 {
        self.shared_blocks().filter(|(_, block)| block.charge.gpu == gpu).map(|(_, block)| block.charge.bytes).sum()
    }

    /// Clears what dead processes and unreferenced shared blocks left on a card.
    pub fn sweep(&self, gpu: usize, live: &impl Liveness) {
        for slot in self.slots() {
            self.clear_unless(bytes_word(slot, gpu), || live.slot_lives(slot));
            self.clear_unless(contexts_word(slot, gpu), || live.slot_lives(slot));
        }
        for id in self.block_ids() {
            self.sweep_block(id, live);
        }
    }

    /// Clears a shared block if nothing refers to it any more.
    pub fn sweep_block(&self, id: SharedBlockId, live: &impl Liveness) {
        let lives = || self.shared_block(id).is_none_or(|block| live.block_lives(id, &block));
        self.clear_unless(layout::block(id.0) + layout::BLOCK_BYTES, lives);
    }
}
