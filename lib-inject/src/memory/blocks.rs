//! Blocks of video memory, each charged until the last reference to it is gone.

use alloc::collections::BTreeMap;

use gpuslice_region::ledger::{Charge, SharedBlockId};

use super::BlockId;
use crate::account::{Account, Refused};
use crate::driver::ObjectId;
use crate::sys::Fd;

#[derive(Clone, Copy)]
enum Paid {
    /// From this process's slot.
    Own(Charge),
    /// Through its entry in the ledger, which it holds once.
    Shared(SharedBlockId),
}

#[derive(Default)]
pub struct Blocks {
    /// Each block's payment, and how many objects refer to it.
    blocks: BTreeMap<BlockId, (Paid, usize)>,
    made: u64,
}

impl Blocks {
    /// A block with one reference, which has been charged.
    pub fn add(&mut self, charge: Charge) -> BlockId {
        self.insert(Paid::Own(charge))
    }

    /// A block with one reference, for another process's memory.
    pub fn adopt(&mut self, account: &Account, shared: SharedBlockId) -> Result<BlockId, Refused> {
        account.hold(shared)?;
        Ok(self.insert(Paid::Shared(shared)))
    }

    pub fn add_ref(&mut self, block: BlockId) {
        if let Some((_, refs)) = self.blocks.get_mut(&block) {
            *refs += 1;
        }
    }

    /// The driver has freed one of the objects that refer to the block.
    pub fn free_object(&mut self, account: &Account, block: BlockId, id: ObjectId) {
        if let Some(&(Paid::Shared(shared), _)) = self.blocks.get(&block) {
            account.region.ledger.forget_origin(shared, id.into());
        }
        self.drop_ref(account, block);
    }

    pub fn drop_ref(&mut self, account: &Account, block: BlockId) {
        match self.blocks.get_mut(&block) {
            Some((_, refs @ 2..)) => *refs -= 1,
            _ => match self.blocks.remove(&block) {
                Some((Paid::Own(charge), _)) => account.credit(charge),
                Some((Paid::Shared(shared), _)) => account.release(shared),
                None => {}
            },
        }
    }

    /// Makes the block's charge able to outlive this process.
    pub fn share(&mut self, account: &Account, block: BlockId, control: Fd) -> Result<SharedBlockId, Refused> {
        let (paid, _) = self.blocks.get_mut(&block).ok_or(Refused)?;
        let shared = match *paid {
            Paid::Own(charge) => account.share_block(charge, control)?,
            Paid::Shared(shared) => return Ok(shared),
        };
        *paid = Paid::Shared(shared);
        Ok(shared)
    }

    fn insert(&mut self, paid: Paid) -> BlockId {
        self.made += 1;
        self.blocks.insert(BlockId(self.made), (paid, 1));
        BlockId(self.made)
    }
}
