//! This process's side of the talk with the arbiter: it reads the loan, and writes its row of the swap file.

use alloc::collections::BTreeSet;
use alloc::format;

use gpuslice_region::ledger::SlotId;
use gpuslice_region::swap::{self, Activity, Amounts, CHUNK, DATA_OFFSET, Loan, SwapAccount, loan};
use gpuslice_region::{LOAN_FILE, LogLevel, MAX_GPUS, SWAP_FILE, published};
use linux_raw_sys::general::{O_RDONLY, O_RDWR};
use syscalls::Errno;

use crate::region::{self, Mapped, OpenError, Region};
use crate::sys::{self, Futex, KeptFile, Lock, Mapping, Mutex};

/// A process that has waited for this long says why, and again whenever the reason changes.
const SAY_WHY_AFTER_NS: u64 = 5_000_000_000;
const ASK_AGAIN_NS: u64 = 1_000_000_000;

pub struct Borrowing {
    pub rows: SwapAccount<Mapped>,
    pub slot: SlotId,
    loan_words: Mapped,
    /// As last read, with its sequence number.
    loan: Mutex<(u64, Loan)>,
    file: Mutex<SwapFile>,
    row: Mutex<Row>,
}

struct SwapFile {
    file: KeptFile,
    /// The kernel shows no description its own locks.
    claimed: BTreeSet<u64>,
    /// The chunks before this one were taken when last tried.
    next_to_try: u64,
}

/// What goes into the row.
#[derive(Default)]
struct Row {
    movable: [u64; MAX_GPUS],
    /// The program's calls that wait, what they ask for together, and how many of them the driver has refused.
    calls: usize,
    more: [Amounts; MAX_GPUS],
    refused_calls: usize,
    of_swap_thread: Activity,
    written: Activity,
    wait: Option<Wait>,
}

struct Wait {
    since: u64,
    /// The number of its last request, and when that was.
    ticket: u64,
    asked_at: u64,
    said: &'static str,
}

/// What one of the program's calls waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ask {
    pub gpu: usize,
    pub more: Amounts,
    pub driver_refuses: bool,
}

/// A chunk of the swap space, which is this process's until the value is dropped.
pub struct Claim {
    of: &'static Borrowing,
    index: u64,
}

impl Borrowing {
    pub fn open(region: &Region, slot: SlotId) -> Result<Self, OpenError> {
        let (loan_path, swap_path) =
            (format!("{}/{LOAN_FILE}", region.folder), format!("{}/{SWAP_FILE}", region.folder));
        let loan_words = region::map(&loan_path, O_RDONLY, loan::SIZE)?;
        let loan = Mutex::new(loan::read(&loan_words).map_err(|_| OpenError::Damaged(loan_path))?);
        let Some(rows) = SwapAccount::open(region::map(&swap_path, O_RDWR, swap::ACCOUNT_SIZE)?, region.ledger) else {
            return Err(OpenError::Damaged(swap_path));
        };
        rows.join(slot);
        let mut file = SwapFile { file: KeptFile::new(swap_path.clone()), claimed: BTreeSet::new(), next_to_try: 0 };
        // Its closing tells the arbiter that this process has ended.
        file.file.fd().map_err(|errno| OpenError::File(swap_path, errno))?;
        Ok(Self { rows, slot, loan_words, loan, file: Mutex::new(file), row: Mutex::default() })
    }

    /// The loan in force, and its sequence number. If the arbiter publishes one that cannot be read, the last stays.
    pub fn loan(&self) -> (u64, Loan) {
        let mut current = self.loan.lock();
        if current.0 != published::sequence(&self.loan_words)
            && let Ok(newer) = loan::read(&self.loan_words)
        {
            *current = newer;
        }
        *current
    }

