//! Compute channel groups: their work, their time slice, and closing and opening their channels.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{DisableChannels, Handle, Status, Work, status};
use crate::account::Ticket;
use crate::fifo::Channel;
use crate::machine::{Card, quirk};
use crate::monotonic_ns;
use crate::objects::{Kind, Objects, Place};
use crate::schedule::Queue;
use crate::timeline::MAX_QUEUES;

const STATE_PENDING: u32 = 4;
const DEFAULT_TIME_SLICE_US: u64 = 2048;
const LONGEST_TIME_SLICE_US: u64 = 10_000_000;
/// How long a dead neighbour's work may go on taking its share.
const REAP_PERIOD_NS: u64 = 50_000_000;

#[derive(Clone, Copy)]
pub(crate) struct Group {
    time_slice_us: u64,
    /// Whether any channel is closed. A real program would hang on that one.
    closed: bool,
    /// Whether any channel is open. A real program could run on that one.
    open: bool,
}

impl Group {
    fn weight(&self) -> u64 {
        if self.open { self.time_slice_us } else { 0 }
    }
}

impl Objects {
    pub fn add_compute_group(&mut self, place: Place) -> Result<Handle, Status> {
        self.usage(&place.card.ok_or(status::INVALID_OBJECT_PARENT)?).contexts.fetch_add(1, SeqCst);
        Ok(self.add(place, Kind::Group(Group { time_slice_us: DEFAULT_TIME_SLICE_US, closed: false, open: false })))
    }

    fn group(&mut self, client: Handle, handle: Handle) -> Result<(Card, &mut Group), Status> {
        let card = self.card_of(client, handle)?;
        match &mut self.get_mut(client, handle)?.kind {
            Kind::Group(group) => Ok((card, group)),
            _ => Err(status::NOT_SUPPORTED),
        }
    }

    pub fn set_time_slice(&mut self, client: Handle, handle: Handle, microseconds: u64) -> Result<(), Status> {
        if !(1..=LONGEST_TIME_SLICE_US).contains(&microseconds) {
            return Err(status::INVALID_ARGUMENT);
        }
        // A copy engine's group takes the control, but its time is not simulated.
        let Ok((card, group)) = self.group(client, handle) else { return Ok(()) };
        group.time_slice_us = microseconds;
        let weight = group.weight();
        self.usage(&card).time_slice_us.store(microseconds, SeqCst);
        self.change_queue(&card, client, handle, |queue| queue.weight = weight);
        Ok(())
    }

