//! The account of each card's memory, across processes.
//!
//! A process writes only to its own slot, which counts for as long as it holds a lock on the slot's byte of a lock
//! file. A card's figure is always summed afresh, so a process that dies or stops leaves nothing half done.
#![forbid(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use crate::machine::{Card, MAX_CARDS, Machine, SLOTS_PER_LOCK_FILE};
use crate::sharing::SharedTable;
use crate::{pids, sys};

pub(crate) const MAX_PROCESSES: usize = 4096;

/// Names one life of one slot. Zero is nobody.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Ticket(pub u64);

impl Ticket {
    pub fn slot(self) -> usize {
        usize::try_from(self.0 % MAX_PROCESSES as u64).unwrap_or(0)
    }
}

/// What one process has on one card.
#[repr(C)]
pub struct Usage {
    /// Bytes that no other process refers to.
    pub private: AtomicU64,
    /// Bytes of managed memory, which NVML leaves out of a process's figure.
    pub managed: AtomicU64,
    pub contexts: AtomicU64,
    pub closed_contexts: AtomicU64,
    pub times_closed: AtomicU64,
    pub time_slice_us: AtomicU64,
    pub submitted_ns: AtomicU64,
}

impl Usage {
    fn clear(&self) {
        let Self { private, managed, contexts, closed_contexts, times_closed, time_slice_us, submitted_ns } = self;
        for counter in [private, managed, contexts, closed_contexts, times_closed, time_slice_us, submitted_ns] {
            counter.store(0, SeqCst);
        }
    }
}

#[repr(C)]
pub struct Slot {
    ticket: AtomicU64,
    pub pid: AtomicU32,
    pub pid_namespace: AtomicU32,
    /// The last outer namespace that looked this process up, and below it the PID there.
    pub(crate) outer_pid: AtomicU64,
    pub cards: [Usage; MAX_CARDS],
}

impl Slot {
    pub fn ticket(&self) -> Ticket {
        Ticket(self.ticket.load(SeqCst))
    }
}

#[repr(C)]
pub(crate) struct Account {
    lives: AtomicU64,
    clients: AtomicU32,
    slots_in_use: AtomicUsize,
    /// Counts releases, so that a sum can tell whether it is of one instant.
    releases: AtomicU64,
    peaks: [AtomicU64; MAX_CARDS],
    slots: [Slot; MAX_PROCESSES],
    pub shared: SharedTable,
}

impl Machine {
    /// Gives the calling process a slot.
    pub(crate) fn join(&self) -> io::Result<&'static Slot> {
        let account = self.account();
        let claim = || {
            account.slots.iter().enumerate().filter(|(_, slot)| slot.ticket().0 == 0).find_map(|(index, slot)| {
                let file = self.open_locks(index).ok()?;
                // The ticket is read again: a process may have taken the slot, and died, since the first look.
                (sys::try_lock(file.as_raw_fd(), index as u64) && slot.ticket().0 == 0).then_some((index, slot, file))
            })
        };
        let reap_and_claim = || {
            self.reap();
            claim()
        };
        let (index, slot, file) = claim().or_else(reap_and_claim).ok_or(io::ErrorKind::QuotaExceeded)?;
        sys::hold_for_life(file)?;
        slot.cards.iter().for_each(Usage::clear);
        slot.pid.store(std::process::id(), SeqCst);
        slot.pid_namespace.store(pids::own_namespace(), SeqCst);
        slot.outer_pid.store(0, SeqCst);
        account.slots_in_use.fetch_max(index + 1, SeqCst);
        let life = account.lives.fetch_add(1, SeqCst) + 1;
        slot.ticket.store(life * MAX_PROCESSES as u64 + index as u64, SeqCst);
        Ok(slot)
    }

    /// Takes the dead out of the account.
    pub fn reap(&self) {
        let account = self.account();
        for (number, slots) in
            account.slots[..account.slots_in_use.load(SeqCst)].chunks(SLOTS_PER_LOCK_FILE).enumerate()
        {
            let Ok(file) = self.open_locks(number * SLOTS_PER_LOCK_FILE) else { continue };
            for slot in slots {
                let ticket = slot.ticket();
                if ticket.0 != 0 && !sys::is_locked(&file, ticket.slot() as u64) {
                    let _ = slot.ticket.compare_exchange(ticket.0, 0, SeqCst, SeqCst);
                    self.note_release();
                }
            }
        }
        self.reap_shared();
    }

    /// The processes that were alive at the last `reap`.
    pub fn processes(&self) -> impl Iterator<Item = &'static Slot> + use<> {
        let account = self.account();
        account.slots[..account.slots_in_use.load(SeqCst)].iter().filter(|slot| slot.ticket().0 != 0)
    }

    pub fn process(&self, ticket: Ticket) -> Option<&'static Slot> {
        Some(&self.account().slots[ticket.slot()]).filter(|slot| ticket.0 != 0 && slot.ticket() == ticket)
    }

    pub fn used(&self, card: &Card) -> u64 {
        let own = |usage: &Usage| usage.private.load(SeqCst) + usage.managed.load(SeqCst);
        let shared = self.shared().filter(|memory| memory.card() == card.index).map(|memory| memory.bytes());
        self.processes().map(|slot| own(&slot.cards[card.index])).chain(shared).sum()
    }

    /// NVML's figure for a process: all that it has a handle to, shared or not. That is the harder case for the
    /// guard: driver 580's NVML counts shared memory for one holder only.
    pub fn used_by(&self, slot: &Slot, card: &Card) -> u64 {
        let shared = self.shared().filter(|memory| memory.card() == card.index && memory.is_held_by(slot.ticket()));
        slot.cards[card.index].private.load(SeqCst) + shared.map(|memory| memory.bytes()).sum::<u64>()
    }

    pub fn peak(&self, card: &Card) -> u64 {
        self.account().peaks[card.index].load(SeqCst)
    }

    /// Adds `bytes` to one of the caller's own counters, if the card has room.
    pub(crate) fn charge(&self, card: &Card, counter: &AtomicU64, bytes: u64) -> bool {
        let overflows = |used: u64| used.saturating_add(bytes) > card.memory;
        if bytes > card.memory || (overflows(self.used(card)) && overflows(self.settled_use(card))) {
            return false;
        }
        counter.fetch_add(bytes, SeqCst);
        // The peak is never above the card's size, so a sum within it needs no closer look.
        if self.used(card) > self.peak(card) {
            let used = self.settled_use(card);
            if used > card.memory {
                self.release(counter, bytes);
                return false;
            }
            self.account().peaks[card.index].fetch_max(used, SeqCst);
        }
        true
    }

    pub(crate) fn release(&self, counter: &AtomicU64, bytes: u64) {
        counter.fetch_sub(bytes, SeqCst);
        self.note_release();
    }

    pub(crate) fn note_release(&self) {
        self.account().releases.fetch_add(1, SeqCst);
    }

    /// The use of the living at one instant: it never counts both a block and the one that took its place.
    pub fn settled_use(&self, card: &Card) -> u64 {
        self.reap();
        loop {
            let releases = self.account().releases.load(SeqCst);
            let used = self.used(card);
            if releases == self.account().releases.load(SeqCst) {
                return used;
            }
        }
    }

    /// Client handles are unique on the machine.
    pub(crate) fn new_client_handle(&self) -> u32 {
        0xc1d0_0000 + self.account().clients.fetch_add(1, SeqCst) % 0x10_0000
    }
}
