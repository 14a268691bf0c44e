//! Where each word of the ledger lies.

use crate::MAX_GPUS;

pub const VERSION: u64 = 1;
/// The most processes of one slice that use the GPU at once.
pub const MAX_SLOTS: usize = 4096;
/// The most allocations of one slice that are exported at once.
pub const MAX_SHARED_BLOCKS: usize = 16384;
/// The file's length in bytes. It is sparse: a small slice touches three pages.
pub const SIZE: usize = (BLOCKS + MAX_SHARED_BLOCKS * BLOCK_WORDS) * 8;
/// The most meters of one slice. It has one for each card and cap, since a pod's containers can differ in their caps.
pub const MAX_METERS: usize = 20;
/// The words of a meter whose meaning is the gate's own.
pub const METER_STATE_WORDS: usize = 6;
/// A shared block's token is a multiple of this: two bytes for each index of an exported descriptor, so that the kernel
/// never joins the locks of neighbouring indices.
pub const TOKEN_SPAN: u64 = 2 << 16;

pub const MAGIC: u64 = u64::from_le_bytes(*b"gsLEDGER");
/// How many slots and shared blocks were ever taken, which bounds every scan.
pub const SLOTS_TAKEN: usize = 2;
pub const BLOCKS_TAKEN: usize = 3;
/// How many contexts were ever made.
pub const CONTEXTS_MADE: usize = 4;
/// A bit for each card whose channels are known to show work that they have not begun.
pub const SHOWS_PENDING_WORK: usize = 5;
const GPUS: usize = 16;
const GPU_WORDS: usize = 16;
const METERS: usize = GPUS + MAX_GPUS * GPU_WORDS;
const METER_WORDS: usize = MeterWord::State as usize + METER_STATE_WORDS;
pub const SLOTS: usize = 512;
pub const SLOT_WORDS: usize = 40;
pub const BLOCKS: usize = SLOTS + MAX_SLOTS * SLOT_WORDS;
pub const BLOCK_WORDS: usize = 8;

// In a slot.
pub const SLOT_EPOCH: usize = 0;
pub const SLOT_PID: usize = 1;
pub const SLOT_PID_NAMESPACE: usize = 2;
/// A robust futex in the low half: a thread's ID for as long as that thread lives.
pub const SLOT_ROBUST_FUTEX: usize = 3;
/// The slot's epoch, once its process has imported memory from outside the slice.
pub const SLOT_IMPORTED: usize = 4;
pub const SLOT_BYTES: usize = 8;
pub const SLOT_CONTEXTS: usize = SLOT_BYTES + MAX_GPUS;

// In a shared block.
pub const BLOCK_BYTES: usize = 0;
pub const BLOCK_GPU: usize = 1;
pub const BLOCK_TOKEN: usize = 2;
pub const BLOCK_NODE: usize = 3;
pub const BLOCK_ORIGIN: usize = 4;
pub const BLOCK_OWNER: usize = 5;
/// One word for each kind of [`Holder`](super::Holder), written as the owner is; zero for nobody.
pub const BLOCK_HOLDERS: core::ops::Range<usize> = 6..8;

/// The words that a slice keeps for each card. The other nine are not free: the limiter of release 0.1.0, which may run
/// in the same pod, has its meter there.
#[derive(Clone, Copy, Debug)]
pub enum GpuWord {
    /// Raised by each charge that is granted.
    Generation,
    PeakBytes,
    Refusals,
    LastRefusedBytes,
    /// How long the gate was closed, in nanoseconds.
    HeldNs,
    /// The time up to which `HeldNs` is counted, so that processes held together count once.
    HeldUntil,
    /// The meter's figure in hundredths of a percent, plus one; zero while there is none.
    Utilisation,
}

/// The words of a meter. Times are nanoseconds of the wall clock.
#[derive(Clone, Copy, Debug)]
pub enum MeterWord {
    /// The card's position times 256, plus the cap; zero while the meter is vacant.
    Key,
    NextReading,
    /// For how long the slice was found to want the card.
    WantedNs,
    /// The time up to which `WantedNs` is counted, so that processes that want the card together count once.
    WantedUntil,
    /// The first of [`METER_STATE_WORDS`].
    State,
}

/// The start of a new ledger. The rest, up to [`SIZE`], is zeros.
pub fn header() -> [u8; 16] {
    (u128::from(VERSION) << 64 | u128::from(MAGIC)).to_le_bytes()
}

/// The token that a lock on this byte of the control node stands for.
pub const fn token_of(byte: u64) -> u64 {
    byte - byte % TOKEN_SPAN
}

pub const fn gpu(gpu: usize, word: GpuWord) -> usize {
    GPUS + gpu % MAX_GPUS * GPU_WORDS + word as usize
}

pub const fn meter(meter: usize, word: MeterWord) -> usize {
    METERS + meter % MAX_METERS * METER_WORDS + word as usize
}

pub const fn slot(slot: usize) -> usize {
    SLOTS + slot * SLOT_WORDS
}

pub const fn block(block: usize) -> usize {
    BLOCKS + block * BLOCK_WORDS
}

/// An amount lies in the low 48 bits of its word. The high 16 count the word's owners, so that whoever clears what a
/// dead owner left cannot clear the next owner's equal amount.
pub const AMOUNT: u64 = (1 << 48) - 1;

/// Names one life of one slot. It is never zero, since a slot's first epoch is 1.
pub const fn owner_word(slot: usize, epoch: u64) -> u64 {
    epoch << 16 | slot as u64
}

pub const fn slot_of(owner: u64) -> usize {
    (owner & 0xffff) as usize % MAX_SLOTS
}

pub const fn with_amount(word: u64, amount: u64) -> u64 {
    word & !AMOUNT | amount & AMOUNT
}

pub const fn next_owner(word: u64) -> u64 {
    (word | AMOUNT).wrapping_add(1)
}
