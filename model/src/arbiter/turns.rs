//! Where each tenant stands: whether it waits, has a turn, or has stopped moving. And so, whom it need not make room for.

use std::cmp::Reverse;
use std::time::Duration;

use super::round::{Round, Seat};
use crate::moment::Moment;

/// A turn lasts so many switches, so the card works for 95% of the time.
const SWITCHES_PER_TURN: u32 = 20;
const SHORTEST_TURN: Duration = Duration::from_millis(200);
/// A tenant can drag out its own switch. This is still ten times what the largest card takes on a slow bus.
const LONGEST_TURN: Duration = Duration::from_secs(60);
/// Whoever has waited this long comes first, and keeps a whole turn, whatever its priority.
pub(super) const STARVED_AFTER: Duration = Duration::from_secs(60);
/// One that should be moving, and has not moved [`PROGRESS`] in this time and that of one copy, is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const PROGRESS: u64 = 256 << 20;
/// Before its first copy a borrower waits for its swap space, and pins that at about this rate. For no longer than
/// [`LONGEST_START`] is that taken for the reason why it has not moved.
const PINNED_PER_MS: u64 = 2 << 20;
const LONGEST_START: Duration = Duration::from_secs(20);
/// For a copy that was not measured, on PCIe 4. PCIe 5 takes half as long.
const BYTES_PER_MS: u64 = 20 << 20;
/// A waiter that did not use its room is offered it again after a time that doubles up to this.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub(super) struct Turns {
    pub wait: Option<Wait>,
    turn: Option<Turn>,
    /// From when room was first made for it, while it has all of that and is not yet back.
    arriving: Option<Moment>,
    was_busy: bool,
    /// A gap in its work of up to this length is no idleness, while its turn lasts.
    pause: Duration,
    /// It is leaving since it seemed idle, from this time on the wall clock.
    left_idle: Option<u64>,
    progress: Option<Progress>,
    /// Its swap space, and by when it will have pinned that.
    space: Option<(u64, Moment)>,
    /// It is told to leave, and does not.
    pub is_stuck: bool,
    /// It has been stuck, and has not left since.
    is_doubted: bool,
    /// It waits, had its room, and did not use it.
    asleep: Option<Sleep>,
    sleeps: u32,
    pub refusal: Option<Refusal>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Wait {
    pub since: Moment,
    /// Since when room is being made for it.
    pub served: Option<Moment>,
    /// At the last look, one that is to make that room had not begun. That is no part of the switch.
    pub is_held_up: bool,
}

#[derive(Debug, Clone, Copy)]
struct Turn {
    /// The turn holds against those that began to wait no sooner. So one that has passed a waiter never delays it.
    queued: Moment,
    ends: Moment,
    is_earned: bool,
}

/// Where a tenant was when it was last seen to move.
#[derive(Debug, Clone, Copy)]
struct Progress {
    is_leaving: bool,
    since: Moment,
    deadline: Moment,
    resident: u64,
    /// It has moved before, since it began to leave or to arrive.
    has_begun: bool,
}

#[derive(Debug, Clone, Copy)]
struct Sleep {
    until: Moment,
    asks: Option<u64>,
    resident: u64,
}

/// The driver refuses it the room that it has by its loan.
#[derive(Debug, Clone, Copy)]
pub(super) struct Refusal {
    pub since: Moment,
    /// When more room is made, and how much.
    pub next: Moment,
    pub bytes: u64,
}

impl Turns {
    pub fn is_asleep(&self) -> bool {
        self.asleep.is_some()
    }

    pub fn has_turn(&self, now: Moment) -> bool {
        self.turn.is_some_and(|turn| now < turn.ends) || self.arriving.is_some()
    }

    /// Since when it counts as waiting. A turn that was earned is whole, so the room to grow in it is earned too.
    pub fn waits_since(&self, now: Moment) -> Option<Moment> {
        let earned = self.turn.filter(|turn| turn.is_earned && self.has_turn(now));
        self.wait.map(|wait| earned.map_or(wait.since, |turn| turn.queued))
    }

    /// It has all the room that it waited for. More room within a turn does not lengthen the turn.
    pub fn admit(&mut self, now: Moment) {
        let Some(Wait { since, served, .. }) = self.wait.take() else { return };
        if !self.has_turn(now) {
            let served = served.unwrap_or(now);
            let is_earned = now >= since + STARVED_AFTER;
            self.turn = Some(Turn { queued: since, ends: now + turn_after(between(served, now)), is_earned });
            self.arriving = Some(served);
        }
    }

