//! Bounds the time that questions about locks may take. The kernel walks all of a file's locks for each question, and a
//! tenant can take any number.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Of this thread's own CPU time, so that a busy host does not use it up.
const MOST: Duration = Duration::from_millis(500);
/// Reading that clock is a system call, which a small ledger never gets to.
const STEPS_BETWEEN_READINGS: u32 = 16;

#[derive(Default)]
pub struct Budget {
    steps: Cell<u32>,
    ends: Cell<Option<Duration>>,
    is_spent: Cell<bool>,
}

impl Budget {
    pub fn allows_a_step(&self) -> bool {
        self.steps.set((self.steps.get() + 1) % STEPS_BETWEEN_READINGS);
        if self.steps.get() == 0 && !self.is_spent() {
            let now = cpu_time();
            let ends = self.ends.get().unwrap_or(now + MOST);
            self.ends.set(Some(ends));
            self.is_spent.set(now > ends);
        }
        !self.is_spent()
    }

    pub fn is_spent(&self) -> bool {
        self.is_spent.get()
    }

    /// Does work whose length is somebody else's doing, and does not count it.
    pub fn excusing<T>(&self, work: impl FnOnce() -> T) -> T {
        let began = cpu_time();
        let outcome = work();
        self.ends.set(self.ends.get().map(|ends| ends + (cpu_time() - began)));
        outcome
    }
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
