//! What is remembered of a tenant's turns: whether it waits, has one, or has stopped moving.

use std::time::Duration;

use crate::moment::Moment;

/// A turn lasts so many switches, so the card works for 95% of the time.
const SWITCHES_PER_TURN: u32 = 20;
const SHORTEST_TURN: Duration = Duration::from_millis(200);
/// A tenant can drag out its own switch. This is still ten times what the largest card takes on a slow bus.
const LONGEST_TURN: Duration = Duration::from_secs(60);
/// Whoever has waited this long comes first, and keeps a whole turn, whatever its priority.
pub(super) const STARVED_AFTER: Duration = Duration::from_secs(60);
/// Less is no sign that a tenant moves.
const PROGRESS: u64 = 256 << 20;
/// Before its first copy a borrower waits for its swap space, and pins that at about this rate.
const PINNED_PER_MS: u64 = 2 << 20;
/// For a copy that was not measured, on PCIe 4. PCIe 5 takes half as long.
const BYTES_PER_MS: u64 = 20 << 20;
#[derive(Debug, Clone, Default)]
pub(super) struct Turns {
    pub wait: Option<Wait>,
    pub turn: Option<Turn>,
    /// From when room was first made for it, while it has all of that and is not yet back.
    pub arriving: Option<Moment>,
    pub was_busy: bool,
    /// A gap in its work of up to this length is no idleness, while its turn lasts.
    pub pause: Duration,
    /// It is leaving since it seemed idle, from this time on the wall clock.
    pub left_idle: Option<u64>,
    pub progress: Option<Progress>,
    /// Its swap space, and by when it will have pinned that.
    space: Option<(u64, Moment)>,
    /// It is told to leave, and does not.
    pub is_stuck: bool,
    /// It has been stuck, and has not left since.
    pub is_doubted: bool,
    /// It waits, had its room, and did not use it.
    pub asleep: Option<Sleep>,
    pub sleeps: u32,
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
pub(super) struct Turn {
    /// The turn holds against those that began to wait no sooner. So one that has passed a waiter never delays it.
    pub queued: Moment,
    pub ends: Moment,
    pub is_earned: bool,
}

/// Where a tenant was when it was last seen to move.
#[derive(Debug, Clone, Copy)]
pub(super) struct Progress {
    pub is_leaving: bool,
    pub since: Moment,
    pub deadline: Moment,
    pub resident: u64,
    /// It has moved before, since it began to leave or to arrive.
    pub has_begun: bool,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Sleep {
    pub until: Moment,
    pub asks: Option<u64>,
    pub resident: u64,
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
    pub fn follow_space(&mut self, space: u64, now: Moment) -> Moment {
        let (had, pinned) = self.space.unwrap_or((space, Moment::ZERO));
        let more = Duration::from_millis(space.saturating_sub(had) / PINNED_PER_MS);
        self.space.insert((space, if space > had { pinned.max(now) + more } else { pinned })).1
    }

    /// Gives one that `should_move` its time again whenever it has.
    pub fn move_on(&mut self, is_leaving: bool, should_move: bool, resident: u64, now: Moment, patience: Duration) {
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

pub(super) fn turn_after(switch: Duration) -> Duration {
    (switch * SWITCHES_PER_TURN).clamp(SHORTEST_TURN, LONGEST_TURN)
}

pub(super) fn copy_time(bytes: u64) -> Duration {
    Duration::from_millis(bytes / BYTES_PER_MS)
}

pub(super) fn between(earlier: Moment, later: Moment) -> Duration {
    Duration::from_nanos(later.0.saturating_sub(earlier.0))
}
