//! Who gets room first, who gives it first, and who need not give it yet.

use std::cmp::Reverse;
use std::time::Duration;

use super::round::Round;
use super::tenant::Tenant;
use super::turns::{STARVED_AFTER, Turn};
use crate::moment::Moment;

impl Round<'_> {
    /// Lower comes first.
    pub(super) fn place_in_queue(&self, tenant: usize, since: Moment) -> impl Ord + use<> {
        let Tenant { priority, memory, .. } = &self.tenants[tenant];
        // A switch that has begun is finished, or two could take the same room from each other for ever.
        let has_begun = memory.turns.wait.is_some_and(|wait| wait.served.is_some());
        ((self.world.now < since + STARVED_AFTER).then_some(Reverse((*priority, has_begun))), since)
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
        if tenant.priority >= rival && now < starves && self.is_arriving(index) && !turns.is_asleep() {
            return Some(now);
        }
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
