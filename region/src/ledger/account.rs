//! The limiter's side of the ledger: slots, shares, and the protocol that grants a charge.

use super::layout::{self, AMOUNT, GpuWord, MAX_SHARES, MAX_SLOTS, METER_WORDS, next_owner, with_amount};
use crate::words::count;
use crate::{MAX_GPUS, Words};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShareId(pub usize);

impl SlotId {
    /// The byte of the ledger that the slot's process locks.
    pub const fn lock_offset(self) -> u64 {
        layout::slot(self.0) as u64 * 8
    }
}

impl ShareId {
    /// The byte of the ledger that the share's holders lock.
    pub const fn lock_offset(self) -> u64 {
        layout::share(self.0) as u64 * 8
    }
}

/// So many bytes on one card, named by its position in the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    pub gpu: usize,
    pub bytes: u64,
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

/// A charge did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub used: u64,
}

/// The kernel's word on who still lives. In doubt, the answer is yes.
pub trait Liveness {
    fn slot_lives(&self, slot: SlotId) -> bool;
    fn share_lives(&self, id: ShareId, share: &Share) -> bool;
}

/// A live ledger.
#[derive(Clone, Copy)]
pub struct Ledger<W>(W);

impl<W: Words> Ledger<W> {
    /// `None` unless the words are a ledger of this version.
    pub fn open(words: W) -> Option<Self> {
        (words.load(0) == layout::MAGIC && words.load(1) == layout::VERSION).then_some(Self(words))
    }

    /// Every slot, in the order in which a newcomer should try to lock them.
    ///
    /// Used slots come first, which keeps sums short. But each try makes the kernel walk all the locks, so in a crowd
    /// only a few are tried, from a place that `random` picks, before a new one.
    pub fn slots_to_try(&self, random: u64) -> impl Iterator<Item = SlotId> + use<W> {
        const FEW: usize = 32;
        let used = self.slots().count();
        let start = count(random % used.max(1) as u64, used);
        let few = (start..used).chain(0..start).take(FEW);
        few.chain(used..MAX_SLOTS).chain(0..used).map(SlotId)
    }

    /// Makes a slot the caller's, who has just locked it.
    pub fn occupy(&self, slot: SlotId, pid: u32, pid_namespace: u64) {
        let start = layout::slot(slot.0);
        for index in start + layout::SLOT_BYTES..start + layout::SLOT_WORDS {
            self.0.update(index, next_owner);
        }
        self.0.update(start + layout::SLOT_EPOCH, |epoch| epoch.wrapping_add(1));
        self.0.store(start + layout::SLOT_PID, pid.into());
        self.0.store(start + layout::SLOT_PID_NAMESPACE, pid_namespace);
        self.0.update(layout::SLOTS_TAKEN, |taken| taken.max(slot.0 as u64 + 1));
    }

    /// Grants a charge if the slice stays within `limit`.
    ///
    /// The claim is written first and then confirmed by moving the card's turn on. The turn only moves if nobody was
    /// granted anything since the sum was taken, so no two processes get the same room. A claim is only withdrawn when
    /// another was granted, so of those that race for the last room, one gets it.
    pub fn charge(&self, slot: SlotId, charge: Charge, limit: u64, live: &impl Liveness) -> Result<(), Refusal> {
        let turn = layout::gpu(charge.gpu, GpuWord::Turn);
        let mut swept = false;
        loop {
            let seen = self.0.load(turn);
            let used = self.used(charge.gpu);
            let total = used.saturating_add(charge.bytes);
            if total <= limit.min(AMOUNT) {
                self.add(slot, charge);
                if self.0.replace(turn, seen, seen.wrapping_add(1)) {
                    return Ok(());
                }
                self.credit(slot, charge);
            } else if swept {
                return Err(Refusal { used });
            } else {
                // The dead are only looked for when they matter.
                self.sweep(charge.gpu, live);
                swept = true;
            }
        }
    }

