//! The gate's thread: it carries out what the meter and the pacer decide.

use core::sync::atomic::Ordering::Relaxed;

use gpuslice_region::{GpuPolicy, LogLevel, MAX_GPUS};

use super::context::{Channels, Context};
use super::pacer::{PERIOD_NS, Pacer, Span};
use super::watcher::Watcher;
use super::{Gate, denied, turn};
use crate::account::Account;
use crate::driver::Failure;
use crate::sys;

/// A control that fails this often in a row is taken as denied.
const MOST_FAILURES: u32 = 8;
const RETRY_NS: u64 = 20_000_000;

/// The thread's own state for one card.
#[derive(Default)]
struct Card {
    watcher: Watcher,
    pacer: Pacer,
    gated: bool,
    closed_since: Option<u64>,
    failures: u32,
}

impl Gate {
    pub fn run(&self, account: &Account) -> ! {
        let mut cards: [Card; MAX_GPUS] = Default::default();
        loop {
            // Before the policy, so that one published in between ends the sleep at once.
            let seen = account.slice.sequence();
            let policy = account.slice.policy();
            let steps = cards.iter_mut().zip(&policy.gpus).enumerate();
            let wake_at = steps.filter_map(|(gpu, (card, limits))| self.step(account, gpu, card, limits)).min();
            account.slice.bell().wait(seen, wake_at);
        }
    }

    /// Brings one card's contexts to where they should be now, and says when to look again.
    fn step(&self, account: &Account, gpu: usize, card: &mut Card, limits: &GpuPolicy) -> Option<u64> {
        let ledger = &account.slice.ledger;
        let mut contexts = self.contexts.lock();
        let Some(place) = contexts.iter().map(|context| context.place).find(|place| place.gpu == gpu) else {
            *card = Card::default();
            // A capped slice never depends on being woken for a new context.
            return limits.window.map(|_| sys::now() + PERIOD_NS);
        };
        let meter = card.watcher.meter(account, place, limits);
        let span = Span::new(limits.window.map_or(0, |window| window.start_percent), meter.opening(sys::now()));
        if card.gated == span.is_whole() {
            card.gated = !card.gated;
            let state = if card.gated { "over its budget: the gate is at work" } else { "within its budget" };
            account.slice.log(LogLevel::Info, format_args!("on GPU {}, this slice is {state}", limits.nvml_index));
        }

        let here = contexts.iter_mut().filter(|context| context.place.gpu == gpu);
        if let Some(opened) = here.filter_map(|context| context.forced_open_at.take()).min() {
            card.count(account, gpu, opened);
            card.closed_since = None;
        }
        card.count(account, gpu, sys::now());
        let plan = card.pacer.plan(span);
        let time_slice = turn::time_slice(limits.time_slice_us, ledger.contexts(gpu), card.gated);
        let now = sys::now();
        let mut outcome = Ok(());
        let mut next_ready = None;
        for context in contexts.iter_mut().filter(|context| context.place.gpu == gpu) {
            if context.ready_at > now {
                next_ready = Some(now + PERIOD_NS);
            } else {
                outcome = outcome.and(apply(context, plan.open, time_slice));
            }
        }
        // The controls' own time counts as the state before them.
        let counted = sys::now();
        card.count(account, gpu, counted);
        let any = |state| contexts.iter().any(|context| context.place.gpu == gpu && context.state == state);
        // In doubt the time counts as taken, and the control is sent again.
        let unsure = any(Channels::Unsure);
        card.closed_since = (any(Channels::Closed) && !unsure).then_some(counted);

        let retry = (self.judge(account, card, outcome, plan.open) || unsure).then_some(now + RETRY_NS);
        let reading = limits.window.map(|_| ledger.next_reading(gpu).clamp(now, now + 8 * PERIOD_NS));
        let wanted = limits.window.is_some() || time_slice.is_some();
        [plan.until, reading, retry.filter(|_| wanted || unsure), next_ready.filter(|_| wanted)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Counts failures, and says whether to try again soon.
    fn judge(&self, account: &Account, card: &mut Card, outcome: Result<(), Failure>, opening: bool) -> bool {
        let Err(failure) = outcome else {
            // Opening what is open sends nothing, and so proves nothing about closing.
            if !opening || !card.gated {
                card.failures = 0;
            }
            return false;
        };
        card.failures = card.failures.saturating_add(1);
        if card.failures == MOST_FAILURES {
            let refused = denied(account, format_args!("a control that sharing its time needs ({failure})")).is_err();
            self.failed.store(refused, Relaxed);
        }
        card.failures < MOST_FAILURES
    }
}

impl Card {
    fn count(&mut self, account: &Account, gpu: usize, now: u64) {
        self.pacer.count(now, self.closed_since.is_none());
        if let Some(since) = &mut self.closed_since {
            account.slice.ledger.note_held(gpu, core::mem::replace(since, now), now);
        }
    }
}

fn apply(context: &mut Context, open: bool, time_slice: Option<u32>) -> Result<(), Failure> {
    let gate = if open { context.open() } else { context.close() };
    gate.and(context.set_time_slice(time_slice))
}