    /// The arbiter wakes it for a new loan, and this process's threads wake each other on it.
    pub fn futex(&self) -> Futex<'static> {
        Futex::low_half(&self.loan_words[published::SEQUENCE_OFFSET / 8])
    }

    pub fn wake_arbiter(&self) {
        // If this fails, the arbiter still finds the row when it next looks.
        let _ = self.file.lock().file.fd().and_then(|file| file.write_at(&[0], swap::WAKE_OFFSET));
    }

    pub fn set_swapped(&self, gpu: usize, bytes: u64) {
        self.rows.set_swapped(self.slot, gpu, bytes);
    }

    pub fn change_movable(&self, gpu: usize, change: impl FnOnce(u64) -> u64) {
        let movable = &mut self.row.lock().movable[gpu];
        *movable = change(*movable);
        self.rows.set_movable(self.slot, gpu, *movable);
    }

    pub fn set_activity(&self, activity: Activity) {
        let mut row = self.row.lock();
        row.of_swap_thread = activity;
        self.write(&mut row, false);
    }

    pub fn has_waiting_calls(&self) -> bool {
        self.row.lock().calls > 0
    }

    /// Whether the loan is a newer one than that with this sequence number, or a call waits.
    pub fn has_news_since(&self, sequence: u64) -> bool {
        published::sequence(&self.loan_words) != sequence || self.has_waiting_calls()
    }

    /// Replaces what one call waits for, and gives the number that the arbiter's answer will have.
    pub(super) fn replace_ask(&self, old: Option<Ask>, new: Option<Ask>) -> u64 {
        let mut row = self.row.lock();
        for (ask, sign) in [(old, -1), (new, 1)] {
            let Some(Ask { gpu, more, driver_refuses }) = ask else { continue };
            row.calls = row.calls.wrapping_add_signed(sign);
            row.refused_calls = row.refused_calls.wrapping_add_signed(sign * isize::from(driver_refuses));
            row.more[gpu] = row.more[gpu].zip(more, if sign > 0 { u64::wrapping_add } else { u64::wrapping_sub });
        }
        for gpu in old.iter().chain(&new).map(|ask| ask.gpu) {
            let (own, more) = (self.rows.standing_of(self.slot, gpu), row.more[gpu]);
            let wanted = own.zip(more, |own, more| if more > 0 { own.saturating_add(more) } else { 0 });
            self.rows.set_wanted(self.slot, gpu, wanted.total, wanted.fixed);
        }
        self.write(&mut row, new.is_some());
        row.wait.as_ref().map_or(0, |wait| wait.ticket)
    }

    /// Call it now and then. While this process waits, it shows the arbiter that it lives, and after a while tells the log.
    pub fn keep_asking(&self, region: &Region) {
        let ((_, loan), mut row) = (self.loan(), self.row.lock());
        let driver_refuses = row.written.driver_refuses;
        let Some((wait, now)) = row.wait.as_mut().map(|wait| (wait, sys::now())) else { return };
        if now - wait.asked_at < ASK_AGAIN_NS {
            return;
        }
        let why = if loan.suspended {
            "this slice is suspended; gpuslice resume lets it go on"
        } else if driver_refuses {
            "the driver refuses the memory, which something outside the slices may have taken; see nvidia-smi on the host"
        } else if loan.answered < wait.ticket {
            "the arbiter does not answer; see whether gpuslice serve runs on the host"
        } else {
            "others have the room, in slices or outside them; see gpuslice ps and nvidia-smi on the host"
        };
        (wait.ticket, wait.asked_at) = (self.rows.ask(), now);
        self.wake_arbiter();
        if now - wait.since >= SAY_WHY_AFTER_NS && core::mem::replace(&mut wait.said, why) != why {
            region.log(LogLevel::Warn, format_args!("waiting for GPU memory: {why}"));
        }
    }

    /// The lowest chunk of the swap space that is free.
    pub fn claim(&'static self) -> Option<Claim> {
        let (chunks, mut file) = (self.loan().1.space / CHUNK, self.file.lock());
        let (fd, first) = (file.file.fd().ok()?, core::mem::take(&mut file.next_to_try));
        let mut untaken = (first..chunks).chain(0..first.min(chunks)).filter(|index| !file.claimed.contains(index));
        let index = untaken.find(|&index| fd.lock(Lock::Exclusive, DATA_OFFSET + index * CHUNK, CHUNK).is_ok())?;
        file.claimed.insert(index);
        file.next_to_try = index + 1;
        Some(Claim { of: self, index })
    }

    fn write(&self, row: &mut Row, asks_anew: bool) {
        let mut activity = row.of_swap_thread;
        activity.waiting |= row.calls > 0;
        activity.driver_refuses |= row.refused_calls > 0;
        activity.idle_since.take_if(|_| activity.waiting);
        if core::mem::replace(&mut row.written, activity) == activity && !asks_anew {
            return;
        }
        self.rows.set_activity(self.slot, activity);
        let now = sys::now();
        match (&mut row.wait, activity.waiting) {
            (None, true) => row.wait = Some(Wait { since: now, ticket: self.rows.ask(), asked_at: now, said: "" }),
            (Some(wait), true) if asks_anew => (wait.ticket, wait.asked_at) = (self.rows.ask(), now),
            (Some(wait), false) => {
                self.rows.note_wait(now - wait.since);
                row.wait = None;
            }
            _ => {}
        }
        self.wake_arbiter();
    }
}

impl Claim {
    /// Whether the arbiter still has the host allocate it.
    pub fn lies_in(&self, loan: &Loan) -> bool {
        self.index < loan.space / CHUNK
    }

    pub fn map(&self) -> Result<Mapping, Errno> {
        let file = self.of.file.lock().file.fd()?;
        Mapping::of_file(file, DATA_OFFSET + self.index * CHUNK, CHUNK)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut file = self.of.file.lock();
        file.claimed.remove(&self.index);
        file.next_to_try = file.next_to_try.min(self.index);
        let _ = file.file.fd().and_then(|file| file.lock(Lock::None, DATA_OFFSET + self.index * CHUNK, CHUNK));
    }
}
