//! Requests that give memory a second name, in this process or in another.

use alloc::vec::Vec;

use gpuslice_region::ledger::ShareId;

use super::call::{Call, Stop};
use crate::account::Refused;
use crate::driver::{Field, Name};
use crate::memory::{BlockId, Kind};
use crate::sys::Fd;

impl Call<'_> {
    pub fn duplicate(&mut self, parent: Name, handle: Field<u32>, source: Name) -> Result<(), Stop> {
        let block = match self.held.objects.kind(source) {
            Some(Kind::Memory(block)) => {
                self.held.blocks.add_name(block);
                Some(block)
            }
            Some(_) => None,
            None => self.adopt(self.account.share_of(source))?,
        };
        let outcome = self.send();
        self.settle(outcome.is_ok(), parent, handle, block);
        outcome
    }

    pub fn share(&mut self, name: Name) -> Result<(), Stop> {
        let share = self.make_shared(name)?;
        self.send()?;
        if let Some(share) = share {
            self.account.slice.ledger.set_origin(share, name.into());
        }
        Ok(())
    }

    pub fn export(&mut self, fd: Field<i32>, objects: &[(u16, Name)]) -> Result<(), Stop> {
        let shares = objects.iter().map(|&(_, name)| self.make_shared(name)).collect::<Result<Vec<_>, _>>()?;
        self.send()?;
        for (&(place, _), share) in objects.iter().zip(shares) {
            // The memory is out, and cannot be followed: it stays charged for as long as this process lives.
            if self.account.mark_export(Fd(fd.get()), place, share).is_err()
                && let Some(share) = share
            {
                self.account.hold(share)?;
            }
        }
        Ok(())
    }

    /// The shares are held before the driver is asked, so that they are never without a reference.
    pub fn import(&mut self, fd: Fd, parent: Name, objects: &[(u16, Field<u32>)]) -> Result<(), Stop> {
        let mut blocks = Vec::new();
        let adopted = objects.iter().try_for_each(|&(place, handle)| {
            // The driver makes no object for an empty place, so a handle with no share may still be another object's.
            if let Some(block) = self.adopt(self.account.exported_share(fd, place)?)? {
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

    fn make_shared(&mut self, name: Name) -> Result<Option<ShareId>, Refused> {
        let Some(Kind::Memory(block)) = self.held.objects.kind(name) else { return Ok(None) };
        self.held.blocks.share(self.account, block, self.link.fd).map(Some)
    }

    fn adopt(&mut self, share: Option<ShareId>) -> Result<Option<BlockId>, Refused> {
        match share {
            Some(share) => self.held.blocks.adopt(self.account, share).map(Some),
            None => self.account.note_import().map(|()| None),
        }
    }

    /// Gives a block its new name, or takes back the reference that was made for it.
    fn settle(&mut self, granted: bool, parent: Name, handle: Field<u32>, block: Option<BlockId>) {
        if granted {
            self.note(parent.sibling(handle.get()), parent, block.map(Kind::Memory));
        } else if let Some(block) = block {
            self.held.blocks.drop_name(self.account, block);
        }
    }
}
