//! A card's unreserved memory, and what fits in it.

use gpuslice_region::swap::{Amounts, PROCESS_OVERHEAD, space_overhead};

use crate::units::Bytes;

/// The count of processes is the tenant's word, and a true one has a context of more than this.
const LEAST_PER_PROCESS: u64 = 256 << 20;

/// What one card has to lend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pool {
    pub lendable: Bytes,
    /// How much more a borrower that is alone may take for the overhead of swapping, and touch no guarantee.
    pub spare: Bytes,
}

/// What a slice that asks the arbiter has, or may have, on one card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Holding {
    pub reserve: Bytes,
    /// It is a borrower.
    pub swaps: bool,
    pub amounts: Amounts,
    pub processes: u64,
}

impl Pool {
    /// `memory` is the card's, and `usable` that less the headroom. `reserves` has one item for each slice on the card.
    /// What programs outside any slice hold comes out of the headroom first.
    pub fn new(
        memory: Bytes,
        usable: Bytes,
        reservable: Bytes,
        reserves: impl IntoIterator<Item = Bytes>,
        outsiders: Bytes,
    ) -> Self {
        let (slices, reserved) = reserves.into_iter().fold((0, Bytes(0)), |(count, sum), one| (count + 1, sum + one));
        let headroom = memory - usable;
        Self {
            lendable: usable.min(reservable - reserved) - (outsiders - headroom),
            spare: if slices > 1 && reserved > Bytes(0) { headroom - outsiders } else { Bytes(u64::MAX) },
        }
    }

    /// Whether any one of them can have all its memory on the card, beside what the others cannot move.
    pub fn can_all_run(self, holdings: impl IntoIterator<Item = Holding>) -> bool {
        self.overdrawn(holdings.into_iter().collect()) == 0
    }

    /// Whether what they have on the card leaves every guarantee its room.
    pub fn holds(self, holdings: impl IntoIterator<Item = Holding>) -> bool {
        self.overfilled(holdings.into_iter().collect()) == 0
    }

    /// By how much the largest borrower would not fit.
    pub(super) fn overdrawn(self, load: Load) -> u64 {
        let excused = if load.holders > 1 { 0 } else { load.overhead.min(self.spare.0) };
        (load.fixed + load.most_movable + load.overhead - excused).saturating_sub(self.lendable.0)
    }

    /// By how much the card is too full. A new process adds its overhead unasked, and that must not keep what was
    /// granted from running. So overhead only counts while it is a reason for one borrower to make room for another.
    pub(super) fn overfilled(self, load: Load) -> u64 {
        (load.resident + if load.movers > 1 { load.overhead } else { 0 }).saturating_sub(self.lendable.0)
    }
}

impl Holding {
    /// What passes the reserve.
    pub(super) fn borrowed(self) -> Amounts {
        self.amounts.zip(Amounts::all(self.reserve.0), u64::saturating_sub)
    }

    /// What swapping keeps on the card for it, in no ledger.
    pub fn overhead(self) -> u64 {
        if !self.swaps || self.amounts.total == 0 {
            return 0;
        }
        let processes = self.processes.clamp(1, 1 + self.amounts.total / LEAST_PER_PROCESS);
        processes * PROCESS_OVERHEAD + space_overhead(self.amounts.total)
    }
}

/// Sums over holdings, of what passes each reserve.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Load {
    pub resident: u64,
    pub fixed: u64,
    pub overhead: u64,
    /// The most that one of them could move, on the card or not.
    pub most_movable: u64,
    /// How many cost the pool anything.
    pub holders: usize,
    /// How many have something on the card that could leave.
    pub movers: usize,
}

impl Load {
    pub fn with(self, holding: Holding) -> Self {
        let (Amounts { total, resident, fixed }, overhead) = (holding.borrowed(), holding.overhead());
        let fixed = if holding.swaps { fixed } else { total };
        Self {
            resident: self.resident + resident,
            fixed: self.fixed + fixed,
            overhead: self.overhead + overhead,
            most_movable: self.most_movable.max(total.saturating_sub(fixed)),
            holders: self.holders + usize::from(total + overhead > 0),
            movers: self.movers + usize::from(resident > fixed),
        }
    }
}

impl FromIterator<Holding> for Load {
    fn from_iter<I: IntoIterator<Item = Holding>>(holdings: I) -> Self {
        holdings.into_iter().fold(Self::default(), Self::with)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sizes are in GiB, on a card of 24.
    fn pool(headroom: u64, reserves: &[u64], outsiders: u64) -> Pool {
        let (usable, reserves) = (Bytes::gib(24 - headroom), reserves.iter().copied().map(Bytes::gib));
        Pool::new(Bytes::gib(24), usable, usable, reserves, Bytes::gib(outsiders))
    }

    fn borrower(total: u64, resident: u64, fixed: u64) -> Holding {
        let amounts = Amounts { total: total << 30, resident: resident << 30, fixed: fixed << 30 };
        Holding { reserve: Bytes(0), swaps: true, amounts, processes: 1 }
    }

    #[test]
    fn reserves_and_outsiders_beyond_the_headroom_are_not_lent() {
        assert_eq!(pool(4, &[6, 0], 3).lendable, Bytes::gib(14));
        assert_eq!(pool(4, &[6, 0], 7).lendable, Bytes::gib(11));
    }

    #[test]
    fn each_borrower_must_fit_beside_what_the_others_cannot_move() {
        assert!(pool(0, &[0; 5], 0).can_all_run([borrower(20, 0, 0); 5]));
        assert!(!pool(0, &[0; 2], 0).can_all_run([borrower(20, 0, 0), borrower(5, 5, 5)]));
        assert!(!pool(0, &[0, 0, 5], 0).can_all_run([borrower(20, 0, 0)]));
    }

    #[test]
    fn a_lone_borrower_reaches_its_limit_unless_its_overhead_would_touch_a_guarantee() {
        assert!(pool(0, &[0], 0).can_all_run([borrower(24, 24, 0)]));
        assert!(pool(1, &[0, 7], 0).can_all_run([borrower(16, 16, 0)]));
        assert!(!pool(0, &[0, 8], 0).can_all_run([borrower(16, 16, 0)]));
    }

    #[test]
    fn a_guarantee_has_its_room_once_enough_has_left() {
        assert!(!pool(0, &[0, 0, 8], 0).holds([borrower(10, 10, 0); 2]));
        assert!(pool(0, &[0, 0, 8], 0).holds([borrower(10, 10, 0), borrower(10, 5, 0)]));
    }
}
