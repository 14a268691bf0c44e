//! Blocks of video memory, each charged until its last name is gone.

use alloc::collections::BTreeMap;

use gpuslice_region::ledger::{Charge, ShareId};

use super::BlockId;
use crate::account::{Account, Refused};
use crate::driver::Name;
use crate::sys::Fd;

#[derive(Clone, Copy)]
enum Paid {
    /// From this process's slot.
    Own(Charge),
    /// Through a share, which the block holds once.
    Shared(ShareId),
}

#[derive(Default)]
pub struct Blocks {
    /// Each block's payment, and how many names it has.
    blocks: BTreeMap<BlockId, (Paid, usize)>,
    made: u64,
}

impl Blocks {
    /// A block with one name, which has been charged.
    pub fn add(&mut self, charge: Charge) -> BlockId {
        self.insert(Paid::Own(charge))
    }

    /// A block with one name, for another process's memory.
    pub fn adopt(&mut self, account: &Account, share: ShareId) -> Result<BlockId, Refused> {
        account.hold(share)?;
        Ok(self.insert(Paid::Shared(share)))
    }

    pub fn add_name(&mut self, block: BlockId) {
        if let Some((_, names)) = self.blocks.get_mut(&block) {
            *names += 1;
        }
    }

    /// The driver has freed one of the block's names.
    pub fn free_name(&mut self, account: &Account, block: BlockId, name: Name) {
        if let Some(&(Paid::Shared(share), _)) = self.blocks.get(&block) {
            account.slice.ledger.forget_origin(share, name.into());
        }
        self.drop_name(account, block);
    }

    pub fn drop_name(&mut self, account: &Account, block: BlockId) {
        match self.blocks.get_mut(&block) {
            Some((_, names @ 2..)) => *names -= 1,
            _ => match self.blocks.remove(&block) {
                Some((Paid::Own(charge), _)) => account.credit(charge),
                Some((Paid::Shared(share), _)) => account.release(share),
                None => {}
            },
        }
    }

    /// Makes the block's charge able to outlive this process.
    pub fn share(&mut self, account: &Account, block: BlockId, control: Fd) -> Result<ShareId, Refused> {
        let (paid, _) = self.blocks.get_mut(&block).ok_or(Refused)?;
        let share = match *paid {
            Paid::Own(charge) => account.share(charge, control)?,
            Paid::Shared(share) => return Ok(share),
        };
        *paid = Paid::Shared(share);
        Ok(share)
    }

    fn insert(&mut self, paid: Paid) -> BlockId {
        self.made += 1;
        self.blocks.insert(BlockId(self.made), (paid, 1));
        BlockId(self.made)
    }
}
