//! Makes, finds and reads a slice's ledger.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;

use gpuslice_model::slice::Slice;
use gpuslice_model::{Error, Result};
use gpuslice_region::LEDGER_FILE;
use gpuslice_region::ledger::{self, LedgerFile, Usage};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::layout::Store;
use super::writable::{Found, Writable};
use crate::budget::Budget;

const LEDGER: Writable = Writable { name: LEDGER_FILE, size: ledger::SIZE, header: ledger::header };

/// The ledger for a container that is about to join the slice. It makes one if need be, and notes it in `slice`.
pub fn provide(store: Store, slice: &mut Slice) -> Result<Found> {
    let in_use = slice.tenants().any(|member| member.attached.is_some());
    // What a pod's last container left is kept for its peak and its refusals, unless it is damaged.
    let is_whole = |found: &Found| LEDGER.length_if_marked(found) == Some(ledger::SIZE as u64);
    if let Some(found) = find(store, slice).filter(|found| in_use || is_whole(found)) {
        return Ok(found);
    }
    if in_use {
        return Err(Error::host("the ledger that the pod's containers share is lost").with_cure("restart the pod"));
    }
    let found = LEDGER.create(store, slice)?;
    // The swap file's rows belong to the slots of one ledger.
    (slice.ledger, slice.swap) = (found.identity(), None);
    Ok(found)
}

pub(super) fn remove(slice_folder: &Path) {
    LEDGER.remove(slice_folder);
}

fn find(store: Store, slice: &Slice) -> Option<Found> {
    LEDGER.find(store, slice, slice.ledger?)
}

/// Reads ledgers. Make a new one for each pass over the slices: it keeps the host's list of locks.
pub struct Reader<'a> {
    pub(super) store: Store<'a>,
    lock_starts: OnceCell<HashSet<u64>>,
}

impl<'a> Reader<'a> {
    pub fn new(store: Store<'a>) -> Self {
        Self { store, lock_starts: OnceCell::new() }
    }

    /// What the slice says that it uses. `None` if it has no ledger yet, or has ruined it.
    pub fn usage(&self, slice: &Slice) -> Option<Usage> {
        let file = find(self.store, slice)?.open(false)?;
        let open = OpenLedger { file, budget: Budget::default(), lock_starts: &self.lock_starts };
        ledger::read(&open).filter(|_| !open.budget.is_spent())
    }
}

struct OpenLedger<'a> {
    file: File,
    budget: Budget,
    lock_starts: &'a OnceCell<HashSet<u64>>,
}

impl LedgerFile for OpenLedger<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        // A short file leaves zeros, which count as nothing.
        let _ = self.file.read_exact_at(buffer, offset);
    }

    fn is_locked(&self, offset: u64) -> bool {
        const WRITE: libc::c_short = 1;
        const UNLOCKED: libc::c_short = 2;
        let mut lock = libc::flock { l_type: WRITE, l_whence: 0, l_start: offset.cast_signed(), l_len: 1, l_pid: 0 };
        self.budget.allows_a_step()
            && fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && lock.l_type != UNLOCKED
    }

    fn is_exported(&self, token: u64) -> bool {
        let list = || self.budget.excusing(lock_starts);
        !self.budget.is_spent() && self.lock_starts.get_or_init(list).contains(&token)
    }
}

/// The tokens of the host's OFD locks, from lines such as `3: OFDLCK ADVISORY READ -1 00:05:12 START END`.
fn lock_starts() -> HashSet<u64> {
    let budget = Budget::default();
    let lines = File::open("/proc/locks").into_iter().flat_map(|file| BufReader::new(file).lines());
    (lines.map_while(std::io::Result::ok).take_while(|_| budget.allows_a_step()))
        .filter(|line| line.contains("OFDLCK") && !line.contains("->"))
        .filter_map(|line| line.split_ascii_whitespace().nth_back(1)?.parse().ok())
        .map(ledger::token_of)
        .collect()
}
