//! Closing and opening the process's channels, and finding out whether they have work.

use super::step::{POLL_NS, Step};
use crate::driver::ControlError;
use crate::swap::Halt;

impl Step<'_> {
    pub fn look_for_work(&mut self) {
        let (mut has_work, now) = (self.swap.channels.have_new_work() || self.borrowing.has_waiting_calls(), self.now);
        if let Some(halt) = self.swap.halt.filter(|halt| halt.wanted_since.is_none()) {
            // Work that was counted before the halt and rung in after it shows in no counter.
            if now >= self.watch.ask_again_at {
                has_work |= self.has_unfinished_work();
                self.watch.ask_again_at = now + (8 * (now - halt.since)).max(POLL_NS);
            }
            has_work |= self.swap.keeps_all || !self.swap.channels.can_be_watched();
            has_work |=
                self.is_steady() && !self.loan.suspended && self.swap.cards.keys().any(|&gpu| self.must_repack(gpu));
        }
        if has_work {
            self.saw_work();
        }
    }

    pub fn ask_whether_idle(&mut self) {
        let has_work = !self.halt() || self.swap.is_wanted();
        self.watch.idleness.answered(self.now, has_work, self.loan.crowded);
        self.resume();
    }

    /// Closes every channel, unless they are. Says whether they are now.
    pub fn halt(&mut self) -> bool {
        if self.swap.is_halted() {
            return true;
        }
        self.gate.hold();
        self.swap.halt = Some(Halt { since: self.now, wanted_since: Some(self.now), ..Halt::default() });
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
            self.swap.halt = Some(Halt { since: self.now, wanted_since: None, ..Halt::default() });
            self.watch.idleness.answered(self.now, false, self.loan.crowded);
        }
        self.watch.ask_again_at = self.now + POLL_NS;
        true
    }

    /// Opens every channel of a process whose blocks are all on their cards.
    pub fn resume(&mut self) {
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

    fn set_closed(&self, close: bool) -> Result<(), ControlError> {
        self.swap.uvm.map_or(Ok(()), |uvm| self.swap.channels.set_closed(uvm.link, close))
    }
}
