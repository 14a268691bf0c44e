//! One copy channel of the limiter's own. It runs while all of the program's are closed.

use syscalls::Errno;

use super::owned::{Object, Site, new_handle};
use crate::driver::push::{self, Piece};
use crate::driver::{ChannelMemory, ControlError, CopyRecipe, ObjectId, abi, swap_abi};
use crate::sys::{self, Registers, clock};

/// The host memory that a lane needs: its ring, the word that counts what is done, and commands for each entry.
pub const MEMORY: u64 = COMMANDS + ENTRIES as u64 * ENTRY_COMMANDS;
/// The bytes of USERD, in which a channel's counters lie, that are kept for each lane.
pub const USERD: u64 = 4096;

const ENTRIES: u32 = 256;
const DONE: u64 = 4096;
const COMMANDS: u64 = 8192;
const ENTRY_COMMANDS: u64 = 1024;
const PIECES_PER_ENTRY: usize = 27;
const _: () = assert!(push::words_for(PIECES_PER_ENTRY) as u64 * 4 <= ENTRY_COMMANDS);
const POLL_NS: u64 = 50_000;
/// An entry takes some 20 ms, so a lane that ends none in some 20 s has failed. A clock would also run while the process
/// is stopped.
const STALLED_POLLS: u32 = 200_000;

/// Counts the entries that a lane was given. It wraps.
pub type Ticket = u32;

/// Where a lane's registers and memory are.
#[derive(Clone, Copy)]
pub struct Wiring {
    /// Pinned, at the same address for the card.
    pub memory: Registers,
    pub userd: Registers,
    pub userd_handle: u32,
    pub userd_offset: u64,
    pub doorbell: Registers,
}

pub struct Lane {
    site: Site,
    wiring: Wiring,
    engine_class: u32,
    channel: ObjectId,
    token: u32,
    submitted: Ticket,
    _group: Object,
}

impl Lane {
    pub fn new(site: Site, recipe: CopyRecipe, wiring: Wiring) -> Result<Self, ControlError> {
        let link = site.link();
        let group = site.object(|handle| link.make_copy_group(site.device, handle, recipe))?;
        let (group_id, channel) = (site.device.sibling(group.handle), site.device.sibling(new_handle()));
        let Wiring { memory, userd_handle: userd, userd_offset, .. } = wiring;
        let memory = ChannelMemory { ring: memory.address(), entries: ENTRIES, userd, userd_offset };
        link.make_copy_channel(group_id, [channel.handle, new_handle()], recipe, memory)?;
        let token = link.token(channel)?;
        site.uvm.register_channel(site.card, channel.handle)?;
        let lane =
            Self { site, wiring, engine_class: recipe.engine_class, channel, token, submitted: 0, _group: group };
        link.schedule(group_id, recipe).map(|()| lane)
    }

    /// Starts the copies, after those that it has. It waits only if the ring is full.
    pub fn submit(&mut self, pieces: &[Piece]) -> Result<Ticket, ControlError> {
        let Wiring { memory, userd, doorbell, .. } = self.wiring;
        for pieces in pieces.chunks(PIECES_PER_ENTRY) {
            self.wait(self.submitted.wrapping_sub(ENTRIES - 2))?;
            let (index, ticket) = (u64::from(self.submitted % ENTRIES), self.submitted.wrapping_add(1));
            let start = COMMANDS + index * ENTRY_COMMANDS;
            let commands = push::commands(self.engine_class, pieces, memory.address() + DONE, ticket);
            let entry = push::entry(memory.address() + start, commands.len());
            for (start, words) in [(start, &commands[..]), (index * 8, &entry)] {
                (start..).step_by(4).zip(words).for_each(|(offset, &word)| memory.write(offset, word));
            }
            sys::write_barrier();
            userd.write(swap_abi::PUT, ticket % ENTRIES);
            sys::write_barrier();
            // Reading it back makes sure that the card has it before the doorbell.
            userd.read(swap_abi::PUT);
            doorbell.write(swap_abi::DOORBELL, self.token);
            sys::write_barrier();
            self.submitted = ticket;
        }
        Ok(self.submitted)
    }

    pub fn wait(&self, ticket: Ticket) -> Result<(), ControlError> {
        let (mut last, mut polls) = (0, 0);
        loop {
            let done = self.wiring.memory.read(DONE);
            if ticket.wrapping_sub(done).cast_signed() <= 0 {
                return Ok(());
            }
            polls = if core::mem::replace(&mut last, done) == done { polls + 1 } else { 0 };
            if polls == STALLED_POLLS {
                return Err(Errno::ETIMEDOUT.into());
            }
            clock::sleep(POLL_NS);
        }
    }

    pub fn finish(&self) -> Result<(), ControlError> {
        self.wait(self.submitted)
    }

    /// Whether a closed channel of this card shows work that it has not begun, which `pieces` are for this one.
    pub fn shows_pending_work(&mut self, pieces: &[Piece]) -> Result<bool, ControlError> {
        let (Self { site, channel, .. }, link) = (&*self, self.site.link());
        let (subdevice, channel) = (site.subdevice, *channel);
        link.set_gate(subdevice, &[channel.handle], true)?;
        let is_pending = |_| link.channel_state(channel).is_ok_and(|state| state & abi::channel_state::PENDING != 0);
        // The doorbell may take a moment to arrive.
        let shows = self.submit(pieces).map(|_| (0..10).any(is_pending));
        link.set_gate(subdevice, &[channel.handle], false)?;
        self.finish()?;
        shows
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let _ = self.site.uvm.unregister_channel(self.channel.handle);
    }
}