    /// Adds a charge whatever the limit, for memory that the process already has.
    pub fn force(&self, slot: SlotId, charge: Charge) {
        self.add(slot, charge);
        self.0.update(layout::gpu(charge.gpu, GpuWord::Turn), |turn| turn.wrapping_add(1));
    }

    pub fn credit(&self, slot: SlotId, charge: Charge) {
        let change = |word| with_amount(word, (word & AMOUNT).saturating_sub(charge.bytes));
        self.0.update(bytes_word(slot, charge.gpu), change);
    }

    /// Records the present use as a peak, once the driver has granted it too.
    ///
    /// The sum may hold claims that are about to be withdrawn, so it counts only as far as `limit`.
    pub fn note_peak(&self, gpu: usize, limit: u64, live: &impl Liveness) {
        let peak = layout::gpu(gpu, GpuWord::PeakBytes);
        // A peak must leave out the dead, and finding them costs a system call for each slot. A slice of many
        // processes therefore looks only at every so many charges, which keeps their cost level.
        let entries = (self.slots().count() + self.share_ids().count()) as u64;
        let due = self.0.load(layout::gpu(gpu, GpuWord::Turn)).is_multiple_of(entries / 16 + 1);
        if due && self.used(gpu).min(limit) > self.0.load(peak) {
            self.sweep(gpu, live);
            let used = self.used(gpu).min(limit);
            self.0.update(peak, |peak| peak.max(used));
        }
    }

    pub fn note_refusal(&self, charge: Charge) {
        self.0.store(layout::gpu(charge.gpu, GpuWord::LastRefusedBytes), charge.bytes);
        self.0.update(layout::gpu(charge.gpu, GpuWord::Refusals), |count| count.wrapping_add(1));
    }

    /// The sum of all charges on a card, with those of the dead until they are [swept](Self::sweep).
    pub fn used(&self, gpu: usize) -> u64 {
        // Slots before shares: memory on its way from one to the other is then seen at least once.
        let slots = self.slots().map(|slot| self.0.load(bytes_word(slot, gpu)) & AMOUNT).sum::<u64>();
        let shares = self.shares().filter(|(_, share)| share.charge.gpu == gpu);
        slots + shares.map(|(_, share)| share.charge.bytes).sum::<u64>()
    }

    /// Clears what dead processes and unreferenced shares left on a card.
    pub fn sweep(&self, gpu: usize, live: &impl Liveness) {
        for slot in self.slots() {
            self.clear_unless(bytes_word(slot, gpu), || live.slot_lives(slot));
            self.clear_unless(contexts_word(slot, gpu), || live.slot_lives(slot));
        }
        for id in self.share_ids() {
            self.sweep_share(id, live);
        }
    }

    /// Clears a share if nothing refers to it any more.
    pub fn sweep_share(&self, id: ShareId, live: &impl Liveness) {
        let lives = || self.share(id).is_none_or(|share| live.share_lives(id, &share));
        self.clear_unless(layout::share(id.0) + layout::SHARE_BYTES, lives);
    }

    pub fn set_contexts(&self, slot: SlotId, gpu: usize, contexts: u64) {
        self.0.update(contexts_word(slot, gpu), |word| with_amount(word, contexts));
    }

    /// How many contexts the slice has on a card, with those of the dead until they are [swept](Self::sweep).
    pub fn contexts(&self, gpu: usize) -> u64 {
        self.slots().map(|slot| self.0.load(contexts_word(slot, gpu)) & AMOUNT).sum()
    }

    /// The PID and the PID namespace of each process that has a context on a card.
    pub fn context_owners(&self, gpu: usize) -> impl Iterator<Item = (u64, u64)> {
        let owners = self.slots().filter(move |&slot| self.0.load(contexts_word(slot, gpu)) & AMOUNT != 0);
        owners.map(|slot| {
            let start = layout::slot(slot.0);
            (self.0.load(start + layout::SLOT_PID), self.0.load(start + layout::SLOT_PID_NAMESPACE))
        })
    }

