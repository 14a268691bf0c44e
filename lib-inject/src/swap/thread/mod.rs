//! The swap thread of a borrower's process: it follows the loan, watches for work, and keeps swap space pinned.

mod halting;
mod moving;
mod space;
mod step;

use gpuslice_region::swap::Activity;

use crate::account::Account;
use crate::gate::Gate;
use crate::swap::Swap;
use crate::sys::{self, Mutex, clock};
use space::pin;
use step::{MS, Next, POLL_NS, RETRY_NS, Step, Watch, YIELD_NS};

/// How often a process that is swapped out looks for new work. Each look reads every channel's counter over the bus.
const SWAPPED_POLL_NS: u64 = 20 * MS;
/// It takes a whole step only after so many looks.
const LOOKS_PER_STEP: usize = 20;
const CROWDED_POLL_NS: u64 = 5 * MS;
/// An engine is made once the process's memory has kept its size for this long, so that it holds up no context.
const CONTEXT_MADE_NS: u64 = 60 * MS;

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
}
