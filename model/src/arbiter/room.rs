//! Room on the card: who gets it, and who leaves.
//!
//! Waiters are taken in order. One is *served* if room can be made on all its cards now. It then has those cards to
//! itself, and gets each bit as it comes free. One that cannot be served takes nothing from anybody, and others may pass
//! it. So nobody waits while holding what another needs.

use std::time::Duration;

use gpuslice_region::swap::Amounts;

use super::round::{Round, Seat};
use super::turns::{Refusal, STARVED_AFTER};
use super::world::POLL;
use crate::moment::Moment;
use crate::request::Priority;

/// A tenant with no more than this on a card is not worth reading to learn what it has freed.
const RESIDUE: u64 = 64 << 20;
/// While the driver refuses a tenant its room, more is made this often. A dead process's memory is free sooner.
const MORE_ROOM_EVERY: Duration = Duration::from_millis(250);
const FIRST_MORE_ROOM: u64 = 64 << 20;

/// What the waiters ahead have settled for a card.
#[derive(Clone, Copy)]
struct Ahead {
    is_taken: bool,
    /// One of this priority could not get so much, and nor can one that is no higher and needs no less.
    in_vain: Option<(Priority, u64)>,
}

impl Round<'_> {
    /// A guarantee waits for no turn.
    pub(super) fn clear_guarantees(&mut self) {
        for (index, card) in self.world.cards.iter().enumerate() {
            let excess = |round: &Self, resident: &dyn Fn(&Seat) -> u64| {
                card.pool.overfilled(round.load(index, |seat| Some(on_card(seat, resident(seat)))))
            };
            if excess(self, &|seat| seat.cover().resident) == 0 {
                continue;
            }
            self.is_contested[index] = true;
            if !self.are_fresh(self.residents(index), card.changed) {
                continue;
            }
            let (victims, excess) = (self.victims(index, |_| true), excess(self, &|seat| self.promised(seat)));
            let excess = self.take_unused(&victims, excess);
            // With no guarantee to keep, whatever is on the card fits there.
            if card.has_guarantees {
                self.evict(&victims, excess);
                if self.seats_on(index).any(Seat::is_leaving) {
                    self.look_again(self.world.now + POLL);
                }
            }
        }
    }

    pub(super) fn serve_waiters(&mut self) {
        let at_first = |card| Ahead { is_taken: self.is_unsure(card), in_vain: None };
        let mut ahead: Vec<Ahead> = (0..self.by_card.len()).map(at_first).collect();
        (0..self.tenants.len()).for_each(|tenant| self.make_more_room(tenant, &mut ahead));

        let waits = |index: usize| Some((index, self.tenants[index].memory.turns.waits_since(self.world.now)?));
        let mut queue: Vec<(usize, Moment)> = (0..self.tenants.len()).filter_map(waits).collect();
        queue.sort_by_cached_key(|&(tenant, since)| self.place_in_queue(tenant, since));
        for &(tenant, since) in &queue {
            self.consider(tenant, since, &mut ahead);
        }
        // Room that nobody can use yet goes to the first in line, whose switch will be the shorter for it.
        let sleepers = (0..self.tenants.len()).filter(|&tenant| self.tenants[tenant].memory.turns.is_asleep());
        for tenant in queue.iter().map(|&(tenant, _)| tenant).chain(sleepers).collect::<Vec<_>>() {
            let seats = self.short_seats(tenant);
            if self.lacks_room(tenant) {
                if !self.is_taken(&seats, &ahead) {
                    seats.iter().for_each(|&seat| self.give_free_room(seat));
                    seats.iter().for_each(|&seat| ahead[self.seats[seat].part.card].is_taken = true);
                }
                seats.iter().for_each(|&seat| self.is_contested[self.seats[seat].part.card] = true);
            }
        }
        // Those whose loans have just changed are given their time to move.
        (0..self.tenants.len()).for_each(|tenant| self.follow_progress(tenant));
    }

    fn consider(&mut self, tenant: usize, since: Moment, ahead: &mut [Ahead]) {
        let (seats, now) = (self.short_seats(tenant), self.world.now);
        let is_served = !self.is_taken(&seats, ahead) && self.serve(tenant, since, &seats, ahead);
        self.outcomes[tenant].is_served = is_served;
        let is_slow_on = |&seat: &usize| self.seats_on(self.seats[seat].part.card).any(|it| self.is_about_to_leave(it));
        let is_held_up = is_served && seats.iter().any(is_slow_on);
        if let Some(wait) = &mut self.tenants[tenant].memory.turns.wait {
            let was_held_up = std::mem::replace(&mut wait.is_held_up, is_held_up);
            wait.served = is_served.then(|| wait.served.filter(|_| !was_held_up).unwrap_or(now));
        }
        if is_served {
            seats.iter().for_each(|&seat| self.give_free_room(seat));
        }
        if !self.lacks_room(tenant) {
            self.outcomes[tenant].is_granted = true;
            self.tenants[tenant].memory.turns.admit(now);
            return;
        }
        self.look_again(now + POLL);
        self.look_again(since + STARVED_AFTER);
        seats.iter().for_each(|&seat| ahead[self.seats[seat].part.card].is_taken |= is_served);
    }

    /// Makes room on all these seats' cards, or on none. Says whether it does, or may once reports are read.
    fn serve(&mut self, tenant: usize, since: Moment, seats: &[usize], ahead: &mut [Ahead]) -> bool {
        let (priority, now) = (self.tenants[tenant].priority, self.world.now);
        let movable = |seat: &Seat| seat.need().saturating_sub(seat.floor());
        let has_turn = self.tenants[tenant].memory.turns.has_turn(now);
        let is_in_vain = |seat: &Seat| {
            ahead[seat.part.card].in_vain.is_some_and(|(its, bytes)| priority <= its && movable(seat) >= bytes)
        };
        if !has_turn && seats.iter().any(|&seat| is_in_vain(&self.seats[seat])) {
            return false;
        }

        let (mut plans, mut are_fresh) = (Vec::new(), true);
        for &index in seats {
            let seat = self.seats[index];
            let excess = self.excess(index, seat.need(), |other| self.promised(other));
            let mut unsure = self.residents(seat.part.card);
            unsure.retain(|&other| excess > 0 || self.is_leaving(other));
            are_fresh &= self.are_fresh(unsure, if excess > 0 { since } else { Moment::ZERO });
            plans.extend((excess > 0).then_some((index, excess)));
        }
        if !are_fresh {
            // It keeps its place meanwhile, but its switch has not begun.
            seats.iter().for_each(|&seat| ahead[self.seats[seat].part.card].is_taken = true);
            return self.tenants[tenant].memory.turns.wait.is_some_and(|wait| wait.served.is_some());
        }
        let keeps = |round: &Self, other: &Seat| round.keeps_room(other.tenant, tenant, since);
        for &(index, _) in &plans {
            let seat = self.seats[index];
            let least = |other: &Seat| match keeps(self, other) {
                _ if self.is_stuck(other) => self.promised(other),
                Some(_) => self.used(other),
                None => other.floor().min(self.used(other)),
            };
            if self.excess(index, seat.need(), least) > 0 {
                let ends = self.seats_on(seat.part.card).filter_map(|other| keeps(self, other)).filter(|&at| at > now);
                self.look_again(ends.min().unwrap_or(now));
                ahead[seat.part.card].in_vain = Some((priority, movable(&seat)));
                return false;
            }
        }
        for (index, excess) in plans {
            let mut victims = self.victims(self.seats[index].part.card, |other| other.tenant != tenant);
            let excess = self.take_unused(&victims, excess);
            victims.retain(|&other| keeps(self, &self.seats[other]).is_none());
            self.evict(&victims, excess);
        }
        true
    }

    /// The driver knows better than any figure. As much as the tenant still has to bring in is always enough.
    fn make_more_room(&mut self, tenant: usize, ahead: &mut [Ahead]) {
        let (is_refused, is_arriving) =
            (self.tenants[tenant].says(|report| report.driver_refuses), self.is_arriving(tenant));
        let (now, turns) = (self.world.now, &mut self.tenants[tenant].memory.turns);
        let first = Refusal { since: now, next: now + MORE_ROOM_EVERY, bytes: FIRST_MORE_ROOM };
        // A block that gets in between two refusals does not make the steps small again.
        turns.refusal = turns.refusal.or(is_refused.then_some(first)).filter(|_| is_arriving);
        let Some(Refusal { since, next, bytes }) = turns.refusal.filter(|_| is_refused && !turns.is_asleep()) else {
            return;
        };
        self.decision.measure = true;
        if now >= next {
            turns.refusal = Some(Refusal { since, next: now + MORE_ROOM_EVERY, bytes: bytes.saturating_mul(4) });
        }
        self.look_again(if now >= next { now + MORE_ROOM_EVERY } else { next });
        for index in self.outcomes[tenant].seats.clone() {
            let seat = self.seats[index];
            let (card, missing) = (seat.part.card, seat.need().saturating_sub(seat.held.resident));
            if missing == 0 {
                continue;
            }
            (ahead[card].is_taken, self.is_contested[card]) = (true, true);
            let is_coming = self.seats_on(card).any(|other| other.is_leaving() && !self.is_stuck(other));
            let may_go =
                |other: &Seat| other.tenant != tenant && self.keeps_room(other.tenant, tenant, since).is_none();
            if is_coming || (now >= next && self.evict(&self.victims(card, may_go), bytes.min(missing)) > 0) {
                self.tenants[tenant].memory.turns.excuse();
            }
        }
    }

    /// The tenant's seats on which it needs more than it is allowed.
    fn short_seats(&self, tenant: usize) -> Vec<usize> {
        let is_short = |&seat: &usize| self.seats[seat].need() > self.seats[seat].allowance.resident;
        self.outcomes[tenant].seats.clone().filter(is_short).collect()
    }

    fn is_taken(&self, seats: &[usize], ahead: &[Ahead]) -> bool {
        seats.iter().any(|&seat| ahead[self.seats[seat].part.card].is_taken)
    }

    fn residents(&self, card: usize) -> Vec<usize> {
        let matters =
            |seat: &&Seat| seat.is_leaving() || seat.cover().resident > seat.floor().min(seat.reserve() + RESIDUE);
        self.seats_on(card).filter(matters).map(|seat| seat.tenant).collect()
    }

    fn is_stuck(&self, seat: &Seat) -> bool {
        self.tenants[seat.tenant].memory.turns.is_stuck
    }

    /// What the seat will have once it has done as it is told, if it does.
    fn promised(&self, seat: &Seat) -> u64 {
        seat.allowance.resident.max(if self.is_stuck(seat) { seat.held.resident } else { 0 })
    }

    /// The part of its allowance that it has filled, or is about to.
    fn used(&self, seat: &Seat) -> u64 {
        let is_coming = self.outcomes[seat.tenant].is_served
            || (self.is_arriving(seat.tenant) && !self.tenants[seat.tenant].memory.turns.is_asleep());
        seat.allowance.resident.min(seat.held.resident.max(seat.reserve()).max(if is_coming { seat.need() } else { 0 }))
    }

    /// By how much the card would be too full, if the seat had `resident` and each other what `others` gives.
    pub(super) fn excess(&self, index: usize, resident: u64, others: impl Fn(&Seat) -> u64) -> u64 {
        let Seat { tenant, part, .. } = self.seats[index];
        let amounts = |seat: &Seat| Some(on_card(seat, if seat.tenant == tenant { resident } else { others(seat) }));
        self.world.cards[part.card].pool.overfilled(self.load(part.card, amounts))
    }

    fn give_free_room(&mut self, index: usize) {
        let need = self.seats[index].need();
        let room = need.saturating_sub(self.excess(index, need, |other| other.cover().resident));
        let allowance = &mut self.seats[index].allowance;
        allowance.resident = allowance.resident.max(room);
    }

    /// The card's seats that have anything to give, in the order in which they give it.
    fn victims(&self, card: usize, may_go: impl Fn(&Seat) -> bool) -> Vec<usize> {
        let can_give = |seat: &Seat| seat.allowance.resident > seat.floor() && may_go(seat);
        let mut victims: Vec<usize> =
            self.by_card[card].iter().copied().filter(|&seat| can_give(&self.seats[seat])).collect();
        victims.sort_by_cached_key(|&seat| self.place_as_victim(self.seats[seat].tenant));
        victims
    }

    /// Takes back room that is lent and empty. Gives what is still missing.
    fn take_unused(&mut self, victims: &[usize], mut missing: u64) -> u64 {
        for &index in victims {
            if missing > 0 {
                let used = self.used(&self.seats[index]);
                missing =
                    missing.saturating_sub(std::mem::replace(&mut self.seats[index].allowance.resident, used) - used);
            }
        }
        missing
    }

    /// Tells borrowers to leave, until so many bytes will be free. Gives how many will.
    fn evict(&mut self, victims: &[usize], bytes: u64) -> u64 {
        let mut missing = bytes;
        for &index in victims {
            let (seat, idle_since) = (self.seats[index], self.idle_since(self.seats[index].tenant));
            let used = self.used(&seat);
            let taken = used.saturating_sub(seat.floor()).min(missing);
            if taken > 0 && !self.is_stuck(&seat) {
                self.seats[index].allowance.resident = used - taken;
                self.outcomes[seat.tenant].is_evicted |= seat.part.lending.swaps;
                self.tenants[seat.tenant].memory.turns.dismiss(self.world.now, idle_since);
                missing -= taken;
            }
        }
        bytes - missing
    }
}

/// Slack in `fixed` takes no room.
fn on_card(seat: &Seat, resident: u64) -> Amounts {
    Amounts { total: seat.cover().total, resident, fixed: seat.held.fixed }
}