    /// The words that the gate's meter keeps for a card. They are not read or written as one.
    pub fn meter(&self, gpu: usize) -> [u64; METER_WORDS] {
        core::array::from_fn(|index| self.0.load(layout::gpu(gpu, GpuWord::Meter) + index))
    }

    pub fn set_meter(&self, gpu: usize, words: [u64; METER_WORDS], utilisation: Option<u16>) {
        for (index, word) in words.into_iter().enumerate() {
            self.0.store(layout::gpu(gpu, GpuWord::Meter) + index, word);
        }
        self.0.store(layout::gpu(gpu, GpuWord::Utilisation), utilisation.map_or(0, |figure| u64::from(figure) + 1));
    }

    /// The monotonic time at which a card's meter is next to be read.
    pub fn next_reading(&self, gpu: usize) -> u64 {
        self.0.load(layout::gpu(gpu, GpuWord::NextReading))
    }

    /// Takes the reading that is `due` for the caller alone, and sets the time of the one after it.
    pub fn claim_reading(&self, gpu: usize, due: u64, next: u64) -> bool {
        self.0.replace(layout::gpu(gpu, GpuWord::NextReading), due, next)
    }

    /// Counts a span of monotonic time as held back, less what another process of the slice has counted already.
    pub fn note_held(&self, gpu: usize, from: u64, to: u64) {
        let until = layout::gpu(gpu, GpuWord::HeldUntil);
        let counted = self.0.load(until);
        if counted < to && self.0.replace(until, counted, to) {
            let span = to.saturating_sub(from.max(counted));
            self.0.update(layout::gpu(gpu, GpuWord::HeldNs), |held| held.saturating_add(span));
        }
    }

    pub fn is_vacant(&self, id: ShareId) -> bool {
        self.share(id).is_none()
    }

    /// Moves a charge from a slot into a vacant share, which the caller has locked for itself alone.
    pub fn move_to_share(&self, slot: SlotId, id: ShareId, share: &Share) {
        let start = layout::share(id.0);
        let epoch = self.0.load(layout::slot(slot.0) + layout::SLOT_EPOCH);
        self.0.store(start + layout::SHARE_GPU, share.charge.gpu as u64);
        self.0.store(start + layout::SHARE_TOKEN, share.token);
        self.0.store(start + layout::SHARE_NODE, share.node);
        self.0.store(start + layout::SHARE_ORIGIN, share.origin);
        self.0.store(start + layout::SHARE_OWNER, owner_word(slot, epoch));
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

    fn share_ids(&self) -> impl Iterator<Item = ShareId> + use<W> {
        (0..count(self.0.load(layout::SHARES_TAKEN), MAX_SHARES)).map(ShareId)
    }

    fn slots(&self) -> impl Iterator<Item = SlotId> + use<W> {
        (0..count(self.0.load(layout::SLOTS_TAKEN), MAX_SLOTS)).map(SlotId)
    }

    fn add(&self, slot: SlotId, charge: Charge) {
        let change = |word| with_amount(word, (word & AMOUNT).saturating_add(charge.bytes).min(AMOUNT));
        self.0.update(bytes_word(slot, charge.gpu), change);
    }

    fn clear_unless(&self, index: usize, lives: impl FnOnce() -> bool) {
        let word = self.0.load(index);
        if word & AMOUNT != 0 && !lives() {
            self.0.replace(index, word, with_amount(word, 0));
        }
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

pub(super) fn owner_word(slot: SlotId, epoch: u64) -> u64 {
    epoch << 16 | slot.0 as u64
}

fn bytes_word(slot: SlotId, gpu: usize) -> usize {
    layout::slot(slot.0) + layout::SLOT_BYTES + gpu % MAX_GPUS
}

fn contexts_word(slot: SlotId, gpu: usize) -> usize {
    layout::slot(slot.0) + layout::SLOT_CONTEXTS + gpu % MAX_GPUS
}
