//! What one step of the swap thread works with.

use gpuslice_region::swap::Loan;

use crate::account::{Account, Borrowing};
use crate::gate::Gate;
use crate::swap::Swap;
use crate::swap::idleness::Idleness;

pub const MS: u64 = 1_000_000;
/// Between two pieces of a long job, so that the program's calls get the lock.
pub const YIELD_NS: u64 = MS / 5;
pub const POLL_NS: u64 = 100 * MS;
pub const RETRY_NS: u64 = 20 * MS;

pub enum Next {
    /// Or until there is a new loan.
    Sleep(u64),
    /// The same, or until there is work. Only a halted process with nothing else to do.
    Doze(u64),
    /// Pin a chunk for this card, which takes too long to hold the lock for.
    Pin(usize),
}

/// What the thread remembers from one step to the next.
#[derive(Default)]
pub struct Watch {
    pub idleness: Idleness,
    pub idle_since: Option<u64>,
    /// The process's movable bytes, and since when.
    pub size: (u64, u64),
    pub space_wanted: u64,
    /// What the slice still had to give up at the last step, and since when.
    pub excess: (u64, u64),
    /// The last try for a chunk failed.
    pub lacks_space: bool,
    pub driver_refuses: bool,
    /// The last opening of the channels failed.
    pub must_open: bool,
    /// When a halted process's channels are next asked for work.
    pub ask_again_at: u64,
    /// How long the last swap took.
    pub switch_ns: u64,
}

pub struct Step<'a> {
    pub account: &'a Account,
    pub borrowing: &'a Borrowing,
    pub gate: &'a Gate,
    pub swap: &'a mut Swap,
    pub watch: &'a mut Watch,
    pub loan: Loan,
    pub now: u64,
}
