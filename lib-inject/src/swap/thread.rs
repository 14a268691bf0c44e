//! The swap thread of a borrower's process: it follows the loan, watches for work, and keeps swap space pinned.

use alloc::vec::Vec;

use gpuslice_region::LogLevel;
use gpuslice_region::swap::{Activity, CHUNK, Loan};

use super::engine::{Engine, Failure};
use super::idleness::Idleness;
use super::moves::Mover;
use super::{Halt, Swap, rdma};
use crate::account::{Account, Borrowing};
use crate::driver::{ControlError, abi};
use crate::gate::Gate;
use crate::log::Size;
use crate::sys::{self, Mutex, clock};

const MS: u64 = 1_000_000;
/// Between two pieces of a long job, so that the program's calls get the lock.
const YIELD_NS: u64 = MS / 5;
/// How often a process that is swapped out looks for new work. Each look reads every channel's counter over the bus.
const SWAPPED_POLL_NS: u64 = 20 * MS;
/// It takes a whole step only after so many looks.
const LOOKS_PER_STEP: usize = 20;
const CROWDED_POLL_NS: u64 = 5 * MS;
const POLL_NS: u64 = 100 * MS;
const RETRY_NS: u64 = 20 * MS;
/// On a crowded card, a process that has been idle for this long halts and is copied out ahead of need.
const COPY_AHEAD_AFTER_NS: u64 = 1000 * MS;
/// Pinning slows the program's own mappings, so with no hurry it waits until its memory has kept its size for this long.
const STEADY_NS: u64 = 300 * MS;
/// A context is taken to be whole once its memory has kept its size for this long.
const CONTEXT_MADE_NS: u64 = 60 * MS;
/// For so long with no progress, a process leaves it to the slice's idler ones to make room.
const DEFER_NS: u64 = 1000 * MS;

enum Next {
    /// Or until there is a new loan.
    Sleep(u64),
    /// The same, or until there is work. Only a halted process with nothing else to do.
    Doze(u64),
    /// Pin a chunk for this card, which takes too long to hold the lock for.
    Pin(usize),
}

/// What the thread remembers from one step to the next.
#[derive(Default)]
struct Watch {
    idleness: Idleness,
    idle_since: Option<u64>,
    /// The process's movable bytes, and since when.
    size: (u64, u64),
    space_wanted: u64,
    /// What the slice still had to give up at the last step, and since when.
    excess: (u64, u64),
    /// The last try for a chunk failed.
    lacks_space: bool,
    driver_refuses: bool,
    /// The last opening of the channels failed.
    must_open: bool,
    /// When a halted process's channels are next asked for work.
    ask_again_at: u64,
    /// How long the last swap took.
    switch_ns: u64,
}

struct Step<'a> {
    account: &'a Account,
    borrowing: &'a Borrowing,
    gate: &'a Gate,
    swap: &'a mut Swap,
    watch: &'a mut Watch,
    loan: Loan,
    now: u64,
}

pub fn run(account: &Account, gate: &Gate, swap: &Mutex<Swap>) -> ! {
    let mut watch = Watch::default();
    swap.lock().has_thread = true;
    loop {
        let Ok(borrowing) = account.borrowing() else {
            clock::sleep(1000 * MS);
            continue;
        };
        let (seen, next) = {
            let swap = &mut swap.lock();
            let ((seen, loan), now) = (borrowing.loan(), sys::now());
            (seen, Step { account, borrowing, gate, swap, watch: &mut watch, loan, now }.take())
        };
        borrowing.keep_asking(&account.region);
        match next {
            Next::Sleep(ns) => {
                watch.lacks_space = false;
                borrowing.futex().wait(seen, Some(ns));
            }
            Next::Doze(ns) => {
                watch.lacks_space = false;
                (0..LOOKS_PER_STEP).any(|_| {
                    borrowing.futex().wait(seen, Some(ns));
                    borrowing.has_news_since(seen) || swap.lock().channels.show_new_work()
                });
            }
            Next::Pin(gpu) => watch.lacks_space = !pin(account, borrowing, swap, gpu),
        }
    }
}

fn pin(account: &Account, borrowing: &'static Borrowing, swap: &Mutex<Swap>, gpu: usize) -> bool {
    let Some(claim) = borrowing.claim() else { return false };
    let pinned = claim.map().map_err(ControlError::from).and_then(|mapping| {
        mapping.populate();
        let mut swap = swap.lock();
        let engine = swap.cards.get_mut(&gpu).and_then(|card| card.engine.as_mut());
        engine.map_or(Ok(()), |engine| engine.add_chunk(claim, mapping))
    });
    pinned.inspect_err(|why| account.region.error(format_args!("cannot pin swap space: {why}"))).is_ok()
}

