//! Memory that other processes may hold too. It is charged once, for as long as any reference to it lasts.

use gpuslice_region::ledger::{Charge, Holder, MAX_SHARES, Share, ShareId};

use super::locks::Locks;
use super::{Account, Refused, exports};
use crate::driver::Name;
use crate::sys::{Fd, Lock};

impl Account {
    /// Moves a charge of this process into a new share, which the process then holds once. `control` is any
    /// descriptor of the driver's control node.
    pub fn share(&self, charge: Charge, control: Fd) -> Result<ShareId, Refused> {
        let mut locks = self.locks.lock();
        let slot = self.slot(&mut locks)?;
        let fd = self.ledger_fd(&mut locks).map_err(|errno| self.cannot("open the ledger", errno))?;
        let id = self.take_vacant_share(fd, &locks).or_else(|| {
            self.slice.ledger.sweep(charge.gpu, &self.living(&mut locks));
            self.take_vacant_share(fd, &locks)
        });
        let Some(id) = id else {
            self.slice.error(format_args!("refused an export: this slice has exported {MAX_SHARES} allocations"));
            return Err(Refused);
        };
        let node = control.identity().map_or(0, |node| node.key());
        let share = Share { charge, token: exports::new_token(), node, origin: 0 };
        self.slice.ledger.move_to_share(slot, id, &share);
        // Importers hold it beside this process. Should this fail, the exclusive lock still keeps the charge.
        let _ = fd.lock(Lock::Shared, id.lock_offset(), 1);
        self.slice.ledger.note_holder(id, Holder::Exporter, slot);
        locks.shares.insert(id, 1);
        Ok(id)
    }

    /// Keeps a share alive until [`release`](Self::release), or until this process ends.
    pub fn hold(&self, id: ShareId) -> Result<(), Refused> {
        let mut locks = self.locks.lock();
        let locked = self.ledger_fd(&mut locks).and_then(|fd| fd.lock(Lock::Shared, id.lock_offset(), 1));
        locked.map_err(|errno| self.cannot("lock the ledger", errno))?;
        self.slice.ledger.renew_share(id);
        if let Some(slot) = locks.slot {
            self.slice.ledger.note_holder(id, Holder::LastImporter, slot);
        }
        *locks.shares.entry(id).or_default() += 1;
        Ok(())
    }

    /// This process is about to take memory from outside the slice.
    pub fn note_import(&self) -> Result<(), Refused> {
        self.slot(&mut self.locks.lock()).map(|slot| self.slice.ledger.note_import(slot))
    }

    /// Ends one hold.
    pub fn release(&self, id: ShareId) {
        let mut locks = self.locks.lock();
        match locks.shares.get_mut(&id) {
            Some(holds @ 2..) => *holds -= 1,
            _ => {
                locks.shares.remove(&id);
                if let Some(slot) = locks.slot {
                    self.slice.ledger.forget_holder(id, slot);
                }
                let _ = self.ledger_fd(&mut locks).and_then(|fd| fd.lock(Lock::None, id.lock_offset(), 1));
                self.slice.ledger.sweep_share(id, &self.living(&mut locks));
            }
        }
    }

    /// The share that another process of the slice made of its object `origin`.
    pub fn share_of(&self, origin: Name) -> Option<ShareId> {
        self.find_share(|share| share.origin == u64::from(origin))
    }

    /// Notes on an exported descriptor which share now lies at its `place`, instead of what lay there.
    pub fn mark_export(&self, fd: Fd, place: u16, id: Option<ShareId>) -> Result<(), Refused> {
        if let Some(id) = id {
            self.slice.ledger.note_node(id, fd.identity().map_or(0, |node| node.key()));
        }
        let token = id.and_then(|id| self.slice.ledger.share(id)).map(|share| share.token);
        exports::mark(fd, place, token).map_err(|errno| self.cannot("follow exported memory", errno))
    }

    /// The share at `place` of an exported descriptor; none if that is host memory, or another slice's.
    pub fn exported_share(&self, fd: Fd, place: u16) -> Result<Option<ShareId>, Refused> {
        let tokens = exports::tokens_at(fd, place).map_err(|errno| self.cannot("follow imported memory", errno))?;
        Ok(self.find_share(|share| tokens.contains(&share.token)))
    }

    fn find_share(&self, wanted: impl Fn(&Share) -> bool) -> Option<ShareId> {
        self.slice.ledger.shares().find(|(_, share)| wanted(share)).map(|(id, _)| id)
    }

    fn take_vacant_share(&self, fd: Fd, locks: &Locks) -> Option<ShareId> {
        let vacant = |id| self.slice.ledger.is_vacant(id) && !locks.shares.contains_key(&id);
        (0..MAX_SHARES).map(ShareId).find(|&id| {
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
