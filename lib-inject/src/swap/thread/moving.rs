//! What the process swaps out, and when it comes back.

use alloc::vec::Vec;

use gpuslice_region::LogLevel;

use super::step::{MS, Next, RETRY_NS, Step, YIELD_NS};
use crate::driver::{ControlError, abi};
use crate::log::Size;
use crate::swap::engine::Failure;
use crate::swap::moves::Mover;
use crate::swap::{Swap, rdma};
use crate::sys;

/// On a crowded card, a process that has been idle for this long halts and is copied out ahead of need.
const COPY_AHEAD_AFTER_NS: u64 = 1000 * MS;
/// For so long with no progress, a process leaves it to the slice's idler ones to make room.
const DEFER_NS: u64 = 1000 * MS;
/// Of the time that a swap-in took, the rest is taken to be a wait for room.
const LONGEST_SWITCH_NS: u64 = 250 * MS;

impl Step<'_> {
    /// Swaps out what the loan asks of this process. `None` if that is nothing.
    pub fn leave(&mut self) -> Option<Next> {
        let mut next = None;
        for (gpu, excess) in self.excess() {
            let chosen = self.swap.blocks.choose(gpu, excess);
            let Some((fitting, is_all)) = self.mover(gpu).map(|mover| mover.fitting(&chosen)) else { continue };
            // The process runs on while it pins.
            if !is_all && !self.watch.lacks_space {
                return Some(Next::Pin(gpu));
            }
            if fitting.is_empty() {
                continue;
            }
            if !self.may_move() {
                return Some(Next::Sleep(RETRY_NS));
            }
            let (started, before) = (sys::now(), self.swap.blocks.bytes_out(gpu));
            let outcome = self.mover(gpu)?.leave(&fitting);
            let (bytes, ns) = (self.swap.blocks.bytes_out(gpu) - before, sys::now() - started);
            if bytes > 0 && self.swap.halt.as_mut().is_some_and(|halt| !core::mem::replace(&mut halt.has_left, true)) {
                self.borrowing.rows.note_swap_out();
            }
            let index = self.account.region.gpu(gpu).nvml_index;
            self.account
                .region
                .log(LogLevel::Info, format_args!("swapped {} out of GPU {index} in {} ms", Size(bytes), ns / MS));
            self.give_up_on(outcome);
            next = Some(Next::Sleep(YIELD_NS));
        }
        next
    }

    /// Brings back what the loan has room for. Says whether the process runs again.
    pub fn come_back(&mut self) -> bool {
        let Some(halt) = self.swap.halt else { return true };
        if halt.has_left {
            // The arbiter can make room while the room that there is gets filled.
            self.report();
        }
        let cards: Vec<_> = self.swap.cards.keys().copied().collect();
        let mut back = |gpu| self.mover(gpu).map_or(Ok(true), |mut mover| mover.come_back());
        let outcome = cards.into_iter().try_fold(true, |is_all, gpu| Ok(back(gpu)? && is_all));
        let outcome =
            outcome.and_then(|is_all| if is_all { self.swap.finish_copies().map(|()| true) } else { Ok(false) });
        self.watch.driver_refuses = outcome.is_err();
        match outcome {
            Ok(true) => {}
            Ok(false) | Err(ControlError::Status(abi::NO_MEMORY)) => return false,
            Err(why) => {
                self.account.region.error(format_args!("cannot swap this process in, and tries again: {why}"));
                return false;
            }
        }
        self.resume();
        let (now, since) = (sys::now(), halt.wanted_since.unwrap_or(self.now));
        // It has had no chance to be idle yet.
        self.watch.idleness.saw_work(now, None);
        if halt.has_left {
            self.borrowing.rows.note_swap_in(now - since);
            self.watch.switch_ns = (now - since).min(LONGEST_SWITCH_NS);
            self.account.region.log(LogLevel::Info, format_args!("swapped in after {} ms", (now - since) / MS));
        }
        true
    }

    pub fn copy_ahead(&mut self) -> Option<Next> {
        let is_long_idle = self.watch.idleness.idle_for(self.now).is_some_and(|ns| ns >= COPY_AHEAD_AFTER_NS);
        if !self.loan.crowded || !(is_long_idle || self.swap.halt.is_some_and(|halt| halt.has_left)) {
            return None;
        }
        let gpu = self.swap.cards.keys().copied().find(|&gpu| self.has_more_to_copy(gpu))?;
        if !self.may_move() || self.swap.is_wanted() {
            return Some(Next::Sleep(YIELD_NS));
        }
        let outcome = self.mover(gpu)?.copy_ahead();
        self.give_up_on(outcome)?.then_some(Next::Sleep(YIELD_NS))
    }

    /// By card, the bytes that this process is to give up.
    fn excess(&mut self) -> Vec<(usize, u64)> {
        let (Self { account, borrowing, loan, .. }, mut of_slice) = (&*self, 0);
        let cards = self
            .swap
            .cards
            .keys()
            .filter(|&&gpu| (loan.must_leave || loan.suspended) && self.swap.can_move(account, gpu));
        let defers = !loan.suspended && (self.watch.excess.0 == 0 || self.now - self.watch.excess.1 < DEFER_NS);
        let own = |&gpu: &usize| {
            let excess = || borrowing.rows.standing(gpu).resident.saturating_sub(account.allowed(gpu, loan).resident);
            (excess() > 0).then(|| account.sweep(gpu))?;
            // Theirs first: both figures fall as they leave.
            let (theirs, excess) = (if defers { borrowing.rows.idler_bytes(borrowing.slot, gpu) } else { 0 }, excess());
            of_slice += excess;
            Some((gpu, excess.checked_sub(theirs).filter(|&own| own > 0)?))
        };
        let own = cards.filter_map(own).collect();
        if self.watch.excess.0 != of_slice {
            self.watch.excess = (of_slice, self.now);
        }
        own
    }

    /// Halts the process, and says whether its blocks may then be copied and freed.
    fn may_move(&mut self) -> bool {
        let is_halted = self.halt();
        // Once for each halt, since it can be slow. Whoever begins later sends a request that wakes the process.
        if self.swap.halt.as_mut().is_some_and(|halt| !core::mem::replace(&mut halt.has_looked_for_rdma, true)) {
            self.swap.keeps_all |= rdma::may_have_memory();
        }
        is_halted && !self.swap.keeps_all
    }

    /// After a failure, the process comes back and stays.
    fn give_up_on<T>(&mut self, outcome: Result<T, ControlError>) -> Option<T> {
        let give_up = |why: &ControlError| {
            self.account
                .region
                .log(LogLevel::Warn, format_args!("cannot swap this process out: {}", Failure::Driver(*why)));
            self.swap.keeps_all = true;
        };
        outcome.inspect_err(give_up).ok()
    }

    fn has_more_to_copy(&self, gpu: usize) -> bool {
        let Swap { blocks, cards, .. } = &*self.swap;
        let engine = cards.get(&gpu).and_then(|card| card.engine.as_ref());
        let room = engine.map_or(0, |engine| engine.space() - engine.used_space());
        blocks.bytes(gpu) > blocks.bytes_out(gpu)
            && self.swap.can_move(self.account, gpu)
            && blocks.on(gpu).any(|it| it.unsaved_bytes() > 0 && (it.saved.is_some() || it.charge.bytes <= room))
    }

    fn mover(&mut self, gpu: usize) -> Option<Mover<'_>> {
        let engine = self.swap.cards.get_mut(&gpu)?.engine.as_mut()?;
        Some(Mover { account: self.account, borrowing: self.borrowing, gpu, blocks: &mut self.swap.blocks, engine })
    }
}
