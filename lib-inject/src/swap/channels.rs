//! All of the program's channels that can reach CUDA's memory, those for copies and video too.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use super::cpu_maps::CpuMapping;
use crate::driver::{ControlError, Link, ObjectId, abi};
use crate::sys::Registers;

/// Where the program counts the work that it has given a channel.
#[derive(Clone, Copy)]
pub struct PutCounter {
    pub memory: CpuMapping,
    register: Registers,
}

impl PutCounter {
    pub fn new(memory: CpuMapping, offset: u64) -> Option<Self> {
        Some(Self { memory, register: memory.registers.part(offset.checked_sub(memory.request.offset)?, 4)? })
    }
}

pub struct Channel {
    pub group: ObjectId,
    pub subdevice: Option<ObjectId>,
    pub counter: Option<PutCounter>,
    pub last_count: u32,
}

#[derive(Default)]
pub struct Channels {
    channels: BTreeMap<ObjectId, Channel>,
    /// The groups and channels that may run. Opening any other would start it before it is set up.
    scheduled: BTreeSet<ObjectId>,
    has_unwatched: bool,
}

impl Channels {
    pub fn add(&mut self, id: ObjectId, channel: Channel) {
        self.channels.insert(id, channel);
        self.review();
    }

    pub fn get(&self, id: ObjectId) -> Option<&Channel> {
        self.channels.get(&id)
    }

    pub fn in_group(&self, group: ObjectId) -> Option<&Channel> {
        self.channels.values().find(|channel| channel.group == group)
    }

    pub fn set_scheduled(&mut self, id: ObjectId, is_scheduled: bool) {
        if is_scheduled {
            self.scheduled.insert(id);
        } else {
            self.scheduled.remove(&id);
        }
    }

    pub fn forget(&mut self, id: ObjectId) {
        if self.channels.remove(&id).is_some() {
            self.review();
        }
        self.scheduled.remove(&id);
    }

    /// The program is about to free memory that may hold counters.
    pub fn forget_counters_in(&mut self, id: ObjectId) {
        self.channels.values_mut().for_each(|channel| _ = channel.counter.take_if(|it| it.memory.request.object == id));
        self.review();
    }

    /// Whether each can be closed, and would show new work.
    pub fn can_be_watched(&self) -> bool {
        !self.has_unwatched
    }

    /// Whether any has got work since the last call. A counter wraps, so only that of a closed channel is sure to show it.
    pub fn have_new_work(&mut self) -> bool {
        self.channels.values_mut().fold(false, |any, channel| {
            let count = channel.counter.map_or(0, |counter| counter.register.read(0));
            any | (core::mem::replace(&mut channel.last_count, count) != count)
        })
    }

    /// The same, which leaves that work new.
    pub fn show_new_work(&self) -> bool {
        self.channels.values().any(|it| it.counter.is_some_and(|counter| counter.register.read(0) != it.last_count))
    }

    /// Only closed channels tell. In doubt, yes.
    pub fn have_unfinished_work(&self, link: Link) -> bool {
        self.live().any(|(&id, _)| link.channel_state(id) != Ok(0))
    }

    /// Tries every card's, whatever fails.
    pub fn set_closed(&self, link: Link, close: bool) -> Result<(), ControlError> {
        let mut cards = BTreeMap::<Option<ObjectId>, Vec<u32>>::new();
        self.live().for_each(|(id, channel)| cards.entry(channel.subdevice).or_default().push(id.handle));
        let mut outcome = Ok(());
        for (subdevice, channels) in cards {
            let subdevice = subdevice.ok_or(ControlError::Status(abi::NOT_SUPPORTED));
            for some in channels.chunks(abi::gate::MAX_ENTRIES) {
                outcome = outcome.and(subdevice.and_then(|subdevice| link.set_gate(subdevice, some, close)));
            }
        }
        outcome
    }

    fn review(&mut self) {
        self.has_unwatched =
            self.channels.values().any(|channel| channel.counter.is_none() || channel.subdevice.is_none());
    }

    fn live(&self) -> impl Iterator<Item = (&ObjectId, &Channel)> {
        self.channels
            .iter()
            .filter(|(id, channel)| self.scheduled.contains(id) || self.scheduled.contains(&channel.group))
    }
}
