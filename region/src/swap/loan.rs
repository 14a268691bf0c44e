//! What the arbiter allows a slice, as a [published](crate::published) file. A buffer holds the checksum, the flags, the
//! number answered and the swap space, and from word 8 four words a card: the allowance (3) and the shortage.

use alloc::vec;
use alloc::vec::Vec;

use super::Amounts;
use crate::published::{Format, Unreadable, Write};
use crate::words::word_at;
use crate::{MAX_GPUS, Words};

pub const VERSION: u64 = 1;
/// The file's length in bytes.
pub const SIZE: usize = FORMAT.size();

const FORMAT: Format = Format { magic: *b"gs--LOAN", version: VERSION, buffer_words: 96 };
const GPUS: usize = 8;
const GPU_WORDS: usize = 4;
const MUST_LEAVE: u64 = 1;
const SUSPENDED: u64 = 2;
const CROWDED: u64 = 4;

/// The default lends nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loan {
    /// By position in the policy.
    pub gpus: [GpuLoan; MAX_GPUS],
    /// The [`Report::asks`](super::Report::asks) that each shortage is the answer to.
    pub answered: u64,
    /// The host has allocated so many bytes of the swap file's data, a multiple of [`CHUNK`](super::CHUNK). Limiters
    /// give up chunks beyond it as soon as those hold nothing.
    pub space: u64,
    /// Swap out down to the allowance. Without this, a slice that holds more only gets nothing new.
    pub must_leave: bool,
    /// Stop all work, and swap out all that can move, the reserve too.
    pub suspended: bool,
    /// The card's borrowers do not fit together: report idleness promptly, and copy out ahead of need.
    pub crowded: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuLoan {
    /// The slice may always have its reserve, if that is more.
    pub allowance: Amounts,
    /// What was asked for is refused, as far as it passes the allowance's `total` or `fixed`. Room on the card alone is
    /// waited for.
    pub shortage: Option<Shortage>,
}

/// What has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    SwapSpace = 1,
    /// The card's unreserved memory, beside what the others cannot move.
    Card = 2,
}

/// The content of a new file.
pub fn create(loan: &Loan) -> Vec<u8> {
    FORMAT.create(encode(loan))
}

/// The writes that publish `loan` in a file that now holds `file`. Make them in order, one writer at a time.
pub fn publish(file: &[u8], loan: &Loan) -> Result<[Write; 2], Unreadable> {
    FORMAT.publish(file, encode(loan))
}

/// Reads a copy of the file.
pub fn parse(file: &[u8]) -> Result<Loan, Unreadable> {
    FORMAT.read(|index| word_at(file, index)).map(|(_, buffer)| decode(&buffer))
}

/// Reads the live file, and gives the sequence number that the loan belongs to.
pub fn read(file: &impl Words) -> Result<(u64, Loan), Unreadable> {
    FORMAT.read(|index| file.load(index)).map(|(sequence, buffer)| (sequence, decode(&buffer)))
}

fn encode(loan: &Loan) -> Vec<u64> {
    let flags = u64::from(loan.must_leave) * MUST_LEAVE
        + u64::from(loan.suspended) * SUSPENDED
        + u64::from(loan.crowded) * CROWDED;
    let mut words = vec![0, flags, loan.answered, loan.space];
    words.resize(GPUS, 0);
    for GpuLoan { allowance, shortage } in loan.gpus {
        words.extend([allowance.total, allowance.resident, allowance.fixed, shortage.map_or(0, |what| what as u64)]);
    }
    words
}

fn decode(buffer: &[u64]) -> Loan {
    let gpu = |gpu| {
        let word = |index: usize| buffer[GPUS + gpu * GPU_WORDS + index];
        GpuLoan {
            allowance: Amounts { total: word(0), resident: word(1), fixed: word(2) },
            shortage: [Shortage::SwapSpace, Shortage::Card].into_iter().find(|&what| what as u64 == word(3)),
        }
    };
    Loan {
        gpus: core::array::from_fn(gpu),
        answered: buffer[2],
        space: buffer[3],
        must_leave: buffer[1] & MUST_LEAVE != 0,
        suspended: buffer[1] & SUSPENDED != 0,
        crowded: buffer[1] & CROWDED != 0,
    }
}
