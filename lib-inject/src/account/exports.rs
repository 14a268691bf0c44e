//! Following a descriptor that keeps memory alive.
//!
//! The driver exports memory to a descriptor of its control node. That may be duplicated, inherited or sent over a
//! socket, and the memory lives until the last copy is closed. An open file description's lock lasts exactly as long,
//! so the exporter takes one on it. The lock starts at the share's *token*, a random byte of the node, and its length
//! tells at which of the descriptor's places the memory lies.

use alloc::format;
use core::ffi::CStr;

use gpuslice_region::ledger::Share;
use linux_raw_sys::general::O_RDONLY;
use syscalls::Errno;

use crate::driver::CONTROL_NODE;
use crate::sys::{self, Fd, File, Lock};

/// Tokens lie from here up, far enough apart for the longest lock and short of the last offset.
const FIRST_TOKEN: u64 = 1 << 61;
const TOKEN_BITS: u64 = (FIRST_TOKEN - 1) & !0x1_ffff;

pub fn new_token() -> u64 {
    FIRST_TOKEN | sys::random() & TOKEN_BITS
}

/// Whether any process still has a descriptor that was exported for this share.
pub fn is_open(share: &Share) -> bool {
    let open = if sys::identity_of(CONTROL_NODE).is_ok_and(|node| node.key() == share.node) {
        open(CONTROL_NODE).and_then(|node| node.is_locked(share.token))
    } else {
        // The exporter is another container of the pod, with a node of its own. This way is slower.
        let table = open(c"/proc/locks").and_then(|table| table.read_to_end());
        table.map(|table| locks(&table).any(|(start, _)| start == share.token))
    };
    open.unwrap_or(true)
}

pub fn mark(fd: Fd, place: u16, token: Option<u64>) -> Result<(), Errno> {
    let length = u64::from(place) + 1;
    if let Some(old) = token_at(fd, place)?.filter(|&old| Some(old) != token) {
        fd.lock(Lock::None, old, length)?;
    }
    token.map_or(Ok(()), |token| fd.lock(Lock::Shared, token, length))
}

pub fn token_at(fd: Fd, place: u16) -> Result<Option<u64>, Errno> {
    let info = File::open(&format!("/proc/self/fdinfo/{}", fd.0), O_RDONLY)?.read_to_end()?;
    let at_place = |&(start, end): &(u64, u64)| start >= FIRST_TOKEN && end.wrapping_sub(start) == place.into();
    Ok(locks(&info).find(at_place).map(|(start, _)| start))
}

fn open(path: &CStr) -> Result<File, Errno> {
    File::open(path.to_str().map_err(|_| Errno::EINVAL)?, O_RDONLY)
}

/// The first and last byte of each lock, from lines such as `1: OFDLCK ADVISORY READ -1 00:06:108 4096 4099`.
fn locks(table: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    str::from_utf8(table).unwrap_or_default().lines().filter(|line| line.contains("OFDLCK")).filter_map(|line| {
        let mut fields = line.split_ascii_whitespace().rev().map(str::parse);
        let end = fields.next()?.ok()?;
        Some((fields.next()?.ok()?, end))
    })
}
