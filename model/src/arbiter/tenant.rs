//! A slice, as the arbiter sees it.

use gpuslice_region::Lending;
use gpuslice_region::swap::{Amounts, Loan, Report};

use super::turns::Turns;
use crate::moment::Moment;
use crate::request::Priority;
use crate::units::Bytes;

/// A slice that asks the arbiter.
#[derive(Debug, Clone)]
pub struct Tenant {
    pub parts: Vec<Part>,
    pub priority: Priority,
    pub is_suspended: bool,
    /// As it is published.
    pub loan: Loan,
    /// It must have been read since the loan was last [lowered](lowers). `None` if that could not be done: the tenant
    /// then counts as holding all that it may.
    pub report: Option<Report>,
    /// The [`World::now`](super::World::now) at which that was last tried.
    pub read: Moment,
    /// The bytes of swap space that it has.
    pub allocated: u64,
    /// Its file is being cut down to this. No loan may offer the rest, which counts until it is gone: it may be locked.
    pub cut_to: Option<u64>,
    pub memory: Memory,
}

/// One of a slice's cards on which it asks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Part {
    /// In the slice's policy.
    pub position: usize,
    /// In [`World::cards`](super::World::cards).
    pub card: usize,
    /// The highest that it has had. No report counts for more.
    pub limit: Bytes,
    pub lending: Lending,
    /// What the pool leaves aside for it: its reserve, or the higher one that an update waits for.
    pub reserved: Bytes,
}

/// What the arbiter remembers of a tenant. Losing it costs fairness for one turn, and nothing else.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    /// By position, the most that it can have come by honestly.
    pub(super) ceilings: Vec<(usize, Amounts)>,
    /// It says that more cannot move than it was allowed. A report from this time on that still says so is believed.
    pub(super) stays_from: Option<Moment>,
    pub(super) first_seen: Option<Moment>,
    pub(super) has_had_loan: bool,
    /// Since when it has asked for memory that it is neither granted nor refused.
    pub(super) pending: Option<Moment>,
    /// Since when it has wanted less swap space than it has.
    pub(super) spares_space: Option<Moment>,
    pub(super) turns: Turns,
    pub(super) told: Told,
}

/// What has been told of a tenant.
#[derive(Debug, Clone, Default)]
pub(super) struct Told {
    /// Its counts of swap-outs and swap-ins. `None` before its first report.
    pub swaps: Option<(u64, u64)>,
    /// The most that it has had off its cards since it was last whole.
    pub swapped: u64,
    /// The start of the wait.
    pub wait: Option<Moment>,
}

impl Tenant {
    pub fn new(loan: Loan) -> Self {
        Self {
            parts: Vec::new(),
            priority: Priority::default(),
            is_suspended: false,
            loan,
            report: None,
            read: Moment::ZERO,
            allocated: 0,
            cut_to: None,
            memory: Memory::default(),
        }
    }

    pub(super) fn says(&self, flag: impl Fn(&Report) -> bool) -> bool {
        self.report.as_ref().is_some_and(flag)
    }

    pub(super) fn asks(&self) -> Option<u64> {
        self.report.as_ref().map(|report| report.asks)
    }

    /// A suspended one waits for the operator, and not for room.
    pub(super) fn is_waiting(&self) -> bool {
        !self.is_suspended && self.says(|report| report.waiting)
    }
}

/// Whether `old` allows anything that `new` does not.
pub fn lowers(old: &Loan, new: &Loan) -> bool {
    let less = |(old, new): (Amounts, Amounts)| old.zip(new, u64::saturating_sub) != Amounts::default();
    old.gpus.iter().zip(&new.gpus).map(|(old, new)| (old.allowance, new.allowance)).any(less)
}
