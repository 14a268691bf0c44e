//! The limiter's side of the swap file. Each process writes only its own row.

use super::Amounts;
use super::layout::{self, GpuWord};
use crate::Words;
use crate::ledger::{Ledger, SlotId};

/// What a process is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// It has work or a call that cannot go on without room.
    pub waiting: bool,
    /// Its channels are closed for swapping.
    pub halted: bool,
    /// It has the room by its loan, and the driver has none.
    pub driver_refuses: bool,
    /// The wall clock in nanoseconds, from when it had no work, new or unfinished.
    pub idle_since: Option<u64>,
    /// Bytes of swap space that it has or would pin.
    pub space_wanted: u64,
}

/// The live head and rows of a swap file, beside the slice's ledger.
#[derive(Clone, Copy)]
pub struct SwapAccount<W> {
    words: W,
    ledger: Ledger<W>,
}

impl<W: Words> SwapAccount<W> {
    /// `None` unless the words are a swap file of this version.
    pub fn open(words: W, ledger: Ledger<W>) -> Option<Self> {
        (words.load(0) == layout::MAGIC && words.load(1) == layout::VERSION).then_some(Self { words, ledger })
    }

    /// Makes a row that of the slot's present process, unless it is.
    pub fn join(&self, slot: SlotId) {
        if !self.has_joined(slot) {
            let row = layout::row(slot);
            (layout::EPOCH + 1..layout::ROW_WORDS).for_each(|word| self.words.store(row + word, 0));
            self.words.store(row + layout::EPOCH, self.ledger.epoch(slot));
        }
    }

    /// What the whole slice has on a card, with that of the dead until they are swept from the ledger.
    pub fn standing(&self, gpu: usize) -> Amounts {
        let slots = self.ledger.slots().map(|slot| self.standing_of(slot, gpu));
        let own = slots.fold(Amounts::default(), |sum, slot| sum.zip(slot, u64::saturating_add));
        own.zip(Amounts::all(self.ledger.shared_bytes(gpu)), u64::saturating_add)
    }

    /// What one process has on a card, less its shared blocks.
    pub fn standing_of(&self, slot: SlotId, gpu: usize) -> Amounts {
        // The charge first: a block that is freed while swapped out stops counting as swapped before it is credited.
        let total = self.ledger.own_bytes(slot, gpu);
        let word = |word| if self.has_joined(slot) { self.words.load(gpu_word(slot, gpu, word)) } else { 0 };
        Amounts::of(total, word(GpuWord::Swapped), word(GpuWord::Movable))
    }

    /// Has `write` note `more` in the ledger or the row, if the slice then stays within what `allowed` gives. A measure
    /// that does not grow is not checked. Says whether it holds; if not, nothing is left written.
    pub fn take<E>(
        &self,
        gpu: usize,
        more: Amounts,
        allowed: impl Fn() -> Amounts,
        write: impl FnOnce() -> Result<(), E>,
        undo: impl FnOnce(),
    ) -> Result<bool, E> {
        // The first look only spares the arbiter a figure that would be taken back.
        if self.standing(gpu).zip(more, u64::saturating_add).excess(more, allowed()) != Amounts::default() {
            return Ok(false);
        }
        write()?;
        let fits = self.standing(gpu).excess(more, allowed()) == Amounts::default();
        if !fits {
            undo();
        }
        Ok(fits)
    }

    pub fn set_swapped(&self, slot: SlotId, gpu: usize, bytes: u64) {
        self.words.store(gpu_word(slot, gpu, GpuWord::Swapped), bytes);
    }

    pub fn set_movable(&self, slot: SlotId, gpu: usize, bytes: u64) {
        self.words.store(gpu_word(slot, gpu, GpuWord::Movable), bytes);
    }

    /// What the process asks to have on a card, with what it has. Zeros ask for nothing.
    pub fn set_wanted(&self, slot: SlotId, gpu: usize, total: u64, fixed: u64) {
        self.words.store(gpu_word(slot, gpu, GpuWord::WantedTotal), total);
        self.words.store(gpu_word(slot, gpu, GpuWord::WantedFixed), fixed);
    }

    pub fn set_activity(&self, slot: SlotId, activity: Activity) {
        let flags = u64::from(activity.waiting) * layout::WAITING
            + u64::from(activity.halted) * layout::HALTED
            + u64::from(activity.driver_refuses) * layout::DRIVER_REFUSES;
        self.words.store(layout::row(slot) + layout::IDLE_SINCE, activity.idle_since.unwrap_or(0));
        self.words.store(layout::row(slot) + layout::SPACE_WANTED, activity.space_wanted);
        self.words.store(layout::row(slot) + layout::FLAGS, flags);
    }

    /// Call it after writing what is wanted. A loan that has answered the number that this gives has seen that.
    pub fn ask(&self) -> u64 {
        self.add(layout::ASKS, 1);
        self.words.load(layout::ASKS)
    }

    /// What the slice's processes that have been idle for longer than this one could swap out of a card.
    pub fn idler_bytes(&self, slot: SlotId, gpu: usize) -> u64 {
        // Zero stands for a busy one, and so comes last.
        let rank = |slot: SlotId| (self.words.load(layout::row(slot) + layout::IDLE_SINCE).wrapping_sub(1), slot);
        let idlers = self.ledger.slots().filter(|&other| rank(other) < rank(slot));
        let movable = |standing: Amounts| standing.resident - standing.fixed;
        idlers.map(|other| movable(self.standing_of(other, gpu))).sum()
    }

    pub fn note_swap_out(&self) {
        self.add(layout::SWAP_OUTS, 1);
    }

    /// A process is back, `wake_ns` after it first wanted to be.
    pub fn note_swap_in(&self, wake_ns: u64) {
        self.words.store(layout::LAST_WAKE_NS, wake_ns);
        self.add(layout::WAKE_NS, wake_ns);
        self.add(layout::SWAP_INS, 1);
    }

    pub fn note_wait(&self, ns: u64) {
        self.add(layout::WAIT_NS, ns);
    }

    fn has_joined(&self, slot: SlotId) -> bool {
        self.words.load(layout::row(slot) + layout::EPOCH) == self.ledger.epoch(slot)
    }

    fn add(&self, index: usize, amount: u64) {
        self.words.update(index, |sum| sum.wrapping_add(amount));
    }
}

impl Amounts {
    /// From a slot's charge and its row, whatever those hold.
    pub(super) fn of(total: u64, swapped: u64, movable: u64) -> Self {
        Self { total, resident: total.saturating_sub(swapped), fixed: total.saturating_sub(movable.max(swapped)) }
    }

    /// By how much it passes `allowed`, in the measures that `more` adds to.
    #[must_use]
    pub fn excess(self, more: Self, allowed: Self) -> Self {
        self.zip(allowed, u64::saturating_sub).zip(more, |excess, more| if more > 0 { excess } else { 0 })
    }
}

fn gpu_word(slot: SlotId, gpu: usize, word: GpuWord) -> usize {
    layout::row(slot) + layout::gpu(gpu, word)
}
