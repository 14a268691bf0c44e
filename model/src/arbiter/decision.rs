//! What the arbiter decides.

use std::time::Duration;

use gpuslice_region::swap::Loan;

use crate::moment::Moment;
use crate::units::Bytes;

/// Tenants go by their index.
#[derive(Debug, Clone, Default)]
pub struct Decision {
    /// Only those that change.
    pub loans: Vec<(usize, Loan)>,
    /// Read these again, and decide again.
    pub reread: Vec<usize>,
    /// For those that are to have more or less than they have, the most urgent first.
    pub space: Vec<(usize, Space)>,
    pub news: Vec<(usize, News)>,
    /// Ask the driver soon what the cards hold.
    pub measure: bool,
    /// Decide again by then, even if nothing happens.
    pub next: Option<Moment>,
}

/// What a tenant's swap file is to have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Space {
    /// In whole chunks.
    pub bytes: u64,
    /// It cannot leave the card until it has them.
    pub is_urgent: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum News {
    /// So much of it is off its cards.
    SwappedOut {
        bytes: Bytes,
    },
    SwappedIn {
        bytes: Bytes,
        wake: Duration,
    },
    /// It has waited long for so much more room on the card at this position.
    Waiting {
        position: usize,
        bytes: Bytes,
        waited: Duration,
        awaited: Awaited,
    },
}

/// Why a tenant has no room. Others go by their index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    /// That one is told to leave, and does not.
    Stuck(usize),
    /// That one is to leave, and its swap space is not allocated yet.
    Space(usize),
    /// That one is at work, and has its turn or a higher priority.
    Busy(usize),
    /// Programs outside any slice have the room, by the card's figure or since the driver refuses it.
    Outsiders,
    /// Others come first, or are still leaving.
    Queue,
}
