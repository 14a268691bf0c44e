//! What a limiter does around the ledger: the kernel's locks and the card's own account are words past its end.

use gpuslice_region::Words;
use gpuslice_region::ledger::{self, Charge, Holder, Ledger, Liveness, SharedBlock, SharedBlockId, SlotId};

use crate::explorer::{Memory, Process};

pub const LIMIT: u64 = 10;
const BLOCK: SharedBlockId = SharedBlockId(0);
/// A process that takes no part in the race, and looks at its outcome.
const OBSERVER: usize = PROCESSES - 1;
const PROCESSES: usize = 5;

/// What the kernel keeps for each process, and clears when it dies.
#[derive(Clone, Copy)]
pub enum Has {
    /// The number of the slot that it locks, plus one.
    Slot,
    BytesOnTheCard,
    BlockLock,
    /// A descriptor that is exported and marked for the shared block.
    Descriptor,
}

impl Has {
    pub fn of(self, id: usize) -> usize {
        ledger::SIZE + 4 * id + self as usize
    }

    pub fn all(self, memory: &Memory) -> impl Iterator<Item = u64> {
        (0..PROCESSES).map(move |id| memory.get(self.of(id)))
    }
}

pub fn bury(memory: &mut Memory, id: usize) {
    for has in [Has::Slot, Has::BytesOnTheCard, Has::BlockLock, Has::Descriptor] {
        memory.set(has.of(id), 0);
    }
}

/// A ledger in which each of these processes has the slot of its own number.
pub fn ledger_of(processes: usize) -> Memory {
    (0..processes).fold(Memory::of(&ledger::header()), |memory, id| memory.after(id, |process| process.occupy(id)).1)
}

/// What the ledger counts, as it stands.
pub fn used(memory: &Memory) -> u64 {
    memory.after(OBSERVER, |process| process.ledger().used(0)).0
}

/// What the ledger counts once the dead are cleared away.
pub fn used_by_the_living(memory: &Memory) -> u64 {
    used(&memory.after(OBSERVER, |process| process.sweep()).1)
}

pub fn on_the_card(memory: &Memory) -> u64 {
    Has::BytesOnTheCard.all(memory).sum()
}

fn charge(bytes: u64) -> Charge {
    Charge { gpu: 0, bytes }
}

/// The header never changes, so reading it is no step of a race.
pub struct PastHeader<'a>(&'a Process<'a>);

impl Words for PastHeader<'_> {
    fn load(&self, index: usize) -> u64 {
        ledger::header().as_chunks().0.get(index).map_or_else(|| self.0.load(index), |word| u64::from_le_bytes(*word))
    }

    fn store(&self, index: usize, value: u64) {
        self.0.store(index, value);
    }

    fn replace(&self, index: usize, old: u64, new: u64) -> bool {
        self.0.replace(index, old, new)
    }
}

impl Process<'_> {
    pub fn ledger(&self) -> Ledger<PastHeader<'_>> {
        Ledger::open(PastHeader(self)).unwrap()
    }

    pub fn set(&self, has: Has, value: u64) {
        self.store(has.of(self.id), value);
    }

    /// For a slot that nobody locks.
    pub fn occupy(&self, slot: usize) {
        self.set(Has::Slot, slot as u64 + 1);
        self.ledger().occupy(SlotId(slot), 1, 1);
    }

    pub fn reserve(&self, slot: usize, bytes: u64) -> bool {
        self.ledger().charge(SlotId(slot), charge(bytes), LIMIT, self).is_ok()
    }

    pub fn roll_back(&self, slot: usize, bytes: u64) {
        self.ledger().credit(SlotId(slot), charge(bytes));
    }

    /// Reserves, and has the driver's consent.
    pub fn allocate(&self, slot: usize, bytes: u64) -> bool {
        let granted = self.reserve(slot, bytes);
        if granted {
            self.set(Has::BytesOnTheCard, bytes);
        }
        granted
    }

    pub fn free(&self, slot: usize, bytes: u64) {
        self.set(Has::BytesOnTheCard, 0);
        self.roll_back(slot, bytes);
    }

    pub fn sweep(&self) -> bool {
        self.ledger().sweep(0, self);
        true
    }

    pub fn share_block(&self, slot: usize, bytes: u64) {
        self.set(Has::BlockLock, 1);
        self.ledger().move_to_block(
            SlotId(slot),
            BLOCK,
            &SharedBlock { charge: charge(bytes), token: 1, node: 1, origin: 0 },
        );
        self.ledger().note_holder(BLOCK, Holder::Exporter, SlotId(slot));
    }

    pub fn hold(&self) {
        self.set(Has::BlockLock, 1);
        self.ledger().renew_block(BLOCK);
        self.ledger().note_holder(BLOCK, Holder::LastImporter, SlotId(self.id));
    }

    pub fn release(&self) {
        self.ledger().forget_holder(BLOCK, SlotId(self.id));
        self.set(Has::BlockLock, 0);
    }

    fn anyone(&self, has: Has, value: u64) -> bool {
        self.atomically(|memory| has.all(memory).any(|word| word == value).into()) == 1
    }
}

impl Liveness for Process<'_> {
    fn slot_lives(&self, slot: SlotId) -> bool {
        self.anyone(Has::Slot, slot.0 as u64 + 1)
    }

    /// In the limiter's order.
    fn block_lives(&self, id: SharedBlockId, _: &SharedBlock) -> bool {
        self.ledger().holders(id).any(|slot| self.slot_lives(slot))
            || self.anyone(Has::BlockLock, 1)
            || self.anyone(Has::Descriptor, 1)
    }
}
