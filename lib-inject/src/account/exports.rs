//! Following a descriptor that keeps memory alive.
//!
//! The driver exports memory to a descriptor of its control node. That may be duplicated, inherited or sent over a
//! socket, and the memory lives until the last copy is closed. An open file description's lock lasts exactly as long,
//! so the exporter takes one on it. The lock lies just past the shared block's *token*, a random byte of the node, and
//! how far past tells at which of the descriptor's indices the memory lies.

use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;

use gpuslice_region::ledger::{SharedBlock, TOKEN_SPAN, token_of};
use linux_raw_sys::general::O_RDONLY;
use syscalls::Errno;

use crate::driver::CONTROL_NODE;
use crate::sys::{self, Fd, File, Lock};

/// Tokens lie from here up, short of the last offset that can be locked.
const FIRST_TOKEN: u64 = 1 << 61;
/// The kernel gives `/proc/locks` in pieces, and skips a line if an earlier lock ends between two of them.
const TABLE_READINGS: usize = 3;

pub fn new_token() -> u64 {
    token_of(FIRST_TOKEN + sys::random() % FIRST_TOKEN)
}

/// Whether any process still has a descriptor that was exported for this shared block.
pub fn is_open(block: &SharedBlock) -> bool {
    if sys::identity_of(CONTROL_NODE).is_ok_and(|node| node.key() == block.node) {
        return open(CONTROL_NODE).and_then(|node| node.is_locked(block.token, TOKEN_SPAN)).unwrap_or(true);
    }
    // The exporter is another container of the pod, with a node of its own. This way is slower.
    (0..TABLE_READINGS).any(|_| {
        let table = open(c"/proc/locks").and_then(|table| table.read_to_end());
        table.map_or(true, |table| marks(&table).any(|mark| token_of(mark) == block.token))
    })
}

pub fn mark(fd: Fd, index: u16, token: Option<u64>) -> Result<(), Errno> {
    if let Some(token) = token {
        fd.lock(Lock::Shared, mark_of(token, index), 1)?;
    }
    // With no `/proc`, what lay there stays charged until the descriptor is closed.
    let before = tokens_at(fd, index).unwrap_or_default();
    let mut replaced = before.into_iter().filter(|&old| Some(old) != token);
    replaced.try_for_each(|old| fd.lock(Lock::None, mark_of(old, index), 1))
}

pub fn tokens_at(fd: Fd, index: u16) -> Result<Vec<u64>, Errno> {
    let info = File::open(&format!("/proc/thread-self/fdinfo/{}", fd.0), O_RDONLY)?.read_to_end()?;
    Ok(marks(&info).filter(|&mark| mark == mark_of(token_of(mark), index)).map(token_of).collect())
}

fn mark_of(token: u64, index: u16) -> u64 {
    token_of(token) + 2 * u64::from(index)
}

fn open(path: &CStr) -> Result<File, Errno> {
    File::open(path.to_str().map_err(|_| Errno::EINVAL)?, O_RDONLY)
}

/// The byte of each lock that may be a mark, from lines such as `1: OFDLCK ADVISORY READ -1 00:06:108 4096 4096`.
fn marks(table: &[u8]) -> impl Iterator<Item = u64> {
    let lines = str::from_utf8(table).unwrap_or_default().lines().filter(|line| line.contains("OFDLCK"));
    let starts = lines.filter_map(|line| line.split_ascii_whitespace().nth_back(1)?.parse().ok());
    starts.filter(|&start| start >= FIRST_TOKEN)
}
