//! Keeps each card's schedule in the shared state.
//!
//! A change is written to a spare page, which then becomes the card's in one atomic step. A writer that dies or stops
//! on the way has changed nothing, and nobody waits for it.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::account::Ticket;
use crate::machine::{Card, MAX_CARDS, Machine};
use crate::monotonic_ns;
use crate::schedule::{KEPT_SAMPLES, Queue, Sample, Schedule};

/// How many contexts of one card can have work at once. A launch by one more waits.
pub(crate) const MAX_QUEUES: usize = 96;
const PAGES: usize = 256;
const PAGE_WORDS: usize = 6 + 5 * MAX_QUEUES + 3 * KEPT_SAMPLES;

#[repr(C)]
struct Page {
    writer: AtomicU64,
    words: [AtomicU64; PAGE_WORDS],
}

#[repr(C)]
pub(crate) struct Timelines {
    /// For each card, a count of changes times `PAGES`, plus its page. All begin at page 0, which stays empty.
    heads: [AtomicU64; MAX_CARDS],
    pages: [Page; PAGES],
}

fn page_of(head: u64) -> usize {
    usize::try_from(head % PAGES as u64).unwrap_or(0)
}

impl Page {
    fn write(&self, schedule: &Schedule) {
        let Schedule { time_ns, busy_ns, busy_at_sample_ns, resident, queues, samples } = schedule;
        let mut words =
            vec![*time_ns, *busy_ns, *busy_at_sample_ns, resident.0, queues.len() as u64, samples.len() as u64];
        for queue in queues {
            words.extend([queue.process.0, queue.client.into(), queue.group.into(), queue.remaining_ns, queue.weight]);
        }
        for sample in samples {
            words.extend([sample.time_ns, sample.busy.into(), sample.holder.0]);
        }
        self.words.iter().zip(words).for_each(|(word, value)| word.store(value, SeqCst));
    }

    /// May give nonsense, or nothing, if the page is being written.
    fn read(&self) -> Option<Schedule> {
        let mut words = self.words.iter();
        let mut next = || words.next().map(|word| word.load(SeqCst));
        let (time_ns, busy_ns, busy_at_sample_ns, resident) = (next()?, next()?, next()?, Ticket(next()?));
        let mut schedule = Schedule { time_ns, busy_ns, busy_at_sample_ns, resident, ..Schedule::default() };
        let (queues, samples) = (next()?, next()?);
        for _ in 0..queues {
            let (process, client, group) = (Ticket(next()?), next()?.try_into().ok()?, next()?.try_into().ok()?);
            schedule.queues.push(Queue { process, client, group, remaining_ns: next()?, weight: next()? });
        }
        for _ in 0..samples {
            let (time_ns, busy) = (next()?, next()?.try_into().ok()?);
            schedule.samples.push(Sample { time_ns, busy, holder: Ticket(next()?) });
        }
        Some(schedule)
    }
}

impl Machine {
    /// The card's schedule at this moment, without the processes that were dead at the last `reap`.
    pub fn schedule(&self, card: &Card) -> Schedule {
        self.read_schedule(card).1
    }

    fn read_schedule(&self, card: &Card) -> (u64, Schedule) {
        let Timelines { heads, pages } = self.timelines();
        loop {
            let head = heads[card.index].load(SeqCst);
            let (schedule, now) = (pages[page_of(head)].read(), monotonic_ns());
            if heads[card.index].load(SeqCst) == head {
                // A schedule from the future is from before a reboot.
                let mut schedule = schedule.filter(|schedule| schedule.time_ns <= now).unwrap_or_default();
                schedule.queues.retain(|queue| self.process(queue.process).is_some());
                schedule.advance(now);
                return (head, schedule);
            }
        }
    }

    /// Applies `change` to the schedule at this moment. It may be called more than once.
    pub(crate) fn change_schedule<T>(&self, card: &Card, writer: Ticket, change: impl Fn(&mut Schedule) -> T) -> T {
        let Timelines { heads, pages } = self.timelines();
        let spare = self.claim_page(writer);
        loop {
            let (head, mut schedule) = self.read_schedule(card);
            let result = change(&mut schedule);
            pages[spare].write(&schedule);
            let next = (head / PAGES as u64 + 1) * PAGES as u64 + spare as u64;
            if heads[card.index].compare_exchange(head, next, SeqCst, SeqCst).is_ok() {
                pages[spare].writer.store(0, SeqCst);
                return result;
            }
        }
    }

    fn claim_page(&self, writer: Ticket) -> usize {
        let Timelines { heads, pages } = self.timelines();
        loop {
            for (index, page) in pages.iter().enumerate().skip(1) {
                let earlier = Ticket(page.writer.load(SeqCst));
                if self.process(earlier).is_some()
                    || page.writer.compare_exchange(earlier.0, writer.0, SeqCst, SeqCst).is_err()
                {
                    continue;
                }
                // Only a page's writer makes it a card's, so one that is nobody's now stays so.
                if heads.iter().all(|head| page_of(head.load(SeqCst)) != index) {
                    return index;
                }
                page.writer.store(0, SeqCst);
            }
            self.reap();
            std::thread::yield_now();
        }
    }
}
