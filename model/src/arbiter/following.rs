//! Follows each tenant from one report to the next: when it begins to wait, to work or to leave, and whether it moves.

use std::time::Duration;

use super::round::{Round, Seat};
use super::turns::{Progress, Sleep, Turn, Wait, between, copy_time, turn_after};

/// One that should be moving, and has not moved on in this time and that of one copy, is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);
/// For no longer than this is its swap space taken for the reason why it has not moved.
const LONGEST_START: Duration = Duration::from_secs(20);
/// A waiter that did not use its room is offered it again after a time that doubles up to this.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
/// The longest gap in its work that a borrower can be excused.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Round<'_> {
    pub(super) fn is_leaving(&self, tenant: usize) -> bool {
        self.seats_of(tenant).iter().any(Seat::is_leaving)
    }

    /// It waits for room that its loan does not give.
    pub(super) fn lacks_room(&self, tenant: usize) -> bool {
        self.tenants[tenant].is_waiting()
            && self.seats_of(tenant).iter().any(|seat| seat.need() > seat.allowance.resident)
    }

    /// It has the room that it waits for, and has not filled it yet.
    pub(super) fn is_arriving(&self, tenant: usize) -> bool {
        let is_short = |seat: &Seat| seat.need() > seat.held.resident;
        self.tenants[tenant].is_waiting() && !self.lacks_room(tenant) && self.seats_of(tenant).iter().any(is_short)
    }

    /// Since when it has had no work, on the wall clock.
    pub(super) fn idle_since(&self, tenant: usize) -> Option<u64> {
        self.tenants[tenant].report.as_ref().filter(|report| !report.waiting)?.idle_since
    }

    pub(super) fn follow_tenants(&mut self) {
        for tenant in 0..self.tenants.len() {
            self.follow_progress(tenant);
            self.follow_turn(tenant);
        }
    }

    /// It is told to leave, and has not begun to, nor been given up on.
    pub(super) fn is_about_to_leave(&self, seat: &Seat) -> bool {
        let turns = &self.tenants[seat.tenant].memory.turns;
        let has_begun = |progress: Progress| {
            progress.is_leaving && (progress.has_begun || self.resident(seat.tenant) < progress.resident)
        };
        seat.is_leaving() && !turns.is_stuck && !turns.progress.is_some_and(has_begun)
    }

    fn resident(&self, tenant: usize) -> u64 {
        self.seats_of(tenant).iter().map(|seat| seat.held.resident).sum()
    }

    pub(super) fn follow_progress(&mut self, index: usize) {
        let (is_leaving, is_arriving, now) = (self.is_leaving(index), self.is_arriving(index), self.world.now);
        let resident = self.resident(index);
        // One block may be all that it has, and shows only once it has moved.
        let patience =
            STUCK_AFTER + copy_time(self.seats_of(index).iter().map(|seat| seat.wanted.resident).max().unwrap_or(0));
        let tenant = &mut self.tenants[index];
        let (asks, is_waiting, space) = (tenant.asks(), tenant.is_waiting(), tenant.allocated);
        let awaits_space = !self.world.has_space_failed && tenant.says(|report| report.space_wanted > space);
        let turns = &mut tenant.memory.turns;

        turns
            .asleep
            .take_if(|sleep| !is_waiting || now >= sleep.until || asks != sleep.asks || resident > sleep.resident);
        let pinned = turns.follow_space(space, now);
        turns.move_on(is_leaving, is_leaving || (is_arriving && !turns.is_asleep()), resident, now, patience);
        let deadline = turns.progress.map(|Progress { since, deadline, .. }| {
            let ready =
                if awaits_space { since + LONGEST_START } else { (since + LONGEST_START).min(pinned + patience) };
            if is_leaving && !turns.is_doubted { deadline.max(ready) } else { deadline }
        });

        let is_overdue = deadline.is_some_and(|deadline| now >= deadline);
        turns.is_stuck = is_overdue && is_leaving;
        turns.is_doubted |= turns.is_stuck;
        if is_overdue && !is_leaving {
            turns.sleeps += 1;
            let until = now + (STUCK_AFTER * (1 << turns.sleeps.min(8))).min(LONGEST_SLEEP);
            turns.asleep = Some(Sleep { until, asks, resident });
            (turns.turn, turns.arriving, turns.progress) = (None, None, None);
        } else if !is_waiting {
            turns.sleeps = 0;
        }
        if let Some(at) = turns.asleep.map(|sleep| sleep.until).or(deadline) {
            self.look_again(at);
        }
    }

    fn follow_turn(&mut self, index: usize) {
        let (lacks_room, is_arriving, is_leaving) =
            (self.lacks_room(index), self.is_arriving(index), self.is_leaving(index));
        let (is_busy, now) = (self.idle_since(index).is_none(), self.world.now);
        let borrowed = self.seats_of(index).iter().map(|seat| seat.held.resident.saturating_sub(seat.floor())).max();
        let turns = &mut self.tenants[index].memory.turns;

        if let (Some(served), Some(turn)) = (turns.arriving, &mut turns.turn) {
            turn.ends = now + turn_after(between(served, now));
        }
        turns.arriving.take_if(|_| !is_arriving);
        turns.wait = (lacks_room && !turns.is_asleep())
            .then(|| turns.wait.unwrap_or(Wait { since: now, served: None, is_held_up: false }));
        // Work that needs no room begins a turn too. So does all work, for an arbiter that has just taken over.
        let begins = !std::mem::replace(&mut turns.was_busy, is_busy) && is_busy;
        if begins && !lacks_room && !is_leaving && !turns.has_turn(now) {
            let ends = now + turn_after(copy_time(borrowed.unwrap_or(0)) / 2);
            turns.turn = Some(Turn { queued: now, ends, is_earned: false });
        }
        // If it has work again before it is even out, it was only pausing, as a training does for its next batch.
        if let Some(since) = turns.left_idle.take_if(|_| is_busy || !is_leaving) {
            let gap = Duration::from_nanos(self.world.wall_ns.saturating_sub(since));
            turns.pause = if is_busy { gap.saturating_mul(2).min(LONGEST_PAUSE) } else { turns.pause / 2 };
        }
    }
}
