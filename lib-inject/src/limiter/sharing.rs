//! Requests that give memory a second handle, in this process or in another.

use alloc::vec::Vec;

use gpuslice_region::ledger::SharedBlockId;

use super::handler::{CallError, Handler};
use crate::account::Refused;
use crate::driver::{Field, ObjectId};
use crate::memory::{BlockId, ObjectKind};
use crate::sys::Fd;

impl Handler<'_> {
    pub fn duplicate(&mut self, parent: ObjectId, handle: Field<u32>, source: ObjectId) -> Result<(), CallError> {
        self.swap.keep(self.account, source)?;
        let block = match self.tables.objects.kind(source) {
            Some(ObjectKind::Memory(block)) => {
                self.tables.blocks.add_ref(block);
                Some(block)
            }
            Some(_) => None,
            None => self.adopt(self.account.shared_block_of(source))?,
        };
        let outcome = self.send();
        self.settle(outcome.is_ok(), parent, handle, block);
        outcome
    }

    pub fn share(&mut self, id: ObjectId) -> Result<(), CallError> {
        self.swap.keep(self.account, id)?;
        let shared = self.make_shared(id)?;
        self.send()?;
        if let Some(shared) = shared {
            self.account.region.ledger.set_origin(shared, id.into());
        }
        Ok(())
    }

    pub fn export(&mut self, fd: Field<i32>, objects: &[(u16, ObjectId)]) -> Result<(), CallError> {
        objects.iter().try_for_each(|&(_, id)| self.swap.keep(self.account, id))?;
        let shared_ids = objects.iter().map(|&(_, id)| self.make_shared(id)).collect::<Result<Vec<_>, _>>()?;
        self.send()?;
        for (&(index, _), shared) in objects.iter().zip(shared_ids) {
            // The memory is out, and cannot be followed: it stays charged for as long as this process lives.
            if self.account.mark_export(Fd(fd.get()), index, shared).is_err()
                && let Some(shared) = shared
            {
                self.account.hold(shared)?;
            }
        }
        Ok(())
    }

    /// The shared blocks are held before the driver is asked, so that they are never without a reference.
    pub fn import(&mut self, fd: Fd, parent: ObjectId, objects: &[(u16, Field<u32>)]) -> Result<(), CallError> {
        let mut blocks = Vec::new();
        let adopted = objects.iter().try_for_each(|&(index, handle)| {
            // The driver makes no object for an empty index, so a handle with no shared block may still be another
            // object's.
            if let Some(block) = self.adopt(self.account.exported_block(fd, index)?)? {
                blocks.push((handle, block));
            }
            Ok(())
        });
        let outcome = adopted.and_then(|()| self.send());
        for (handle, block) in blocks {
            self.settle(outcome.is_ok(), parent, handle, Some(block));
        }
        outcome
    }

    fn make_shared(&mut self, id: ObjectId) -> Result<Option<SharedBlockId>, Refused> {
        let Some(ObjectKind::Memory(block)) = self.tables.objects.kind(id) else { return Ok(None) };
        self.tables.blocks.share(self.account, block, self.link.fd).map(Some)
    }

    fn adopt(&mut self, shared: Option<SharedBlockId>) -> Result<Option<BlockId>, Refused> {
        match shared {
            Some(shared) => self.tables.blocks.adopt(self.account, shared).map(Some),
            None => self.account.note_import().map(|()| None),
        }
    }

    /// Gives a block its new handle, or takes back the reference that was made for it.
    fn settle(&mut self, granted: bool, parent: ObjectId, handle: Field<u32>, block: Option<BlockId>) {
        if granted {
            self.note(parent.sibling(handle.get()), parent, block.map(ObjectKind::Memory));
        } else if let Some(block) = block {
            self.tables.blocks.drop_ref(self.account, block);
        }
    }
}
