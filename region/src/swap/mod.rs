//! What the arbiter and a borrower's limiters share: the [`Loan`], which only the arbiter writes, and the swap file,
//! which the limiters write.
//!
//! A limiter takes memory by writing it down and then reading the loan again; if the loan no longer covers it, it takes
//! that back. The arbiter lowers a loan and then reads the files. So a slice never holds more than the greater of its
//! loan and what the arbiter saw after publishing it, and nobody waits for a lock.
//!
//! What the loan does not cover, a limiter asks for in its row of the swap file. Then it wakes the arbiter by a
//! `pwrite` at [`WAKE_OFFSET`], which inotify reports, and sleeps on the loan's sequence number.

mod account;
mod layout;
pub mod loan;
mod report;

pub use account::{Activity, SwapAccount};
pub use layout::{ACCOUNT_SIZE, CHUNK, DATA_OFFSET, VERSION, WAKE_OFFSET, header};
pub use loan::{GpuLoan, Loan, Shortage};
pub use report::{Counters, GpuReport, Report, read};

/// Three measures of a slice's memory on one card, in bytes. Each includes the reserve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    /// On the card or swapped out.
    pub total: u64,
    /// On the card.
    pub resident: u64,
    /// On the card, and unable to leave it.
    pub fixed: u64,
}

impl Amounts {
    pub const fn all(bytes: u64) -> Self {
        Self { total: bytes, resident: bytes, fixed: bytes }
    }

    /// Combines each measure with the other's.
    #[must_use]
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            total: combine(self.total, other.total),
            resident: combine(self.resident, other.resident),
            fixed: combine(self.fixed, other.fixed),
        }
    }
}

/// What swapping itself keeps on a card for each process, in no ledger: its channels, and the driver's own part.
pub const PROCESS_OVERHEAD: u64 = 16 << 20;

/// The card's page tables for so much swap space, which are in no ledger either.
pub const fn space_overhead(space: u64) -> u64 {
    space / 512
}
