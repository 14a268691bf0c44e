//! Finding out which slots and shared blocks still live.
//!
//! The kernel's locks are the truth, but it walks all the locks of a file to answer for one. Asking for each entry
//! would take a time that grows with the square of their number. So each process past the first few holds a robust
//! futex in its slot, which the kernel clears before it drops that process's locks, and a shared block names its
//! holders. Either can only spare a question: what has no such sign of life, such as a block that only a descriptor
//! keeps, is asked about.

use alloc::collections::{BTreeMap, BTreeSet};
use core::cell::{OnceCell, RefCell};

use gpuslice_region::ledger::{FEW_SLOTS, Liveness, SharedBlock, SharedBlockId, SlotId};
use syscalls::Errno;

use super::exports;
use super::locks::Locks;
use crate::region::Region;
use crate::sys::{self, Fd, KeptFile};

/// Serves one sweep. The kernel shows no description its own locks, so those are known from `locks`.
pub struct LivenessCheck<'a> {
    region: &'a Region,
    /// Most checks ask the kernel nothing, so the descriptor is looked at only when one does.
    file: RefCell<&'a mut KeptFile>,
    ledger: OnceCell<Result<Fd, Errno>>,
    own_slot: Option<SlotId>,
    own_blocks: &'a BTreeMap<SharedBlockId, usize>,
    found_locked: RefCell<BTreeSet<SlotId>>,
    /// The robust futexes of one group of `FEW_SLOTS` slots, picked at random, are not believed. So one that the kernel
    /// failed to clear keeps no room for good.
    doubted: OnceCell<u64>,
}

impl<'a> LivenessCheck<'a> {
    pub fn new(region: &'a Region, locks: &'a mut Locks) -> Self {
        let (ledger, found_locked, doubted) = Default::default();
        let (file, own_slot, own_blocks) = (RefCell::new(&mut locks.ledger), locks.slot, &locks.blocks);
        Self { region, file, ledger, own_slot, own_blocks, found_locked, doubted }
    }

    fn is_locked(&self, offset: u64) -> bool {
        let ledger = self.ledger.get_or_init(|| self.file.borrow_mut().fd());
        ledger.and_then(|ledger| ledger.is_locked(offset, 1)).unwrap_or(true)
    }

    fn is_doubted(&self, slot: SlotId) -> bool {
        let pick = || sys::random() % self.region.ledger.slots_taken().div_ceil(FEW_SLOTS).max(1) as u64;
        slot.0 < FEW_SLOTS || (slot.0 / FEW_SLOTS) as u64 == *self.doubted.get_or_init(pick)
    }
}

impl Liveness for LivenessCheck<'_> {
    fn slot_lives(&self, slot: SlotId) -> bool {
        if self.own_slot == Some(slot) || self.region.ledger.is_alive(slot) && !self.is_doubted(slot) {
            return true;
        }
        let mut found_locked = self.found_locked.borrow_mut();
        found_locked.contains(&slot) || self.is_locked(slot.lock_offset()) && found_locked.insert(slot)
    }

    fn block_lives(&self, id: SharedBlockId, block: &SharedBlock) -> bool {
        self.own_blocks.contains_key(&id)
            || self.region.ledger.holders(id).any(|slot| self.slot_lives(slot))
            // In this order: an exporter marks its descriptor before it lets go, and an importer renews the block.
            || self.is_locked(id.lock_offset())
            || exports::is_open(block)
    }
}
