//! Memory that other processes may hold too. It is charged once, for as long as any reference to it lasts.

use gpuslice_region::ledger::{Charge, Holder, MAX_SHARED_BLOCKS, SharedBlock, SharedBlockId};

use super::locks::Locks;
use super::{Account, Refused, exports};
use crate::driver::ObjectId;
use crate::sys::{Fd, Lock};

impl Account {
    /// Moves a charge of this process into a new shared block, which the process then holds once. `control` is any
    /// descriptor of the driver's control node.
    pub fn share_block(&self, charge: Charge, control: Fd) -> Result<SharedBlockId, Refused> {
        let mut locks = self.locks.lock();
        let slot = self.slot(&mut locks)?;
        let fd = locks.ledger.fd().map_err(|errno| self.cannot("open the ledger", errno))?;
        let id = self.take_vacant_block(fd, &locks).or_else(|| {
            self.region.ledger.sweep(charge.gpu, &self.liveness(&mut locks));
            self.take_vacant_block(fd, &locks)
        });
        let Some(id) = id else {
            self.region
                .error(format_args!("refused an export: this slice has exported {MAX_SHARED_BLOCKS} allocations"));
            return Err(Refused);
        };
        let node = control.identity().map_or(0, |node| node.key());
        let block = SharedBlock { charge, token: exports::new_token(), node, origin: 0 };
        self.region.ledger.move_to_block(slot, id, &block);
        // Importers hold it beside this process. Should this fail, the exclusive lock still keeps the charge.
        let _ = fd.lock(Lock::Shared, id.lock_offset(), 1);
        self.region.ledger.note_holder(id, Holder::Exporter, slot);
        locks.blocks.insert(id, 1);
        Ok(id)
    }

    /// Keeps a shared block alive until [`release`](Self::release), or until this process ends.
    pub fn hold(&self, id: SharedBlockId) -> Result<(), Refused> {
        let mut locks = self.locks.lock();
        let locked = locks.ledger.fd().and_then(|fd| fd.lock(Lock::Shared, id.lock_offset(), 1));
        locked.map_err(|errno| self.cannot("lock the ledger", errno))?;
        self.region.ledger.renew_block(id);
        if let Some(slot) = locks.slot {
            self.region.ledger.note_holder(id, Holder::LastImporter, slot);
        }
        *locks.blocks.entry(id).or_default() += 1;
        Ok(())
    }

    /// This process is about to take memory from outside the slice.
    pub fn note_import(&self) -> Result<(), Refused> {
        self.slot(&mut self.locks.lock()).map(|slot| self.region.ledger.note_import(slot))
    }

    /// Ends one hold.
    pub fn release(&self, id: SharedBlockId) {
        let mut locks = self.locks.lock();
        match locks.blocks.get_mut(&id) {
            Some(holds @ 2..) => *holds -= 1,
            _ => {
                locks.blocks.remove(&id);
                if let Some(slot) = locks.slot {
                    self.region.ledger.forget_holder(id, slot);
                }
                let _ = locks.ledger.fd().and_then(|fd| fd.lock(Lock::None, id.lock_offset(), 1));
                self.region.ledger.sweep_block(id, &self.liveness(&mut locks));
            }
        }
    }

    /// The shared block that another process of the slice made of its object `origin`.
    pub fn shared_block_of(&self, origin: ObjectId) -> Option<SharedBlockId> {
        self.find_block(|block| block.origin == u64::from(origin))
    }

    /// Notes on an exported descriptor which shared block now lies at its `index`, instead of what lay there.
    pub fn mark_export(&self, fd: Fd, index: u16, id: Option<SharedBlockId>) -> Result<(), Refused> {
        if let Some(id) = id {
            self.region.ledger.note_node(id, fd.identity().map_or(0, |node| node.key()));
        }
        let token = id.and_then(|id| self.region.ledger.shared_block(id)).map(|block| block.token);
        exports::mark(fd, index, token).map_err(|errno| self.cannot("follow exported memory", errno))
    }

    /// The shared block at `index` of an exported descriptor; none if that is host memory, or another slice's.
    pub fn exported_block(&self, fd: Fd, index: u16) -> Result<Option<SharedBlockId>, Refused> {
        let tokens = exports::tokens_at(fd, index).map_err(|errno| self.cannot("follow imported memory", errno))?;
        Ok(self.find_block(|block| tokens.contains(&block.token)))
    }

    fn find_block(&self, wanted: impl Fn(&SharedBlock) -> bool) -> Option<SharedBlockId> {
        self.region.ledger.shared_blocks().find(|(_, block)| wanted(block)).map(|(id, _)| id)
    }

    fn take_vacant_block(&self, fd: Fd, locks: &Locks) -> Option<SharedBlockId> {
        let vacant = |id| self.region.ledger.is_vacant(id) && !locks.blocks.contains_key(&id);
        (0..MAX_SHARED_BLOCKS).map(SharedBlockId).find(|&id| {
            if !vacant(id) || fd.lock(Lock::Exclusive, id.lock_offset(), 1).is_err() {
                return false;
            }
            // Another process may have filled it, and let go of it, between the look and the lock.
            let still_vacant = vacant(id);
            if !still_vacant {
                let _ = fd.lock(Lock::None, id.lock_offset(), 1);
            }
            still_vacant
        })
    }
}
