//! The ledger's shared blocks: charges for memory that was handed to other processes.

use super::layout::{self, AMOUNT, MAX_SHARED_BLOCKS, next_owner, with_amount};
use super::slots::{Charge, Ledger, SlotId};
use crate::words::count;
use crate::{MAX_GPUS, Words};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SharedBlockId(pub usize);

impl SharedBlockId {
    /// The byte of the ledger that the shared block's holders lock.
    pub const fn lock_offset(self) -> u64 {
        layout::block(self.0) as u64 * 8
    }
}

/// Memory that may outlive the process that allocated it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedBlock {
    pub charge: Charge,
    /// Each descriptor exported for this memory locks one of the [`TOKEN_SPAN`](super::TOKEN_SPAN) bytes of the
    /// driver's control node that start here.
    pub token: u64,
    /// Which control node that is, since each container of a pod has its own; zero if there are several.
    pub node: u64,
    /// The ID under which other processes may duplicate the memory: the client in the high half, the handle in the
    /// low. Zero while there is none.
    pub origin: u64,
}

/// The two that a shared block can name among those that lock it. While one of them lives, nobody need ask about the
/// lock.
#[derive(Clone, Copy, Debug)]
pub enum Holder {
    Exporter,
    LastImporter,
}

impl<W: Words> Ledger<W> {
    /// The slot's process is taking memory that is no shared block of this slice, and so is not charged. The guard must
    /// know.
    pub fn note_import(&self, slot: SlotId) {
        let start = layout::slot(slot.0);
        self.0.store(start + layout::SLOT_IMPORTED, self.0.load(start + layout::SLOT_EPOCH));
    }

    /// The slot's process has locked the shared block.
    pub fn note_holder(&self, id: SharedBlockId, holder: Holder, slot: SlotId) {
        self.0.store(layout::block(id.0) + layout::BLOCK_HOLDERS.start + holder as usize, self.owner_word(slot));
    }

    /// The slot's process is about to unlock the shared block.
    pub fn forget_holder(&self, id: SharedBlockId, slot: SlotId) {
        for word in layout::BLOCK_HOLDERS {
            self.0.replace(layout::block(id.0) + word, self.owner_word(slot), 0);
        }
    }

    /// Slots whose process locks the shared block, if it still lives. Others may lock it too.
    pub fn holders(&self, id: SharedBlockId) -> impl Iterator<Item = SlotId> {
        layout::BLOCK_HOLDERS.filter_map(move |word| {
            let holder = self.0.load(layout::block(id.0) + word);
            let slot = SlotId(layout::slot_of(holder));
            (holder != 0 && holder == self.owner_word(slot)).then_some(slot)
        })
    }

    pub fn is_vacant(&self, id: SharedBlockId) -> bool {
        self.shared_block(id).is_none()
    }

    /// Moves a charge from a slot into a vacant shared block, which the caller has locked for itself alone.
    pub fn move_to_block(&self, slot: SlotId, id: SharedBlockId, block: &SharedBlock) {
        let start = layout::block(id.0);
        self.0.store(start + layout::BLOCK_GPU, block.charge.gpu as u64);
        self.0.store(start + layout::BLOCK_TOKEN, block.token);
        self.0.store(start + layout::BLOCK_NODE, block.node);
        self.0.store(start + layout::BLOCK_ORIGIN, block.origin);
        self.0.store(start + layout::BLOCK_OWNER, self.owner_word(slot));
        layout::BLOCK_HOLDERS.for_each(|word| self.0.store(start + word, 0));
        self.0.update(layout::BLOCKS_TAKEN, |taken| taken.max(id.0 as u64 + 1));
        self.0.update(start + layout::BLOCK_BYTES, |word| with_amount(next_owner(word), block.charge.bytes));
        self.credit(slot, block.charge);
    }

    /// The caller has just locked a shared block. A sweep that has already found it without a holder then leaves it
    /// alone.
    pub fn renew_block(&self, id: SharedBlockId) {
        self.0.update(layout::block(id.0) + layout::BLOCK_BYTES, |word| with_amount(next_owner(word), word));
    }

    /// Notes the control node on which a descriptor is about to be marked for a shared block.
    pub fn note_node(&self, id: SharedBlockId, node: u64) {
        self.0.update(layout::block(id.0) + layout::BLOCK_NODE, |known| if known == node { known } else { 0 });
    }

    /// Gives a shared block its origin, in place of any earlier one. Another with that origin has it from a dead
    /// process.
    pub fn set_origin(&self, id: SharedBlockId, origin: u64) {
        for (other, _) in self.shared_blocks().filter(|&(other, block)| other != id && block.origin == origin) {
            self.forget_origin(other, origin);
        }
        self.0.store(layout::block(id.0) + layout::BLOCK_ORIGIN, origin);
    }

    /// The driver may give a freed object's ID to another, so the shared block must stop answering to it.
    pub fn forget_origin(&self, id: SharedBlockId, origin: u64) {
        self.0.replace(layout::block(id.0) + layout::BLOCK_ORIGIN, origin, 0);
    }

    pub fn shared_block(&self, id: SharedBlockId) -> Option<SharedBlock> {
        read_block(|index| self.0.load(layout::block(id.0) + index))
    }

    pub fn shared_blocks(&self) -> impl Iterator<Item = (SharedBlockId, SharedBlock)> {
        self.block_ids().filter_map(|id| Some((id, self.shared_block(id)?)))
    }

    pub(super) fn block_ids(&self) -> impl Iterator<Item = SharedBlockId> + use<W> {
        (0..count(self.0.load(layout::BLOCKS_TAKEN), MAX_SHARED_BLOCKS)).map(SharedBlockId)
    }

    fn owner_word(&self, slot: SlotId) -> u64 {
        layout::owner_word(slot.0, self.0.load(layout::slot(slot.0) + layout::SLOT_EPOCH))
    }
}

pub(super) fn read_block(word: impl Fn(usize) -> u64) -> Option<SharedBlock> {
    let bytes = word(layout::BLOCK_BYTES) & AMOUNT;
    (bytes != 0).then(|| SharedBlock {
        charge: Charge { gpu: count(word(layout::BLOCK_GPU), MAX_GPUS - 1), bytes },
        token: word(layout::BLOCK_TOKEN),
        node: word(layout::BLOCK_NODE),
        origin: word(layout::BLOCK_ORIGIN),
    })
}