impl Step<'_> {
    fn take(mut self) -> Next {
        self.plan_space();
        self.look_for_work();
        if self.now - self.watch.size.1 >= CONTEXT_MADE_NS || self.loan.must_leave || self.loan.suspended {
            self.swap.make_engines(self.account);
        }
        let next = self.act();
        self.report();
        next
    }

    fn act(&mut self) -> Next {
        if self.watch.must_open && !self.swap.is_halted() {
            self.gate.hold();
            self.resume();
        }
        if self.loan.suspended && !self.halt() {
            return Next::Sleep(RETRY_NS);
        }
        if let Some(next) = self.leave() {
            return next;
        }
        let is_wanted = self.swap.is_wanted();
        if is_wanted && !self.loan.suspended && self.come_back() {
            return Next::Sleep(YIELD_NS);
        }
        if !self.swap.is_halted() && self.watch.idleness.is_due(self.now, self.loan.crowded) {
            self.ask_whether_idle();
        }
        if !is_wanted && let Some(next) = self.tend_space().or_else(|| self.copy_ahead()) {
            return next;
        }
        match self.swap.halt {
            Some(_) if is_wanted => Next::Sleep(RETRY_NS),
            Some(halt) => Next::Doze(if halt.has_left { SWAPPED_POLL_NS } else { CROWDED_POLL_NS }),
            None if self.loan.crowded => Next::Sleep(CROWDED_POLL_NS),
            None => Next::Sleep(if self.swap.awaits_engines(self.account) { RETRY_NS } else { POLL_NS }),
        }
    }

    fn look_for_work(&mut self) {
        let (mut has_work, now) = (self.swap.channels.have_new_work() || self.borrowing.has_waiting_calls(), self.now);
        if let Some(halt) = self.swap.halt.filter(|halt| halt.wanted_since.is_none()) {
            // Work that was counted before the halt and rung in after it shows in no counter.
            if now >= self.watch.ask_again_at {
                has_work |= self.has_unfinished_work();
                self.watch.ask_again_at = now + (8 * (now - halt.since)).max(POLL_NS);
            }
            has_work |= self.swap.keeps_all || !self.swap.channels.can_be_watched();
            // The host wants space back that holds copies, as after a free. Coming back is what packs them anew.
            let mut engines = self.swap.cards.values().filter_map(|card| card.engine.as_ref());
            has_work |= self.is_steady()
                && !self.loan.suspended
                && engines.any(|engine| engine.holds_copies_outside(&self.loan));
        }
        if has_work {
            self.saw_work();
        }
    }

    fn saw_work(&mut self) {
        let has_left = self.swap.halt.is_some_and(|halt| halt.has_left);
        self.watch.idleness.saw_work(self.now, has_left.then_some(self.watch.switch_ns));
        if let Some(halt) = &mut self.swap.halt {
            halt.wanted_since.get_or_insert(self.now);
        }
    }

    fn has_unfinished_work(&self) -> bool {
        self.swap.uvm.is_some_and(|uvm| self.swap.channels.have_unfinished_work(uvm.link))
    }

    fn ask_whether_idle(&mut self) {
        let has_work = !self.halt() || self.swap.is_wanted();
        self.watch.idleness.answered(self.now, has_work, self.loan.crowded);
        self.resume();
    }

    /// Closes every channel, unless they are. Says whether they are now.
    fn halt(&mut self) -> bool {
        if self.swap.is_halted() {
            return true;
        }
        self.gate.hold();
        self.swap.halt = Some(Halt { since: self.now, wanted_since: Some(self.now), has_left: false });
        if let Err(why) = self.set_closed(true) {
            self.account.region.error(format_args!("cannot stop this process's work to swap it out: {why}"));
            self.resume();
            return false;
        }
        // In this order: later work moves a counter, and earlier work shows in a state.
        self.swap.channels.have_new_work();
        if self.has_unfinished_work() || self.borrowing.has_waiting_calls() {
            self.saw_work();
        } else {
            self.swap.halt = Some(Halt { since: self.now, wanted_since: None, has_left: false });
            self.watch.idleness.answered(self.now, false, self.loan.crowded);
        }
        self.watch.ask_again_at = self.now + POLL_NS;
        true
    }

    /// Opens every channel of a process whose blocks are all on their cards.
    fn resume(&mut self) {
        // Even a failed opening may let some channels run, and so outdate every copy.
        for (&gpu, card) in &mut self.swap.cards {
            self.swap.blocks.forget_copies(gpu);
            card.engine.iter_mut().for_each(|engine| engine.forget_copies(&self.loan));
        }
        self.swap.halt = None;
        self.watch.must_open = self.set_closed(false).is_err();
        self.gate.release(self.account);
        if self.borrowing.has_waiting_calls() {
            self.borrowing.futex().wake_all();
        }
    }

    fn set_closed(&self, close: bool) -> Result<(), ControlError> {
        self.swap.uvm.map_or(Ok(()), |uvm| self.swap.channels.set_closed(uvm.link, close))
    }

    /// Swaps out what the loan asks of this process. `None` if that is nothing.
    fn leave(&mut self) -> Option<Next> {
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

    /// Halts the process, and says whether its blocks may then be copied and freed.
    fn may_move(&mut self) -> bool {
        let is_halted = self.halt();
        self.swap.keeps_all |= rdma::may_have_memory();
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

    /// Brings back what the loan has room for. Says whether the process runs again.
    fn come_back(&mut self) -> bool {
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
            self.watch.switch_ns = (now - since).min(DEFER_NS / 4);
            self.account.region.log(LogLevel::Info, format_args!("swapped in after {} ms", (now - since) / MS));
        }
        true
    }

    fn copy_ahead(&mut self) -> Option<Next> {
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

    fn has_more_to_copy(&self, gpu: usize) -> bool {
        let Swap { blocks, cards, .. } = &*self.swap;
        let engine = cards.get(&gpu).and_then(|card| card.engine.as_ref());
        let room = engine.map_or(0, |engine| engine.space() - engine.used_space());
        blocks.bytes(gpu) > blocks.bytes_out(gpu)
            && self.swap.can_move(self.account, gpu)
            && blocks.on(gpu).any(|it| it.unsaved_bytes() > 0 && (it.saved.is_some() || it.charge.bytes <= room))
    }

    fn plan_space(&mut self) {
        let size = self.swap.cards.keys().map(|&gpu| self.swap.blocks.bytes(gpu)).sum();
        if self.watch.size.0 != size {
            self.watch.size = (size, self.now);
        }
        if self.is_steady() || self.loan.crowded || self.loan.must_leave || self.loan.suspended {
            // The host grants no more than the blocks take, whatever holes their copies have left.
            let wanted = |&gpu: &usize| self.space_for(gpu).min(self.swap.blocks.bytes(gpu).next_multiple_of(CHUNK));
            self.watch.space_wanted = self.swap.cards.keys().map(wanted).sum();
        }
    }

    fn is_steady(&self) -> bool {
        self.now - self.watch.size.1 >= STEADY_NS
    }

    /// A slice within its reserve is never asked to leave.
    fn space_for(&self, gpu: usize) -> u64 {
        let reserve = self.account.region.gpu(gpu).lending.map_or(u64::MAX, |lending| lending.reserve);
        let may_leave = self.loan.suspended || self.borrowing.rows.standing(gpu).total > reserve;
        let used = self.swap.cards.get(&gpu).and_then(|card| card.engine.as_ref()).map_or(0, Engine::used_space);
        let more = match (may_leave && self.swap.can_move(self.account, gpu), used) {
            (false, _) => 0,
            (true, 0) => self.swap.blocks.bytes(gpu),
            (true, _) => self.swap.blocks.on(gpu).filter(|it| it.saved.is_none()).map(|it| it.charge.bytes).sum(),
        };
        (used + more).next_multiple_of(CHUNK)
    }

    /// Pins or gives up one chunk.
    fn tend_space(&mut self) -> Option<Next> {
        let (is_steady, cards) = (self.is_steady(), self.swap.cards.keys().copied().collect::<Vec<_>>());
        cards.into_iter().find_map(|gpu| {
            let wanted = self.space_for(gpu);
            let engine = self.swap.cards.get_mut(&gpu)?.engine.as_mut()?;
            if engine.drop_a_chunk(&self.loan, if is_steady { wanted } else { u64::MAX }) {
                self.borrowing.wake_arbiter();
                return Some(Next::Sleep(YIELD_NS));
            }
            let is_due = (is_steady || self.loan.crowded) && !self.watch.lacks_space;
            (is_due && engine.space() < wanted).then_some(Next::Pin(gpu))
        })
    }

    fn report(&mut self) {
        self.swap.report(self.account);
        let idle_since = |ns| self.watch.idle_since.unwrap_or_else(|| clock::wall().saturating_sub(ns).max(1));
        self.watch.idle_since = self.watch.idleness.idle_for(self.now).map(idle_since);
        self.borrowing.set_activity(Activity {
            waiting: self.swap.is_wanted(),
            halted: self.swap.is_halted(),
            driver_refuses: self.watch.driver_refuses && self.swap.is_wanted(),
            idle_since: self.watch.idle_since,
            space_wanted: self.watch.space_wanted,
        });
    }

    fn mover(&mut self, gpu: usize) -> Option<Mover<'_>> {
        let engine = self.swap.cards.get_mut(&gpu)?.engine.as_mut()?;
        Some(Mover { account: self.account, borrowing: self.borrowing, gpu, blocks: &mut self.swap.blocks, engine })
    }
}
