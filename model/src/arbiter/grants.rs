//! Grants of `total` and `fixed`. They are promises that the memory can always run again, so they are kept or refused,
//! and never waited for.

use std::time::Duration;

use gpuslice_region::swap::{Amounts, Shortage};

use super::pool::Load;
use super::round::{Round, Seat};
use super::space::space_counted;
use super::world::POLL;
use crate::moment::Moment;

/// What outsiders seem to hold may be a dead process's memory, or a liar's whom the guard is about to kill. So the
/// figure refuses nobody until it has stood for this long.
const STEADY: Duration = Duration::from_secs(1);
/// The longest that a refusal is put off.
const LONGEST_DOUBT: Duration = Duration::from_secs(2);

/// What the others leave to one seat.
pub(super) struct Bounds {
    seat: usize,
    others: Load,
    space: u64,
}

impl Round<'_> {
    /// Where a new reservation or an outsider has shrunk a pool, what was lent ahead of need comes back.
    pub(super) fn keep_promises(&mut self) {
        for (index, card) in self.world.cards.iter().enumerate() {
            if self.is_unsure(index) && !self.by_card[index].is_empty() {
                (self.is_contested[index], self.decision.measure) = (true, true);
                self.look_again(card.unsure_until);
            }
            if card.pool.overdrawn(self.load(index, |seat| Some(seat.cover()))) > 0 {
                self.take_back_slack(&self.by_card[index].clone(), card.changed);
            }
        }
        // A new guarantee and the guard count one that must leave at all that it was granted, and this one may for long.
        for tenant in 0..self.tenants.len() {
            let has_slack = |seat: &Seat| seat.allowance.total > seat.wanted.total.max(seat.reserve());
            if self.tenants[tenant].memory.turns.is_stuck && self.seats_of(tenant).iter().any(has_slack) {
                self.take_back_slack(&self.outcomes[tenant].seats.clone().collect::<Vec<_>>(), Moment::ZERO);
            }
        }
    }

    pub(super) fn answer_asks(&mut self) {
        let mut counted = None;
        for index in 0..self.seats.len() {
            let seat = self.seats[index];
            if seat.wanted.total <= seat.allowance.total && seat.wanted.fixed <= seat.allowance.fixed {
                continue;
            }
            let asked = self.tenants[seat.tenant].memory.pending.unwrap_or(self.world.now);
            let is_granted = seat.shortage.is_none() && !self.is_unsure(seat.part.card) && {
                let counted = counted.get_or_insert_with(|| self.all_space_counted());
                self.answer(index, asked, counted)
            };
            if !is_granted {
                // Nobody leaves for memory that may be refused.
                self.seats[index].wanted.resident = seat.wanted.resident.min(seat.held.total);
                self.outcomes[seat.tenant].is_pending |= self.seats[index].shortage.is_none();
            }
        }
        for (tenant, outcome) in self.tenants.iter_mut().zip(&self.outcomes) {
            tenant.memory.pending = outcome.is_pending.then(|| tenant.memory.pending.unwrap_or(self.world.now));
        }
    }

    /// Says whether the seat has all that it asks for.
    fn answer(&mut self, index: usize, asked: Moment, counted: &mut u64) -> bool {
        let (seat, bounds) = (self.seats[index], self.bounds(index, *counted));
        let wanted = Amounts { resident: 0, ..seat.wanted };
        let Some(shortage) = self.shortage(&bounds, wanted) else {
            self.grant(index, wanted, counted);
            self.outcomes[seat.tenant].is_granted = true;
            return true;
        };
        self.is_contested[seat.part.card] = true;
        let rivals = match shortage {
            Shortage::Card => self.by_card[seat.part.card].clone(),
            Shortage::SwapSpace => (0..self.seats.len()).collect(),
        };
        if !self.take_back_slack(&rivals, asked) || self.is_in_doubt(&seat, shortage, asked) {
            return false;
        }
        // Another of its processes may need less.
        let with_fixed = |fixed| Amounts { total: fixed, resident: 0, fixed };
        let fixed = self.most(&bounds, seat.allowance.fixed, wanted.fixed, with_fixed);
        let total =
            self.most(&bounds, seat.allowance.total, wanted.total, |total| Amounts { total, ..with_fixed(fixed) });
        self.grant(index, Amounts { total, resident: 0, fixed }, counted);
        self.seats[index].shortage = Some(shortage);

        false
    }

    /// Whether the shortage may be about to end.
    fn is_in_doubt(&mut self, seat: &Seat, shortage: Shortage, asked: Moment) -> bool {
        let (card, now) = (self.world.cards[seat.part.card], self.world.now);
        let may_end = match shortage {
            Shortage::Card => card.is_disturbed() && (card.measured < asked || now < card.changed + STEADY),
            Shortage::SwapSpace => (0..self.tenants.len()).any(|tenant| self.is_giving_back_space(tenant)),
        };
        let is_in_doubt = may_end && now < asked + LONGEST_DOUBT;
        if is_in_doubt {
            self.decision.measure |= shortage == Shortage::Card;
            self.look_again(now + POLL);
        }
        is_in_doubt
    }

    /// Lowers these seats to what they hold or wait for. Says whether there was certainly no slack.
    fn take_back_slack(&mut self, seats: &[usize], since: Moment) -> bool {
        let borrows = |seat: &&Seat| seat.cover().total > seat.reserve();
        let tenants = seats.iter().map(|&seat| &self.seats[seat]).filter(borrows).map(|seat| seat.tenant);
        if !self.are_fresh(tenants.collect(), since) {
            return false;
        }
        let mut was_none = true;
        for &index in seats {
            let seat = &mut self.seats[index];
            let used = seat.wanted.zip(Amounts::all(seat.reserve()), u64::max);
            seat.allowance = seat.allowance.zip(Amounts { resident: used.total, ..used }, u64::min);
            // What was granted in this very round stays covered only until the next.
            was_none &= (seat.cover().total, seat.cover().fixed) == (seat.allowance.total, seat.allowance.fixed);
        }
        was_none
    }

    pub(super) fn bounds(&self, index: usize, counted: u64) -> Bounds {
        let Seat { tenant, part, .. } = self.seats[index];
        let space = if self.world.has_space_failed { 0 } else { self.world.swap_space.0 };
        Bounds {
            seat: index,
            others: self.load(part.card, |seat| (seat.tenant != tenant).then(|| seat.cover())),
            space: space.saturating_sub(counted - self.space_of(tenant)),
        }
    }

    /// What would run out, if the seat were allowed at least these amounts.
    pub(super) fn shortage(&self, bounds: &Bounds, amounts: Amounts) -> Option<Shortage> {
        let seat = &self.seats[bounds.seat];
        let (card, raised) = (self.world.cards[seat.part.card], seat.cover().zip(amounts, u64::max));
        // An outsider that keeps a larger borrower waiting is no reason to refuse a smaller one what can move.
        let rivals = if raised.fixed > seat.cover().fixed { bounds.others.most_movable } else { 0 };
        let own = seat.holding(raised);
        if card.undisturbed.overdrawn(bounds.others.with(own)) > 0
            || card.pool.overdrawn(Load { most_movable: rivals, ..bounds.others }.with(own)) > 0
        {
            return Some(Shortage::Card);
        }
        let holding =
            |other: &Seat| other.holding_for_space(if other.part == seat.part { raised } else { other.cover() });
        let space = space_counted(self.seats_of(seat.tenant).iter().map(holding));
        (space > bounds.space.max(self.space_of(seat.tenant))).then_some(Shortage::SwapSpace)
    }

    /// The greatest figure from `least` to `most` whose amounts can be granted, or else `least`.
    pub(super) fn most(&self, bounds: &Bounds, least: u64, most: u64, amounts: impl Fn(u64) -> Amounts) -> u64 {
        let (mut fits, mut too_much, mut next) = (least, most + 1, most);
        while too_much > fits + 1 {
            *(if self.shortage(bounds, amounts(next)).is_none() { &mut fits } else { &mut too_much }) = next;
            next = fits.midpoint(too_much);
        }
        fits
    }

    /// Raises the seat to these amounts, and keeps the sum of the swap space up to date.
    pub(super) fn grant(&mut self, index: usize, amounts: Amounts, counted: &mut u64) {
        let tenant = self.seats[index].tenant;
        *counted -= self.space_of(tenant);
        let allowance = &mut self.seats[index].allowance;
        *allowance = allowance.zip(Amounts { total: amounts.total.max(amounts.fixed), ..amounts }, u64::max);
        *counted += self.space_of(tenant);
    }
}
