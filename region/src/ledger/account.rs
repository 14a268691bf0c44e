//! The limiter's side of the ledger: slots, and the protocol that grants a charge.

use core::sync::atomic::AtomicU64;

use super::layout::{self, AMOUNT, GpuWord, MAX_SLOTS, next_owner, with_amount};
use super::shares::{Share, ShareId};
use crate::words::count;
use crate::{MAX_GPUS, Words};

/// So many processes are no crowd. The first so many slots have no beacon, which takes a thread.
pub const FEW: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotId(pub usize);

impl SlotId {
    /// The byte of the ledger that the slot's process locks.
    pub const fn lock_offset(self) -> u64 {
        layout::slot(self.0) as u64 * 8
    }
}

/// So many bytes on one card, named by its position in the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    pub gpu: usize,
    pub bytes: u64,
}

/// A charge did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub used: u64,
}

/// The kernel's word on who still lives. In doubt, the answer is yes.
pub trait Liveness {
    fn slot_lives(&self, slot: SlotId) -> bool;
    fn share_lives(&self, id: ShareId, share: &Share) -> bool;
}

/// A live ledger.
#[derive(Clone, Copy)]
pub struct Ledger<W>(pub(super) W);

impl<W: Words> Ledger<W> {
    /// `None` unless the words are a ledger of this version.
    pub fn open(words: W) -> Option<Self> {
        (words.load(0) == layout::MAGIC && words.load(1) == layout::VERSION).then_some(Self(words))
    }

    /// Every slot, in the order in which a newcomer should try to lock them.
    ///
    /// Used slots come first, which keeps sums short. But each try makes the kernel walk all the locks, so in a crowd
    /// only the first few are tried, and a few from a place that `random` picks, before a new one.
    pub fn slots_to_try(&self, random: u64) -> impl Iterator<Item = SlotId> + use<W> {
        let used = self.slots_taken();
        let first = used.min(FEW);
        let start = first + count(random % (used - first).max(1) as u64, used);
        let picked = (start..used).chain(first..start).take(FEW);
        (0..first).chain(picked).chain(used..MAX_SLOTS).chain(0..used).map(SlotId)
    }

    /// Makes a slot the caller's, who has just locked it.
    pub fn occupy(&self, slot: SlotId, pid: u32, pid_namespace: u64) {
        let start = layout::slot(slot.0);
        self.0.store(start + layout::SLOT_BEACON, 0);
        for index in start + layout::SLOT_BYTES..start + layout::SLOT_WORDS {
            self.0.update(index, next_owner);
        }
        self.0.update(start + layout::SLOT_EPOCH, |epoch| epoch.wrapping_add(1));
        self.0.store(start + layout::SLOT_PID, pid.into());
        self.0.store(start + layout::SLOT_PID_NAMESPACE, pid_namespace);
        self.0.update(layout::SLOTS_TAKEN, |taken| taken.max(slot.0 as u64 + 1));
    }

    /// Whether the slot's process has a thread that keeps its [beacon](Self::beacon), as far as the kernel has said.
    pub fn is_lit(&self, slot: SlotId) -> bool {
        const THREAD_ID: u64 = (1 << 30) - 1;
        self.0.load(layout::slot(slot.0) + layout::SLOT_BEACON) & THREAD_ID != 0
    }

    /// One more than the highest slot that was ever taken.
    pub fn slots_taken(&self) -> usize {
        count(self.0.load(layout::SLOTS_TAKEN), MAX_SLOTS)
    }

    /// Grants a charge if the slice stays within `limit`.
    ///
    /// The claim is written first and then confirmed by moving the card's turn on. The turn only moves if nobody was
    /// granted anything since the sum was taken, so no two processes get the same room. A claim is only withdrawn when
    /// another was granted, so of those that race for the last room, one gets it.
    pub fn charge(&self, slot: SlotId, charge: Charge, limit: u64, live: &impl Liveness) -> Result<(), Refusal> {
        let turn = layout::gpu(charge.gpu, GpuWord::Turn);
        let mut swept = false;
        loop {
            let seen = self.0.load(turn);
            let used = self.used(charge.gpu);
            let total = used.saturating_add(charge.bytes);
            if total <= limit.min(AMOUNT) {
                self.add(slot, charge);
                if self.0.replace(turn, seen, seen.wrapping_add(1)) {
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
        self.0.update(layout::gpu(charge.gpu, GpuWord::Turn), |turn| turn.wrapping_add(1));
    }

    pub fn credit(&self, slot: SlotId, charge: Charge) {
        let change = |word| with_amount(word, (word & AMOUNT).saturating_sub(charge.bytes));
        self.0.update(bytes_word(slot, charge.gpu), change);
    }

    /// Records the present use as a peak, once the driver has granted it too.
    ///
    /// The sum may hold claims that are about to be withdrawn, so it counts only as far as `limit`.
    pub fn note_peak(&self, gpu: usize, limit: u64, live: &impl Liveness) {
        let peak = layout::gpu(gpu, GpuWord::PeakBytes);
        // A peak must leave out the dead, and finding them may cost a system call for each slot. A slice of many
        // processes therefore looks only at every so many charges, which keeps their cost level.
        let entries = (self.slots_taken() + self.share_ids().count()) as u64;
        let due = self.0.load(layout::gpu(gpu, GpuWord::Turn)).is_multiple_of(entries / 16 + 1);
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
        // Slots before shares: memory on its way from one to the other is then seen at least once.
        let slots = self.slots().map(|slot| self.0.load(bytes_word(slot, gpu)) & AMOUNT).sum::<u64>();
        let shares = self.shares().filter(|(_, share)| share.charge.gpu == gpu);
        slots + shares.map(|(_, share)| share.charge.bytes).sum::<u64>()
    }

    /// Clears what dead processes and unreferenced shares left on a card.
    pub fn sweep(&self, gpu: usize, live: &impl Liveness) {
        for slot in self.slots() {
            self.clear_unless(bytes_word(slot, gpu), || live.slot_lives(slot));
            self.clear_unless(contexts_word(slot, gpu), || live.slot_lives(slot));
        }
        for id in self.share_ids() {
            self.sweep_share(id, live);
        }
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = SlotId> + use<W> {
        (0..self.slots_taken()).map(SlotId)
    }

    fn add(&self, slot: SlotId, charge: Charge) {
        let change = |word| with_amount(word, (word & AMOUNT).saturating_add(charge.bytes).min(AMOUNT));
        self.0.update(bytes_word(slot, charge.gpu), change);
    }

    pub(super) fn clear_unless(&self, index: usize, lives: impl FnOnce() -> bool) {
        let word = self.0.load(index);
        if word & AMOUNT != 0 && !lives() {
            self.0.replace(index, word, with_amount(word, 0));
        }
    }
}

impl<'a> Ledger<&'a [AtomicU64]> {
    /// The word that a slot's process may have the kernel clear at its end.
    pub fn beacon(&self, slot: SlotId) -> Option<&'a AtomicU64> {
        self.0.get(layout::slot(slot.0) + layout::SLOT_BEACON)
    }
}

fn bytes_word(slot: SlotId, gpu: usize) -> usize {
    layout::slot(slot.0) + layout::SLOT_BYTES + gpu % MAX_GPUS
}

pub(super) fn contexts_word(slot: SlotId, gpu: usize) -> usize {
    layout::slot(slot.0) + layout::SLOT_CONTEXTS + gpu % MAX_GPUS
}
