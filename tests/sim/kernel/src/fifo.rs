//! One channel: its ring of entries, and the put counter in its USERD page that tells of new work.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{Access, ChannelParams, Handle, Status, USERD_PUT, status};
use crate::addresses::Target;
use crate::memory::Memory;
use crate::objects::{Kind, Objects, Place};

pub(crate) struct Channel {
    pub closed: bool,
    /// With UVM.
    pub is_registered: bool,
    /// Reads and writes that wait for the channel to open.
    waiting: u32,
    /// Its work comes by entries in its ring, which that of the simulated libcuda does not.
    pub is_fed: bool,
    ring: u64,
    entries: u32,
    /// The next entry that the card will take.
    get: u32,
    userd: Arc<Memory>,
    userd_offset: u64,
}

impl Channel {
    fn put(&self) -> Option<&AtomicU32> {
        self.userd.window.get()?.word(self.userd_offset + USERD_PUT)
    }

    /// Moves the put counter as libcuda would. It never comes full circle while the channel is closed.
    pub fn note_work(&mut self) {
        let Some(put) = self.put() else { return };
        let next = (put.load(SeqCst) + 1) % self.entries;
        if !self.closed || next != self.get {
            put.store(next, SeqCst);
        }
        if !self.closed {
            self.get = next;
        }
    }

    pub fn set_closed(&mut self, closed: bool) {
        if closed && !self.closed && !self.is_fed {
            self.get = self.put().map_or(0, |put| put.load(SeqCst));
        }
        self.closed = closed;
    }

    pub fn has_waiting_copies(&self) -> bool {
        self.waiting > 0 || (self.is_fed && self.put().is_some_and(|put| put.load(SeqCst) != self.get))
    }

    /// The addresses of the entries that were put since the last call.
    pub fn take_entries(&mut self) -> Option<Vec<u64>> {
        let put = Some(self.put()?.load(SeqCst)).filter(|put| *put < self.entries)?;
        let get = std::mem::replace(&mut self.get, put);
        let count = (put + self.entries - get) % self.entries;
        Some((get..get + count).map(|entry| self.ring + 8 * u64::from(entry % self.entries)).collect())
    }
}

impl Objects {
    pub fn add_channel(&mut self, place: Place, params: &ChannelParams) -> Result<Handle, Status> {
        let userd = self.memory(place.client, params.userd[0])?.clone();
        let &ChannelParams { ring, entries, userd_offsets: [userd_offset, ..], .. } = params;
        if !entries.is_power_of_two() || userd_offset >= userd.bytes {
            return Err(status::INVALID_ARGUMENT);
        }
        let channel = Channel {
            closed: false,
            is_registered: false,
            waiting: 0,
            is_fed: false,
            ring,
            entries,
            get: 0,
            userd,
            userd_offset,
        };
        channel.put().inspect(|put| put.store(0, SeqCst));
        let handle = self.add(place, Kind::Channel(channel));
        self.channels_changed(place.client, place.parent);
        Ok(handle)
    }

    pub fn channel_mut(&mut self, client: Handle, handle: Handle) -> Result<&mut Channel, Status> {
        match &mut self.get_mut(client, handle)?.kind {
            Kind::Channel(channel) => Ok(channel),
            _ => Err(status::OBJECT_NOT_FOUND),
        }
    }

    /// Reads or writes a byte, or says that it must wait for the channel to open.
    pub fn access(&mut self, client: Handle, handle: Handle, access: &mut Access) -> Result<(), Status> {
        let card = self.card_of(client, handle)?;
        let channel = self.channel_mut(client, handle)?;
        if access.waits == 0 {
            channel.note_work();
            channel.waiting += 1;
        }
        access.waits = channel.closed.into();
        if channel.closed {
            return Ok(());
        }
        channel.waiting -= 1;
        self.check_memory()?;
        self.accesses[card.index] += 1;
        match self.addresses.resolve(access.card.into(), access.address) {
            Some((Target::Video(memory), offset)) => {
                access.byte = memory.access(offset, (access.write != 0).then_some(access.byte));
                Ok(())
            }
            _ if access.address == 0 => Ok(()),
            _ => Err(status::INVALID_ARGUMENT),
        }
    }
}
