//! Finding out which slots and shares still live.
//!
//! The kernel's locks are the truth, but it walks all the locks of a file to answer for one. Asking for each entry
//! would take a time that grows with the square of their number. So in a crowd, a process lights a *beacon* in its slot,
//! which the kernel puts out before it drops that process's locks, and a share names those that hold it. Either can
//! only spare a question: what has no such sign of life, such as a share that only a descriptor keeps, is asked about.

use alloc::collections::BTreeSet;
use core::cell::{OnceCell, RefCell};

use gpuslice_region::ledger::{FEW, Liveness, Share, ShareId, SlotId};
use syscalls::Errno;

use super::exports;
use super::locks::Locks;
use crate::slice::Slice;
use crate::sys::{self, Fd};

/// Serves one sweep. The kernel shows no description its own locks, so those are known from `locks`.
pub struct Living<'a> {
    slice: &'a Slice,
    ledger: Result<Fd, Errno>,
    locks: &'a Locks,
    found_locked: RefCell<BTreeSet<SlotId>>,
    /// The beacons of one group of `FEW` slots, picked at random, are not believed. So one that the kernel failed to
    /// put out keeps no room for good.
    doubted: OnceCell<u64>,
}

impl<'a> Living<'a> {
    pub fn new(slice: &'a Slice, ledger: Result<Fd, Errno>, locks: &'a Locks) -> Self {
        let (found_locked, doubted) = Default::default();
        Self { slice, ledger, locks, found_locked, doubted }
    }

    fn is_locked(&self, offset: u64) -> bool {
        self.ledger.and_then(|ledger| ledger.is_locked(offset, 1)).unwrap_or(true)
    }

    fn is_doubted(&self, slot: SlotId) -> bool {
        let pick = || sys::random() % self.slice.ledger.slots_taken().div_ceil(FEW).max(1) as u64;
        slot.0 < FEW || (slot.0 / FEW) as u64 == *self.doubted.get_or_init(pick)
    }
}

impl Liveness for Living<'_> {
    fn slot_lives(&self, slot: SlotId) -> bool {
        if self.locks.slot == Some(slot) || self.slice.ledger.is_lit(slot) && !self.is_doubted(slot) {
            return true;
        }
        let mut found_locked = self.found_locked.borrow_mut();
        found_locked.contains(&slot) || self.is_locked(slot.lock_offset()) && found_locked.insert(slot)
    }

    fn share_lives(&self, id: ShareId, share: &Share) -> bool {
        self.locks.shares.contains_key(&id)
            || self.slice.ledger.holders(id).any(|slot| self.slot_lives(slot))
            // In this order: an exporter marks its descriptor before it lets go, and an importer renews the share.
            || self.is_locked(id.lock_offset())
            || exports::is_open(share)
    }
}
