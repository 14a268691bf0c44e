//! What is worth an event.

use std::time::Duration;

use super::decision::{Awaited, News};
use super::round::Round;
use super::turns::between;
use crate::moment::Moment;
use crate::units::Bytes;

/// A wait no longer than a switch is no news.
const LONG_WAIT: Duration = Duration::from_secs(2);

impl Round<'_> {
    pub(super) fn gather_news(&mut self) {
        for tenant in 0..self.tenants.len() {
            self.tell_swaps(tenant);
            self.tell_wait(tenant);
        }
    }

    fn tell_swaps(&mut self, index: usize) {
        let swapped = self.seats_of(index).iter().map(|seat| seat.held.total.saturating_sub(seat.held.resident)).sum();
        let (is_leaving, tenant) = (self.is_leaving(index), &mut self.tenants[index]);
        let (Some(report), told) = (&tenant.report, &mut tenant.memory.told) else { return };
        let counters = report.counters;
        let (outs, ins) = told.swaps.get_or_insert((counters.swap_outs, counters.swap_ins));
        told.swapped = told.swapped.max(swapped);
        let is_back = std::mem::replace(ins, counters.swap_ins) != counters.swap_ins;
        if (is_back || !is_leaving) && std::mem::replace(outs, counters.swap_outs) != counters.swap_outs {
            self.decision.news.push((index, News::SwappedOut { bytes: Bytes(told.swapped) }));
        }
        if is_back {
            let bytes = Bytes(std::mem::replace(&mut told.swapped, swapped) - swapped);
            self.decision
                .news
                .push((index, News::SwappedIn { bytes, wake: Duration::from_nanos(counters.last_wake_ns) }));
        }
    }

    fn tell_wait(&mut self, index: usize) {
        let (memory, now) = (&self.tenants[index].memory, self.world.now);
        let since = memory.turns.wait.map(|wait| wait.since).or(memory.turns.refusal.map(|refusal| refusal.since));
        let Some(since) = since.filter(|&since| memory.told.wait != Some(since)) else { return };
        if now < since + LONG_WAIT {
            return self.look_again(since + LONG_WAIT);
        }
        let missing =
            self.seats_of(index).iter().map(|seat| (seat.need().saturating_sub(seat.held.resident), seat.part));
        let Some((bytes, part)) = missing.max_by_key(|&(bytes, _)| bytes) else { return };
        let awaited =
            if memory.turns.wait.is_some() { self.awaited(index, part.card, since) } else { Awaited::Outsiders };
        let news = News::Waiting { position: part.position, bytes: Bytes(bytes), waited: between(since, now), awaited };
        self.decision.news.push((index, news));
        self.tenants[index].memory.told.wait = Some(since);
    }

    fn awaited(&self, waiter: usize, card: usize, since: Moment) -> Awaited {
        let residents =
            || self.seats_on(card).filter(|seat| seat.tenant != waiter && seat.held.resident > seat.floor());
        let find = |is_it: &dyn Fn(usize) -> bool| residents().map(|seat| seat.tenant).find(|&other| is_it(other));
        let lacks_space = |other: usize| {
            let tenant = &self.tenants[other];
            self.is_leaving(other) && tenant.says(|report| report.space_wanted > tenant.allocated)
        };
        let is_busy = |other: usize| !self.outcomes[other].is_served && self.keeps_room(other, waiter, since).is_some();
        let card = self.world.cards[card];
        (find(&lacks_space).map(Awaited::Space))
            .or_else(|| find(&|other| self.tenants[other].memory.turns.is_stuck).map(Awaited::Stuck))
            .or_else(|| find(&is_busy).map(Awaited::Busy))
            .unwrap_or(if card.is_disturbed() { Awaited::Outsiders } else { Awaited::Queue })
    }
}
