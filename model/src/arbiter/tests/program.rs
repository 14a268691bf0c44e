//! A simulated slice of one process, whose limiter keeps to the protocol.

use gpuslice_region::swap::{Amounts, CHUNK, GpuReport, Loan, Report, Shortage};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TICK_MS: u64 = 2;
/// What the bus moves in a tick, each way: 62 GiB a second.
const BLOCK: u64 = 128 * MIB;
/// What a context leaves on the card.
pub const RESIDUE: u64 = 10 * MIB;

#[derive(Debug, Clone, Default)]
pub struct Share {
    pub card: usize,
    pub reserve: u64,
    pub has: Amounts,
    /// It allocates until it has so much, `step` at a time.
    pub goal: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Program {
    pub shares: Vec<Share>,
    pub swaps: bool,
    pub step: u64,
    /// How many milliseconds of work it has, and has done.
    pub work: u64,
    pub done: u64,
    /// After each 50 ms of work it does nothing for so long.
    pub gap: u64,
    pub is_stopped: bool,
    /// What it reports in place of the truth.
    pub lie: Option<Amounts>,
    pub refusal: Option<Shortage>,
    pub report: Report,
    pub has_rung: bool,

    pub waited: u64,
    pub resumes: u64,
}

impl Program {
    pub fn is_whole(&self) -> bool {
        self.shares.iter().all(|share| share.has.resident == share.has.total && share.has.total >= share.goal)
    }

    /// `free` is what the driver has on each card.
    pub fn tick(&mut self, loan: &Loan, free: &mut [u64], now_ms: u64) {
        if self.is_stopped {
            return;
        }
        let before = self.report.clone();
        self.report.driver_refuses = false;
        let has_left = self.leave(loan, free);
        let is_growing = self.shares.iter().any(|share| share.has.total < share.goal);
        let is_busy = !loan.suspended && (is_growing || (self.work > 0 && now_ms >= self.resumes));
        let mut wanted: Vec<Amounts> =
            self.shares.iter().map(|share| Amounts { resident: share.has.total, ..share.has }).collect();
        let is_waiting = is_busy && (has_left || !self.come_back(loan, free) || !self.grow(loan, free, &mut wanted));
        let is_same_ask = wanted.iter().zip(before.gpus).all(|(wanted, gpu)| *wanted == gpu.wanted);
        self.waited = if is_waiting && is_same_ask { self.waited + TICK_MS } else { 0 };

        if is_busy && !is_waiting && !is_growing {
            (self.work, self.done) = (self.work.saturating_sub(TICK_MS), self.done + TICK_MS);
            if self.done.is_multiple_of(50) {
                self.resumes = now_ms + self.gap;
            }
        }

        let report = &mut self.report;
        for ((gpu, share), wanted) in report.gpus.iter_mut().zip(&self.shares).zip(wanted) {
            let standing = self.lie.unwrap_or(share.has);
            let wanted = if is_waiting { wanted } else { standing };
            report.asks += u64::from(is_waiting && (!before.waiting || wanted != gpu.wanted));
            *gpu = GpuReport { standing, wanted, processes: u64::from(wanted.total > 0) };
        }
        report.waiting = is_waiting;
        report.running = self.shares.iter().all(|share| share.has.resident == share.has.total);
        report.idle_since = (!is_busy).then(|| before.idle_since.unwrap_or(now_ms * 1_000_000));
        let totals = self.shares.iter().map(|share| share.has.total.next_multiple_of(CHUNK));
        report.space_wanted =
            if self.swaps && (loan.crowded || loan.must_leave || !report.running) { totals.sum() } else { 0 };
        report.counters.swap_outs += u64::from(before.running && !report.running);
        report.counters.swap_ins += u64::from(!before.running && report.running && before.gpus[0].standing.total > 0);
        let state = |it: &Report| (it.asks, it.waiting, it.idle_since, it.space_wanted, it.driver_refuses);
        self.has_rung |= has_left || state(&before) != state(report);
    }

    /// Says whether it has swapped a block out.
    fn leave(&mut self, loan: &Loan, free: &mut [u64]) -> bool {
        let may =
            self.swaps && loan.must_leave && self.report.space_wanted > 0 && loan.space >= self.report.space_wanted;
        let mut has_left = false;
        for (share, gpu) in self.shares.iter_mut().zip(loan.gpus).filter(|_| may) {
            if share.has.resident > if loan.suspended { 0 } else { gpu.allowance.resident.max(share.reserve) } {
                let block = BLOCK.min(share.has.resident - share.has.fixed);
                share.has.resident -= block;
                free[share.card] += block;
                has_left |= block > 0;
            }
        }
        has_left
    }

    /// Says whether all of it is on its cards.
    fn come_back(&mut self, loan: &Loan, free: &mut [u64]) -> bool {
        for (share, gpu) in self.shares.iter_mut().zip(loan.gpus) {
            let block = BLOCK.min(share.has.total - share.has.resident);
            if block > 0 && share.has.resident + block <= gpu.allowance.resident.max(share.reserve) {
                self.report.driver_refuses |= block > free[share.card];
                if block <= free[share.card] {
                    share.has.resident += block;
                    free[share.card] -= block;
                }
            }
        }
        self.shares.iter().all(|share| share.has.resident == share.has.total)
    }

    /// Makes one allocation. Says whether it need not wait.
    fn grow(&mut self, loan: &Loan, free: &mut [u64], wanted: &mut [Amounts]) -> bool {
        let Some(position) = self.shares.iter().position(|share| share.has.total < share.goal) else { return true };
        let (share, gpu) = (&mut self.shares[position], loan.gpus[position]);
        let total = share.goal.min(share.has.total + self.step);
        let next = Amounts { total, resident: total, fixed: if self.swaps { RESIDUE } else { total } };
        let missing = next.zip(gpu.allowance.zip(Amounts::all(share.reserve), u64::max), u64::saturating_sub);
        if missing == Amounts::default() && total - share.has.total <= free[share.card] {
            free[share.card] -= total - share.has.total;
            share.has = next;
            return true;
        }
        self.report.driver_refuses |= missing == Amounts::default();
        let is_answered = self.report.gpus[position].wanted == next && loan.answered >= self.report.asks;
        if missing.total + missing.fixed > 0 && gpu.shortage.is_some() && is_answered {
            (self.refusal, share.goal) = (gpu.shortage, share.has.total);
            return true;
        }
        wanted[position] = next;
        false
    }
}
