//! The ledger's shares: charges for memory that was handed to other processes.

use super::layout::{self, AMOUNT, MAX_SHARES, next_owner, with_amount};
use super::slots::{Charge, Ledger, SlotId};
use crate::words::count;
use crate::{MAX_GPUS, Words};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShareId(pub usize);

impl ShareId {
    /// The byte of the ledger that the share's holders lock.
    pub const fn lock_offset(self) -> u64 {
        layout::share(self.0) as u64 * 8
    }
}

/// Memory that may outlive the process that allocated it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub charge: Charge,
    /// Each descriptor exported for this memory locks one of the [`TOKEN_SPAN`](super::TOKEN_SPAN) bytes of the
    /// driver's control node that start here.
    pub token: u64,
    /// Which control node that is, since each container of a pod has its own; zero if there are several.
    pub node: u64,
    /// The name under which other processes may duplicate the memory: the client in the high half, the handle in the
    /// low. Zero while there is none.
    pub origin: u64,
}

/// The two that a share can name among those that lock it. While one of them lives, nobody need ask about the lock.
#[derive(Clone, Copy, Debug)]
pub enum Holder {
    Exporter,
    LastImporter,
}

impl<W: Words> Ledger<W> {
    /// The slot's process is taking memory that is no share of this slice, and so is not charged. The guard must know.
    pub fn note_import(&self, slot: SlotId) {
        let start = layout::slot(slot.0);
        self.0.store(start + layout::SLOT_IMPORTED, self.0.load(start + layout::SLOT_EPOCH));
    }

    /// The slot's process has locked the share.
    pub fn note_holder(&self, id: ShareId, holder: Holder, slot: SlotId) {
        self.0.store(layout::share(id.0) + layout::SHARE_HOLDERS.start + holder as usize, self.owner_word(slot));
    }

    /// The slot's process is about to unlock the share.
    pub fn forget_holder(&self, id: ShareId, slot: SlotId) {
        for word in layout::SHARE_HOLDERS {
            self.0.replace(layout::share(id.0) + word, self.owner_word(slot), 0);
        }
    }

    /// Slots whose process locks the share, if it still lives. Others may lock it too.
    pub fn holders(&self, id: ShareId) -> impl Iterator<Item = SlotId> {
        layout::SHARE_HOLDERS.filter_map(move |word| {
            let holder = self.0.load(layout::share(id.0) + word);
            let slot = SlotId(layout::slot_of(holder));
            (holder != 0 && holder == self.owner_word(slot)).then_some(slot)
        })
    }

    pub fn is_vacant(&self, id: ShareId) -> bool {
        self.share(id).is_none()
    }

    /// Moves a charge from a slot into a vacant share, which the caller has locked for itself alone.
    pub fn move_to_share(&self, slot: SlotId, id: ShareId, share: &Share) {
        let start = layout::share(id.0);
        self.0.store(start + layout::SHARE_GPU, share.charge.gpu as u64);
        self.0.store(start + layout::SHARE_TOKEN, share.token);
        self.0.store(start + layout::SHARE_NODE, share.node);
        self.0.store(start + layout::SHARE_ORIGIN, share.origin);
        self.0.store(start + layout::SHARE_OWNER, self.owner_word(slot));
        layout::SHARE_HOLDERS.for_each(|word| self.0.store(start + word, 0));
        self.0.update(layout::SHARES_TAKEN, |taken| taken.max(id.0 as u64 + 1));
        self.0.update(start + layout::SHARE_BYTES, |word| with_amount(next_owner(word), share.charge.bytes));
        self.credit(slot, share.charge);
    }

    /// The caller has just locked a share. A sweep that has already found it without a holder then leaves it alone.
    pub fn renew_share(&self, id: ShareId) {
        self.0.update(layout::share(id.0) + layout::SHARE_BYTES, |word| with_amount(next_owner(word), word));
    }

    /// Notes the control node on which a descriptor is about to be marked for a share.
    pub fn note_node(&self, id: ShareId, node: u64) {
        self.0.update(layout::share(id.0) + layout::SHARE_NODE, |known| if known == node { known } else { 0 });
    }

    /// Gives a share its origin, in place of any earlier one. Another share with that origin has it from a dead process.
    pub fn set_origin(&self, id: ShareId, origin: u64) {
        for (other, _) in self.shares().filter(|&(other, share)| other != id && share.origin == origin) {
            self.forget_origin(other, origin);
        }
        self.0.store(layout::share(id.0) + layout::SHARE_ORIGIN, origin);
    }

    /// The driver may give a freed object's name to another, so the share must stop answering to it.
    pub fn forget_origin(&self, id: ShareId, origin: u64) {
        self.0.replace(layout::share(id.0) + layout::SHARE_ORIGIN, origin, 0);
    }

    pub fn share(&self, id: ShareId) -> Option<Share> {
        read_share(|index| self.0.load(layout::share(id.0) + index))
    }

    pub fn shares(&self) -> impl Iterator<Item = (ShareId, Share)> {
        self.share_ids().filter_map(|id| Some((id, self.share(id)?)))
    }

    pub(super) fn share_ids(&self) -> impl Iterator<Item = ShareId> + use<W> {
        (0..count(self.0.load(layout::SHARES_TAKEN), MAX_SHARES)).map(ShareId)
    }

    fn owner_word(&self, slot: SlotId) -> u64 {
        layout::owner_word(slot.0, self.0.load(layout::slot(slot.0) + layout::SLOT_EPOCH))
    }
}

pub(super) fn read_share(word: impl Fn(usize) -> u64) -> Option<Share> {
    let bytes = word(layout::SHARE_BYTES) & AMOUNT;
    (bytes != 0).then(|| Share {
        charge: Charge { gpu: count(word(layout::SHARE_GPU), MAX_GPUS - 1), bytes },
        token: word(layout::SHARE_TOKEN),
        node: word(layout::SHARE_NODE),
        origin: word(layout::SHARE_ORIGIN),
    })
}
