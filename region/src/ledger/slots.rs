//! The ledger's slots: one for each process, with what it is charged on each card.

use core::sync::atomic::AtomicU64;

use super::layout::{self, AMOUNT, MAX_SLOTS, next_owner, with_amount};
use crate::words::count;
use crate::{MAX_GPUS, Words};

/// Asking about so many locks is cheap. The first so many slots have no robust futex, which takes a thread.
pub const FEW_SLOTS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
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
    /// Used slots come first, which keeps sums short. But each try makes the kernel walk all the locks, so of many
    /// slots only the first few are tried, and a few from where `random` picks, before a new one.
    pub fn slots_to_try(&self, random: u64) -> impl Iterator<Item = SlotId> + use<W> {
        let used = self.slots_taken();
        let first = used.min(FEW_SLOTS);
        let start = first + count(random % (used - first).max(1) as u64, used);
        let picked = (start..used).chain(first..start).take(FEW_SLOTS);
        (0..first).chain(picked).chain(used..MAX_SLOTS).chain(0..used).map(SlotId)
    }

    /// Makes a slot the caller's, who has just locked it.
    pub fn occupy(&self, slot: SlotId, pid: u32, pid_namespace: u64) {
        let start = layout::slot(slot.0);
        self.0.store(start + layout::SLOT_ROBUST_FUTEX, 0);
        for index in start + layout::SLOT_BYTES..start + layout::SLOT_WORDS {
            self.0.update(index, next_owner);
        }
        self.0.update(start + layout::SLOT_EPOCH, |epoch| epoch.wrapping_add(1));
        self.0.store(start + layout::SLOT_PID, pid.into());
        self.0.store(start + layout::SLOT_PID_NAMESPACE, pid_namespace);
        self.0.update(layout::SLOTS_TAKEN, |taken| taken.max(slot.0 as u64 + 1));
    }

    /// Whether the slot's process has a thread that holds its [robust futex](Self::robust_futex), as far as the kernel
    /// has said.
    pub fn is_alive(&self, slot: SlotId) -> bool {
        const THREAD_ID: u64 = (1 << 30) - 1;
        self.0.load(layout::slot(slot.0) + layout::SLOT_ROBUST_FUTEX) & THREAD_ID != 0
    }

    /// One more than the highest slot that was ever taken.
    pub fn slots_taken(&self) -> usize {
        count(self.0.load(layout::SLOTS_TAKEN), MAX_SLOTS)
    }

    pub fn credit(&self, slot: SlotId, charge: Charge) {
        let change = |word| with_amount(word, (word & AMOUNT).saturating_sub(charge.bytes));
        self.0.update(bytes_word(slot, charge.gpu), change);
    }

    /// Counts the processes that have had the slot.
    pub(crate) fn epoch(&self, slot: SlotId) -> u64 {
        self.0.load(layout::slot(slot.0) + layout::SLOT_EPOCH)
    }

    /// What is charged to the slot itself, and not to a shared block.
    pub(crate) fn own_bytes(&self, slot: SlotId, gpu: usize) -> u64 {
        self.0.load(bytes_word(slot, gpu)) & AMOUNT
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = SlotId> + use<W> {
        (0..self.slots_taken()).map(SlotId)
    }

    pub(super) fn add(&self, slot: SlotId, charge: Charge) {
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
    pub fn robust_futex(&self, slot: SlotId) -> Option<&'a AtomicU64> {
        self.0.get(layout::slot(slot.0) + layout::SLOT_ROBUST_FUTEX)
    }
}

pub(super) fn bytes_word(slot: SlotId, gpu: usize) -> usize {
    layout::slot(slot.0) + layout::SLOT_BYTES + gpu % MAX_GPUS
}

pub(super) fn contexts_word(slot: SlotId, gpu: usize) -> usize {
    layout::slot(slot.0) + layout::SLOT_CONTEXTS + gpu % MAX_GPUS
}
