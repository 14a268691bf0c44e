//! One card's time, as a pure function of the clock.
//!
//! Contexts that have work and open channels share the card in proportion to their time slices. The sharing is fluid:
//! there are no turns, and switching costs nothing.
#![forbid(unsafe_code)]

use crate::abi::Handle;
use crate::account::Ticket;

/// A little over 200 ms, because a real card's samples keep no step with the host's clock.
pub const SAMPLE_PERIOD_NS: u64 = 200_370_000;
pub(crate) const KEPT_SAMPLES: usize = 16;

/// The work that one context still has to do.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Queue {
    pub process: Ticket,
    pub client: Handle,
    pub group: Handle,
    pub remaining_ns: u64,
    /// The time slice, or zero while the channels are closed.
    pub weight: u64,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Sample {
    pub time_ns: u64,
    /// How busy the whole card was since the sample before, in hundredths of a percent.
    pub busy: u32,
    /// Who held the card at that instant.
    pub holder: Ticket,
}

#[derive(Clone, Default, PartialEq, Debug)]
pub struct Schedule {
    pub time_ns: u64,
    pub busy_ns: u64,
    pub(crate) busy_at_sample_ns: u64,
    /// The process whose work ended last. While the card is idle its context stays on it, until it is closed.
    pub(crate) resident: Ticket,
    pub queues: Vec<Queue>,
    /// Oldest first.
    pub samples: Vec<Sample>,
}

fn scale(value: u64, by: u64, over: u64) -> u64 {
    (u128::from(value) * u128::from(by)).div_ceil(over.into()).try_into().unwrap_or(u64::MAX)
}

impl Schedule {
    pub fn advance(&mut self, now_ns: u64) {
        let (first, last) = (self.time_ns / SAMPLE_PERIOD_NS + 1, now_ns / SAMPLE_PERIOD_NS);
        // One sample more than is kept is taken, as the first after a gap would cover all of it.
        for number in first.max(last.saturating_sub(KEPT_SAMPLES as u64))..=last {
            self.run_until(number * SAMPLE_PERIOD_NS);
            self.take_sample(number);
        }
        self.run_until(now_ns);
    }

    fn total_weight(&self) -> u64 {
        self.queues.iter().map(|queue| queue.weight).sum()
    }

    fn run_until(&mut self, end_ns: u64) {
        while self.time_ns < end_ns {
            let total = self.total_weight();
            let running = self.queues.iter().filter(|queue| queue.weight > 0);
            let Some(first_end) = running.map(|queue| scale(queue.remaining_ns, total, queue.weight)).min() else {
                self.time_ns = end_ns;
                return;
            };
            let step = first_end.min(end_ns - self.time_ns);
            for queue in &mut self.queues {
                queue.remaining_ns = queue.remaining_ns.saturating_sub(scale(step, queue.weight, total));
            }
            let ended = self.queues.iter().find(|queue| queue.remaining_ns == 0);
            self.resident = ended.map_or(Ticket(0), |queue| queue.process);
            self.queues.retain(|queue| queue.remaining_ns > 0);
            self.time_ns += step;
            self.busy_ns += step;
        }
    }

    fn take_sample(&mut self, number: u64) {
        let busy_ns = self.busy_ns - std::mem::replace(&mut self.busy_at_sample_ns, self.busy_ns);
        let busy = (busy_ns.min(SAMPLE_PERIOD_NS) * 10_000 / SAMPLE_PERIOD_NS).try_into().unwrap_or(0);
        // Whose turn it is: steps of the square root of three fall on each queue in proportion to its weight. Those
        // of the golden ratio would keep step with the gate.
        let point = number.wrapping_mul(0xbb67_ae85_84ca_a73b) >> 32;
        let mut left = (point * self.total_weight()) >> 32;
        let has_turn = |queue: &&Queue| left.checked_sub(queue.weight).map(|rest| left = rest).is_none();
        let holder = self.queues.iter().find(has_turn).map_or(self.resident, |queue| queue.process);
        self.samples.push(Sample { time_ns: self.time_ns, busy, holder });
        self.samples.drain(..self.samples.len().saturating_sub(KEPT_SAMPLES));
    }

    pub fn remaining_ns(&self, process: Ticket) -> u64 {
        self.queues.iter().filter(|queue| queue.process == process).map(|queue| queue.remaining_ns).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    fn schedule(queues: &[(u64, u64)]) -> Schedule {
        let queue = |(&(remaining_ns, weight), process)| Queue {
            process: Ticket(process),
            client: 0,
            group: 0,
            remaining_ns,
            weight,
        };
        Schedule { queues: queues.iter().zip(1..).map(queue).collect(), ..Schedule::default() }
    }

    #[test]
    fn busy_contexts_share_the_card_by_their_time_slices() {
        let mut card = schedule(&[(1000 * MS, 3000), (1000 * MS, 1000)]);
        card.advance(100 * MS);
        assert_eq!([1, 2].map(|process| card.remaining_ns(Ticket(process))), [925 * MS, 975 * MS]);
    }

    #[test]
    fn a_context_that_ends_leaves_the_card_to_the_others() {
        let mut card = schedule(&[(10 * MS, 2048), (200 * MS, 2048)]);
        card.advance(100 * MS);
        assert_eq!((card.queues.len(), card.remaining_ns(Ticket(2)), card.busy_ns), (1, 110 * MS, 100 * MS));
    }

    #[test]
    fn closed_channels_do_no_work_and_own_no_sample() {
        let mut card = schedule(&[(10 * MS, 0)]);
        card.advance(SAMPLE_PERIOD_NS);
        assert_eq!(card.remaining_ns(Ticket(1)), 10 * MS);
        assert_eq!(card.samples, [Sample { time_ns: SAMPLE_PERIOD_NS, busy: 0, holder: Ticket(0) }]);
    }

    #[test]
    fn an_idle_context_that_ran_last_owns_the_sample() {
        let mut card = schedule(&[(SAMPLE_PERIOD_NS / 2, 2048)]);
        card.advance(SAMPLE_PERIOD_NS);
        assert_eq!(card.samples, [Sample { time_ns: SAMPLE_PERIOD_NS, busy: 5000, holder: Ticket(1) }]);
    }

    #[test]
    fn each_sample_gives_the_whole_figure_to_one_process() {
        let mut card = schedule(&[(u64::MAX, 3000), (u64::MAX, 1000)]);
        card.advance(1000 * SAMPLE_PERIOD_NS);
        assert_eq!(card.samples.len(), KEPT_SAMPLES);
        assert!(card.samples.iter().all(|sample| sample.busy == 10_000));
        let first = card.samples.iter().filter(|sample| sample.holder == Ticket(1)).count();
        assert!((11..=13).contains(&first), "{first} of 16");
    }
}
