//! Where each word of the swap file lies: a head, a row for each slot of the ledger, and then the data.

use crate::MAX_GPUS;
use crate::ledger::{MAX_SLOTS, SlotId};

pub const VERSION: u64 = 1;
/// The bytes of the head and the rows. They are sparse, and the file is never shorter.
pub const ACCOUNT_SIZE: usize = (ROWS + MAX_SLOTS * ROW_WORDS) * 8;
/// Where the first chunk starts.
pub const DATA_OFFSET: u64 = 4 << 20;
/// Swap space is allocated and pinned in pieces of this size. A process locks the bytes of those that it uses (an OFD
/// lock), and the host cuts off only what it can lock itself.
pub const CHUNK: u64 = 32 << 20;
/// The byte offset of a word that means nothing.
pub const WAKE_OFFSET: u64 = 3 * 8;

pub const MAGIC: u64 = u64::from_le_bytes(*b"gs--SWAP");
/// Raised after each new request for memory or room.
pub const ASKS: usize = 2;
pub const SWAP_OUTS: usize = 8;
pub const SWAP_INS: usize = 9;
pub const WAKE_NS: usize = 10;
pub const LAST_WAKE_NS: usize = 11;
pub const WAIT_NS: usize = 12;
pub const ROWS: usize = 512;
pub const ROW_WORDS: usize = GPUS + MAX_GPUS * GPU_WORDS;

// In a row.
/// The epoch of the ledger's slot. A row of another epoch counts as zeros.
pub const EPOCH: usize = 0;
pub const FLAGS: usize = 1;
pub const IDLE_SINCE: usize = 2;
pub const SPACE_WANTED: usize = 3;
const GPUS: usize = 8;
const GPU_WORDS: usize = 4;

// In the flags.
pub const WAITING: u64 = 1;
pub const HALTED: u64 = 2;
pub const DRIVER_REFUSES: u64 = 4;

/// A row's words for each card. They go by the slot's own charge, which leaves out shared blocks.
#[derive(Clone, Copy)]
pub enum GpuWord {
    Swapped,
    /// With what is swapped out.
    Movable,
    /// What the process asks to have in all, and of that fixed; zero if it asks for nothing.
    WantedTotal,
    WantedFixed,
}

/// The start of a new swap file. The rest is zeros.
pub fn header() -> [u8; 16] {
    (u128::from(VERSION) << 64 | u128::from(MAGIC)).to_le_bytes()
}

pub const fn row(slot: SlotId) -> usize {
    ROWS + slot.0 * ROW_WORDS
}

/// From the start of a row.
pub const fn gpu(gpu: usize, word: GpuWord) -> usize {
    GPUS + gpu % MAX_GPUS * GPU_WORDS + word as usize
}