    /// It is told to leave.
    pub fn dismiss(&mut self, now: Moment, idle_since: Option<u64>) {
        if self.has_turn(now) && idle_since.is_some() {
            self.left_idle = idle_since;
        }
        (self.turn, self.arriving) = (None, None);
    }

    /// Gives the time by which it will have pinned what it has.
    fn follow_space(&mut self, space: u64, now: Moment) -> Moment {
        let (had, pinned) = self.space.unwrap_or((space, Moment::ZERO));
        let more = Duration::from_millis(space.saturating_sub(had) / PINNED_PER_MS);
        self.space.insert((space, if space > had { pinned.max(now) + more } else { pinned })).1
    }

    /// Gives one that `should_move` its time again whenever it has.
    fn move_on(&mut self, is_leaving: bool, should_move: bool, resident: u64, now: Moment, patience: Duration) {
        self.is_doubted &=
            !self.progress.is_some_and(|last| last.is_leaving && !is_leaving && resident < last.resident);
        let last = self.progress.filter(|last| last.is_leaving == is_leaving);
        let has_moved =
            |last: &Progress| resident.abs_diff(last.resident) >= PROGRESS && (resident < last.resident) == is_leaving;
        let anew = Progress { is_leaving, since: now, deadline: now + patience, resident, has_begun: last.is_some() };
        self.progress = should_move.then(|| last.filter(|last| !has_moved(last)).unwrap_or(anew));
    }

    /// Something was done for it, so its time starts again.
    pub fn excuse(&mut self) {
        self.progress = None;
    }
}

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

    /// Lower comes first.
    pub(super) fn place_in_queue(&self, tenant: usize, since: Moment) -> impl Ord + use<> {
        let priority = (self.world.now < since + STARVED_AFTER).then_some(Reverse(self.tenants[tenant].priority));
        (priority, since)
    }

    /// Lower leaves first.
    pub(super) fn place_as_victim(&self, index: usize) -> impl Ord + use<> {
        let tenant = &self.tenants[index];
        let (turns, still_runs) =
            (&tenant.memory.turns, tenant.says(|report| report.running) && !self.is_leaving(index));
        // Of two that wait, the one that comes back later.
        let waits = Reverse(turns.wait.map_or(Moment(u64::MAX), |wait| wait.since));
        let idle = self.idle_since(index).unwrap_or(u64::MAX);
        (turns.is_doubted, tenant.priority, still_runs, idle, waits, turns.turn.map(|turn| turn.ends))
    }

    /// Until when `index` keeps its room against a tenant that has waited `since`. `None` if it does not.
    pub(super) fn keeps_room(&self, index: usize, waiter: usize, since: Moment) -> Option<Moment> {
        let (tenant, rival, now) = (&self.tenants[index], self.tenants[waiter].priority, self.world.now);
        let turns = &tenant.memory.turns;
        if self.outcomes[index].is_served {
            return Some(now);
        }
        let turn = turns.turn.filter(|_| turns.has_turn(now));
        let is_higher = tenant.priority > rival;
        let starves = since + STARVED_AFTER;
        let holds = |turn: &Turn| {
            turn.queued <= if is_higher { starves } else { since } && (tenant.priority >= rival || turn.is_earned)
        };
        let by_turn = turn.filter(holds).map(|turn| turn.ends);
        match self.idle_since(index) {
            Some(idle) => {
                let idle = Duration::from_nanos(self.world.wall_ns.saturating_sub(idle));
                Some(by_turn?.min(now + turns.pause.checked_sub(idle).filter(|left| !left.is_zero())?))
            }
            None if turns.is_asleep() || (turn.is_none() && turns.wait.is_some()) => None,
            None => by_turn.max((is_higher && now < starves).then_some(starves)),
        }
    }
}

fn turn_after(switch: Duration) -> Duration {
    (switch * SWITCHES_PER_TURN).clamp(SHORTEST_TURN, LONGEST_TURN)
}

fn copy_time(bytes: u64) -> Duration {
    Duration::from_millis(bytes / BYTES_PER_MS)
}

pub(super) fn between(earlier: Moment, later: Moment) -> Duration {
    Duration::from_nanos(later.0.saturating_sub(earlier.0))
}
