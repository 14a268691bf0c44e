//! When to ask whether a process is idle. Pure: the caller brings the time.
//!
//! New work shows for free. Unfinished work shows only while the channels are closed, which preempts it, so the question
//! waits until no new work has come for a while. That while grows when it was too short.

const MIN_PATIENCE_NS: u64 = 10_000_000;
const MAX_PATIENCE_NS: u64 = 500_000_000;
/// Where nobody needs the answer.
const UNCROWDED_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Idleness {
    /// When it was last known to have work.
    busy_at: u64,
    is_idle: bool,
    patience: u64,
}

impl Idleness {
    /// For how long it has had no work, new or unfinished.
    pub fn idle_for(self, now: u64) -> Option<u64> {
        self.is_idle.then_some(now.saturating_sub(self.busy_at))
    }

    /// `switch_ns` is how long a swap-in takes, if the process was swapped out during this pause.
    pub fn saw_work(&mut self, now: u64, switch_ns: Option<u64>) {
        if let Some(pause) = self.idle_for(now) {
            // A pause that is over before a neighbour could be in is no idleness, but a step of the same job.
            let is_short = switch_ns.is_some_and(|switch| pause < switch);
            self.patience = if is_short {
                2 * pause
            } else if pause > 2 * self.patience() {
                self.patience / 2
            } else {
                self.patience
            };
        }
        (self.busy_at, self.is_idle) = (now, false);
    }

    pub fn is_due(self, now: u64, crowded: bool) -> bool {
        !self.is_idle && now.saturating_sub(self.busy_at) >= if crowded { self.patience() } else { UNCROWDED_NS }
    }

    pub fn answered(&mut self, now: u64, has_unfinished_work: bool, crowded: bool) {
        self.is_idle = !has_unfinished_work;
        if has_unfinished_work {
            self.busy_at = now;
            self.patience = if crowded { 2 * self.patience() } else { self.patience };
        }
    }

    fn patience(self) -> u64 {
        self.patience.clamp(MIN_PATIENCE_NS, MAX_PATIENCE_NS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// How often a process is asked in ten seconds, if it gets work at each `period` that takes `work` ms.
    fn questions(period: u64, work: u64) -> usize {
        let mut idleness = Idleness::default();
        let is_asked = |&ms: &u64| {
            if ms % period == 0 {
                idleness.saw_work(ms * MS, None);
            }
            let is_due = idleness.is_due(ms * MS, true);
            if is_due {
                idleness.answered(ms * MS, ms % period < work, true);
            }
            assert!(idleness.idle_for(ms * MS).is_none() || ms % period >= work, "taken for idle at {ms} ms");
            is_due
        };
        (0..10_000).filter(is_asked).count()
    }

    #[test]
    fn a_job_that_waits_for_each_step_is_soon_left_alone() {
        assert!(questions(80, 80) <= 3);
    }

    #[test]
    fn one_long_kernel_is_preempted_at_most_twice_a_second() {
        assert!(questions(10_000, 10_000) < 25);
    }

    #[test]
    fn an_idle_process_is_asked_once() {
        assert_eq!(questions(10_000, 0), 1);
    }

    #[test]
    fn a_pause_that_cost_a_needless_swap_is_sat_out_next_time() {
        let mut idleness = Idleness::default();
        idleness.answered(10 * MS, false, true);
        idleness.saw_work(40 * MS, Some(300 * MS));
        assert!(!idleness.is_due(80 * MS, true) && idleness.is_due(120 * MS, true));
    }
}