    pub fn disable_channels(&mut self, card: &Card, request: &DisableChannels) -> Result<(), Status> {
        let listed = request.clients.get(..request.count as usize).ok_or(status::INVALID_ARGUMENT)?;
        let listed = || listed.iter().copied().zip(request.channels);
        let mut groups = BTreeSet::new();
        for (client, handle) in listed() {
            let channel = self.get(client, handle)?;
            if !matches!(channel.kind, Kind::Channel(_)) || self.card_of(client, handle)?.index != card.index {
                return Err(status::OBJECT_NOT_FOUND);
            }
            groups.insert((client, channel.parent));
        }
        let (closed, failures) = (request.disable != 0, self.machine.opens_to_fail());
        if !closed && failures.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            return Err(status::TIMEOUT);
        }
        for (client, handle) in listed() {
            self.channel_mut(client, handle)?.set_closed(closed);
        }
        groups.into_iter().for_each(|(client, group)| self.channels_changed(client, group));
        if !closed {
            listed().for_each(|(client, handle)| self.run_copies_of(card, client, handle));
        }
        Ok(())
    }

    /// Only a closed channel tells whether work is left. Here all of a group's channels have the group's kernels.
    pub fn channel_state(&self, client: Handle, handle: Handle) -> Result<u32, Status> {
        if self.machine.has(quirk::STATE_DENIED) {
            return Err(status::INSUFFICIENT_PERMISSIONS);
        }
        let (channel, card) = (self.get(client, handle)?, self.card_of(client, handle)?);
        let own =
            |queue: &Queue| (queue.process, queue.client, queue.group) == (self.slot.ticket(), client, channel.parent);
        let has_work = |it: &Channel| it.has_waiting_copies() || self.machine.schedule(&card).queues.iter().any(own);
        let tells = matches!(&channel.kind, Kind::Channel(it) if it.closed && has_work(it));
        Ok(if tells && !self.machine.has(quirk::STATE_BLANK) { STATE_PENDING } else { 0 })
    }

    /// Brings a group up to date with its channels.
    pub fn channels_changed(&mut self, client: Handle, handle: Handle) {
        let any = |wanted| {
            let is_so = |child: &Handle| {
                self.get(client, *child).is_ok_and(|it| matches!(&it.kind, Kind::Channel(it) if it.closed == wanted))
            };
            self.get(client, handle).is_ok_and(|group| group.children.iter().any(is_so))
        };
        let (closed, open) = (any(true), any(false));
        let Ok((card, group)) = self.group(client, handle) else { return };
        let before = std::mem::replace(group, Group { closed, open, ..*group });
        let (weight, usage) = (group.weight(), self.usage(&card));
        if open != before.open {
            let ticket = self.slot.ticket();
            let own = |queue: &Queue| (queue.process, queue.client, queue.group) == (ticket, client, handle);
            if open && self.machine.schedule(&card).queues.iter().any(own) {
                // A fault is the program's to hear of, at its next look at its work.
                let _ = self.check_memory();
            }
            self.change_queue(&card, client, handle, |queue| queue.weight = weight);
        }
        if closed && !before.closed {
            let ticket = self.slot.ticket();
            self.machine.change_schedule(&card, ticket, |schedule| {
                if schedule.resident == ticket {
                    schedule.resident = Ticket(0);
                }
            });
            usage.times_closed.fetch_add(1, SeqCst);
            usage.closed_contexts.fetch_add(1, SeqCst);
        } else if before.closed && !closed {
            usage.closed_contexts.fetch_sub(1, SeqCst);
        }
    }

    /// Drops the work of a group whose channels are gone.
    pub fn group_freed(&self, card: &Card, client: Handle, handle: Handle) {
        let dropped_ns = self.change_queue(card, client, handle, |queue| std::mem::take(&mut queue.remaining_ns));
        self.usage(card).submitted_ns.fetch_sub(dropped_ns.unwrap_or(0), SeqCst);
        self.usage(card).contexts.fetch_sub(1, SeqCst);
    }

    pub fn work(&mut self, client: Handle, handle: Handle, work: &mut Work) -> Result<(), Status> {
        let (card, &mut group) = self.group(client, handle)?;
        work.closed = (!group.open).into();
        self.needs.check_health()?;
        if work.add_ns > 0 {
            if group.open {
                self.check_memory()?;
            }
            let add = |queue: &mut Queue| {
                (queue.remaining_ns, queue.weight) = (queue.remaining_ns.saturating_add(work.add_ns), group.weight());
                queue.remaining_ns
            };
            let Some(remaining_ns) = self.change_queue(&card, client, handle, add) else {
                self.machine.reap();
                return Err(status::INSUFFICIENT_RESOURCES);
            };
            self.usage(&card).submitted_ns.fetch_add(work.add_ns, SeqCst);
            work.remaining_ns = remaining_ns;
            if let Some(&last) = self.get(client, handle)?.children.last() {
                self.channel_mut(client, last)?.note_work();
            }
            return Ok(());
        }
        let (queues, ticket) = (self.machine.schedule(&card).queues, self.slot.ticket());
        let own = queues.iter().find(|queue| (queue.process, queue.client, queue.group) == (ticket, client, handle));
        work.remaining_ns = own.map_or(0, |queue| queue.remaining_ns);
        if own.is_none() {
            // The process may exit now, and work that was never written down would be lost to the samples.
            self.change_queue(&card, client, handle, |_| ());
        }
        if queues.len() > 1 && monotonic_ns() > self.reaped_at_ns + REAP_PERIOD_NS {
            self.reaped_at_ns = monotonic_ns();
            // The past is written down first, or the dead would leave it too and their share come back to us.
            self.change_queue(&card, client, handle, |_| ());
            self.machine.reap();
        }
        Ok(())
    }

    /// Changes a group's queue, which is kept only while it has work. Gives none if the card has no room for it.
    fn change_queue<T>(
        &self,
        card: &Card,
        client: Handle,
        group: Handle,
        change: impl Fn(&mut Queue) -> T,
    ) -> Option<T> {
        let process = self.slot.ticket();
        self.machine.change_schedule(card, process, |schedule| {
            let queues = &mut schedule.queues;
            let at = queues.iter().position(|it| (it.process, it.client, it.group) == (process, client, group));
            let mut queue = at.map_or(Queue { process, client, group, remaining_ns: 0, weight: 0 }, |at| queues[at]);
            let result = change(&mut queue);
            match at {
                Some(at) => queues[at] = queue,
                None if queues.len() < MAX_QUEUES => queues.push(queue),
                None => return None,
            }
            queues.retain(|queue| queue.remaining_ns > 0);
            Some(result)
        })
    }
}
