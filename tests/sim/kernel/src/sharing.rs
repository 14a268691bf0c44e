//! Memory with more than one reference: duplicated handles, and descriptors that it was exported to.
//!
//! It leaves its owner's slot for a table of its own, and lasts while a live process or an open file refers to it. An
//! open file is followed, wherever it is passed, by a lock on a byte that stands for the memory.
#![forbid(unsafe_code)]

use std::fs;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use crate::abi::{Handle, Status, status};
use crate::account::Ticket;
use crate::machine::{Card, Machine};
use crate::sys;

const MAX_SHARED: usize = 4096;
const MAX_HANDLES: usize = 64;
/// Marks the `id` of an entry that is being filled in; the other bits are the writer's ticket.
const UNFINISHED: u64 = 1 << 63;
const SEVERAL_FILES: u64 = u64::MAX;

#[repr(C)]
pub(crate) struct Shared {
    /// The byte that descriptors lock, or zero in a free entry.
    id: AtomicU64,
    card: AtomicUsize,
    bytes: AtomicU64,
    /// The client and handle by which other processes may duplicate it.
    name: AtomicU64,
    /// Which node's descriptors it was exported to. Each container has a node of its own.
    exported_on: AtomicU64,
    /// The process behind each handle.
    holders: [AtomicU64; MAX_HANDLES],
    pub contents: AtomicU8,
}

#[repr(C)]
pub(crate) struct SharedTable {
    lives: AtomicU64,
    in_use: AtomicUsize,
    entries: [Shared; MAX_SHARED],
}

/// One handle's reference.
#[derive(Clone, Copy)]
pub(crate) struct Hold {
    pub memory: &'static Shared,
    place: usize,
}

fn name(client: Handle, handle: Handle) -> u64 {
    u64::from(client) << 32 | u64::from(handle)
}

impl Shared {
    pub fn card(&self) -> usize {
        self.card.load(SeqCst)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(SeqCst)
    }

    pub fn is_held_by(&self, process: Ticket) -> bool {
        self.holders.iter().any(|holder| holder.load(SeqCst) == process.0)
    }

    pub fn publish(&self, client: Handle, handle: Handle) {
        self.name.store(name(client, handle), SeqCst);
    }

    pub fn withdraw(&self, client: Handle, handle: Handle) {
        let _ = self.name.compare_exchange(name(client, handle), 0, SeqCst, SeqCst);
    }

    pub fn hold(&'static self, process: Ticket) -> Result<Hold, Status> {
        let take = |place: &usize| self.holders[*place].compare_exchange(0, process.0, SeqCst, SeqCst).is_ok();
        Ok(Hold { memory: self, place: (0..MAX_HANDLES).find(take).ok_or(status::INSUFFICIENT_RESOURCES)? })
    }

    pub fn export(&self, fd: RawFd) -> Result<(), Status> {
        let node = sys::file_identity(fd).ok_or(status::INVALID_ARGUMENT)?;
        if !sys::try_shared_lock(fd, self.id.load(SeqCst)) {
            return Err(status::INVALID_ARGUMENT);
        }
        if self.exported_on.compare_exchange(0, node, SeqCst, SeqCst).is_err_and(|earlier| earlier != node) {
            self.exported_on.store(SEVERAL_FILES, SeqCst);
        }
        Ok(())
    }
}

/// Whether a listing of locks from `/proc` has one on `byte` alone.
fn lists_lock(listing: &str, byte: u64) -> bool {
    listing.contains(&format!(" {byte} {byte}\n"))
}

impl Machine {
    /// Enters memory that the caller has taken out of its own slot.
    pub(crate) fn share(&self, owner: Ticket, card: &Card, bytes: u64) -> Result<Hold, Status> {
        let table = &self.account().shared;
        let claim = |entry: &Shared| entry.id.compare_exchange(0, UNFINISHED | owner.0, SeqCst, SeqCst).is_ok();
        let index = table.entries.iter().position(claim).ok_or(status::INSUFFICIENT_RESOURCES)?;
        table.in_use.fetch_max(index + 1, SeqCst);
        let memory = &table.entries[index];
        memory.card.store(card.index, SeqCst);
        memory.bytes.store(bytes, SeqCst);
        memory.holders.iter().chain([&memory.name, &memory.exported_on]).for_each(|word| word.store(0, SeqCst));
        memory.holders[0].store(owner.0, SeqCst);
        // The random bits keep machines apart, as all their locks are in one listing. The limiter's begin at 2^32.
        let random = u64::from(u32::from_le_bytes(std::array::from_fn(|at| card.uuid[at])));
        memory.id.store((1 << 30) + (random + table.lives.fetch_add(2, SeqCst)) % (1 << 30), SeqCst);
        Ok(Hold { memory, place: 0 })
    }

    pub(crate) fn let_go(&self, Hold { memory, place }: Hold) {
        memory.holders[place].store(0, SeqCst);
        self.free_if_unused(memory);
    }

    fn entries(&self) -> impl Iterator<Item = &'static Shared> + use<> {
        let table = &self.account().shared;
        table.entries[..table.in_use.load(SeqCst)].iter()
    }

    pub(crate) fn shared(&self) -> impl Iterator<Item = &'static Shared> + use<> {
        self.entries().filter(|memory| (1..UNFINISHED).contains(&memory.id.load(SeqCst)))
    }

    pub(crate) fn shared_as(&self, client: Handle, handle: Handle) -> Result<&'static Shared, Status> {
        self.shared().find(|memory| memory.name.load(SeqCst) == name(client, handle)).ok_or(status::OBJECT_NOT_FOUND)
    }

    pub(crate) fn exported_to(&self, fd: RawFd) -> Result<&'static Shared, Status> {
        let locks = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap_or_default();
        self.shared().find(|memory| lists_lock(&locks, memory.id.load(SeqCst))).ok_or(status::INVALID_ARGUMENT)
    }

    pub(crate) fn reap_shared(&self) {
        self.entries().for_each(|memory| self.free_if_unused(memory));
    }

    fn free_if_unused(&self, memory: &Shared) {
        let id = memory.id.load(SeqCst);
        let in_use = match id {
            0 => return,
            UNFINISHED.. => self.process(Ticket(id - UNFINISHED)).is_some(),
            // Handles are looked at twice: an importer may take one and close its descriptor in between.
            _ => self.has_handle(memory) || self.has_descriptor(memory, id) || self.has_handle(memory),
        };
        if !in_use && memory.id.compare_exchange(id, 0, SeqCst, SeqCst).is_ok() {
            self.note_release();
        }
    }

    fn has_handle(&self, memory: &Shared) -> bool {
        let alive = |holder: &&AtomicU64| {
            let ticket = Ticket(holder.load(SeqCst));
            let dead = ticket.0 != 0 && self.process(ticket).is_none();
            if dead {
                let _ = holder.compare_exchange(ticket.0, 0, SeqCst, SeqCst);
            }
            ticket.0 != 0 && !dead
        };
        memory.holders.iter().filter(alive).count() > 0
    }

    fn has_descriptor(&self, memory: &Shared, byte: u64) -> bool {
        let exported_on = memory.exported_on.load(SeqCst);
        if exported_on == 0 {
            return false;
        }
        match self.open_device("nvidiactl") {
            Ok(node) if sys::file_identity(node.as_raw_fd()) == Some(exported_on) => sys::is_locked(&node, byte),
            // The listing is slow, and may skip a line while locks come and go.
            _ => (0..3).any(|_| fs::read_to_string("/proc/locks").map_or(true, |locks| lists_lock(&locks, byte))),
        }
    }
}
