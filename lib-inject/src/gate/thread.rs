//! The gate's thread: it carries out what the meter, the prober and the pacer decide.

use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::Ordering::Relaxed;

use gpuslice_region::{GpuPolicy, LogLevel, MAX_GPUS};

use super::context::{CardHandle, Channels, Context};
use super::pacer::{PERIOD_NS, Pacer, Span};
use super::prober::Prober;
use super::watcher::Watcher;
use super::{Gate, NO_CLOCK, denied, time_slice};
use crate::account::Account;
use crate::driver::ControlError;
use crate::sys::clock::wall;
use crate::{log, sys};

/// A control that fails this often in a row is taken as denied.
const MAX_FAILURES: u32 = 8;
/// After so many closings in a row have failed, which takes some seconds, nothing else can hold the cap.
const MAX_FAILED_CLOSINGS: u32 = 40;
const RETRY_NS: u64 = 20_000_000;

/// The thread's own state for one card, while the process has a context there.
#[derive(Default)]
struct Pacing {
    pacer: Pacer,
    prober: Prober,
    span: Option<Span>,
    closed_since: Option<u64>,
    failures: u32,
    failed_closings: u32,
}

impl Gate {
    /// `on_waking` runs with no lock held, and at least once for each new policy.
    pub fn run(&self, account: &Account, on_waking: impl Fn()) -> ! {
        let mut cards: [(Watcher, Pacing); MAX_GPUS] = Default::default();
        loop {
            // Before the policy, so that one published in between ends the sleep at once.
            let seen = account.region.sequence();
            let policy = account.region.policy();
            on_waking();
            let steps = cards.iter_mut().zip(&policy.gpus).enumerate();
            let steps =
                steps.filter_map(|(gpu, ((watcher, pacing), limits))| self.step(account, gpu, watcher, pacing, limits));
            // No step reaches further, unless the clock was set back meanwhile.
            let sleep = steps.min().map(|wake_at| wake_at.saturating_sub(wall()).min(8 * PERIOD_NS));
            account.region.policy_futex().wait(seen, sleep);
        }
    }

    /// Brings one card's contexts to where they should be now, and says when to look again.
    fn step(
        &self,
        account: &Account,
        gpu: usize,
        watcher: &mut Watcher,
        pacing: &mut Pacing,
        limits: &GpuPolicy,
    ) -> Option<u64> {
        let (ledger, is_capped) = (&account.region.ledger, limits.window.is_some());
        let mut all = self.contexts.lock();
        let (set_up_by, is_held) = (sys::now(), all.iter().any(|context| context.is_held));
        let here = all.iter_mut().filter(|context| context.card.gpu == gpu && !context.is_held);
        let (mut ready, new): (Vec<_>, Vec<_>) = here.partition(|context| context.ready_at <= set_up_by);
        let Some(card) = ready.iter().chain(&new).map(|context| context.card).next() else {
            watcher.tend(account, gpu, None, limits);
            let Pacing { mut pacer, failed_closings, .. } = core::mem::take(pacing);
            if is_held {
                // Being swapped out forgives no debt.
                pacer.count(wall(), 0.0);
                (pacing.pacer, pacing.failed_closings) = (pacer, failed_closings);
            }
            // A capped slice never depends on being woken for a new context.
            return is_capped.then(|| wall() + PERIOD_NS);
        };
        if is_capped && wall() == 0 {
            end_process(account, format_args!("{NO_CLOCK}"));
        }

        pacing.catch_up(account, watcher, card, &mut ready);
        if let Some((probe, (id, span))) = pacing.prober.take(wall()).zip(watcher.id.zip(pacing.span))
            && (probe.is_assumed || ready.iter_mut().any(|context| context.wants_card(account)))
        {
            ledger.note_wanted(id, probe.from, probe.to, |ns| span.part_of(ns));
        }
        watcher.tend(account, gpu, Some(card), limits);
        let span = Span::new(limits.window.map_or(0, |window| window.start_percent), watcher.meter.opening());
        if pacing.span.replace(span).is_none_or(Span::is_whole) != span.is_whole() {
            let state = if span.is_whole() { "within its budget" } else { "over its budget: the gate is at work" };
            account.region.log(LogLevel::Info, format_args!("on GPU {}, this slice is {state}", limits.nvml_index));
        }

        pacing.count(account, gpu, wall());
        let phase = pacing.pacer.phase(span);
        let time_slice = time_slice::per_context(limits.time_slice_us, ledger.contexts(gpu), !span.is_whole());
        let (mut gated, mut timed) = (Ok(()), Ok(()));
        for context in &mut ready {
            if phase.open && pacing.closed_since.is_some() && !ledger.shows_pending_work(gpu) {
                // A light tenant has work waiting only now, so only now can its channels prove that they show it.
                context.wants_card(account);
            }
            gated = gated.and(if phase.open { context.open() } else { context.close() });
            timed = timed.and(context.set_time_slice(time_slice));
        }
        // The controls' own time counts as the state before them.
        let now = wall();
        pacing.count(account, gpu, now);
        let any = |state| ready.iter().any(|context| context.state == state);
        // In doubt the time counts as taken, and the control is sent again.
        let unsure = any(Channels::Unsure);
        let closed_since = (any(Channels::Closed) && !unsure).then_some(now);
        if core::mem::replace(&mut pacing.closed_since, closed_since).is_none() && closed_since.is_some() {
            pacing.prober.window_ended(|| ready.iter_mut().any(|context| context.wants_card(account)));
        }
        if !phase.open {
            pacing.judge_closing(account, gated);
        }

        let retry = self.judge(account, pacing, gated.and(timed), phase.open && !span.is_whole()) || unsure;
        let wanted = is_capped || time_slice.is_some();
        let times = [
            phase.until,
            pacing.prober.schedule(span, watcher.id.and(watcher.meter.periods_per_probe()), now),
            watcher.id.map(|id| ledger.next_reading(id)),
            (retry && (wanted || unsure)).then_some(now + RETRY_NS),
            (wanted && !new.is_empty()).then_some(now + RETRY_NS),
        ];
        times.into_iter().flatten().min()
    }

    /// Counts failures, and says whether to try again soon.
    fn judge(
        &self,
        account: &Account,
        pacing: &mut Pacing,
        outcome: Result<(), ControlError>,
        in_window: bool,
    ) -> bool {
        let Err(failure) = outcome else {
            // Opening what is open sends nothing, and so proves nothing about closing.
            if !in_window {
                pacing.failures = 0;
            }
            return false;
        };
        pacing.failures = pacing.failures.saturating_add(1);
        if pacing.failures == MAX_FAILURES {
            let refused = denied(account, format_args!("a control that sharing its time needs ({failure})")).is_err();
            self.failed.store(refused, Relaxed);
        }
        pacing.failures < MAX_FAILURES
    }
}

impl Pacing {
    /// Counts what has happened to the channels since the last step.
    fn catch_up(&mut self, account: &Account, watcher: &mut Watcher, card: CardHandle, contexts: &mut [&mut Context]) {
        if let Some(opened) = contexts.iter_mut().filter_map(|context| context.forced_open_at.take()).min() {
            self.count(account, card.gpu, opened);
            self.closed_since = None;
        }
        // A stopped process queues nothing new, so it owes only what the card really did.
        let now = wall();
        if let Some(stall) = self.pacer.stall(now).filter(|_| self.closed_since.is_none()) {
            self.pacer.count(now, watcher.owed_for_stall(account, card, stall));
        }
    }

    fn count(&mut self, account: &Account, gpu: usize, now: u64) {
        self.pacer.count(now, self.closed_since.is_none().into());
        if let Some(since) = &mut self.closed_since {
            account.region.ledger.note_held(gpu, core::mem::replace(since, now), now);
        }
    }

    /// Launches pass no request, so a process whose channels cannot be closed can only be ended.
    fn judge_closing(&mut self, account: &Account, outcome: Result<(), ControlError>) {
        let Err(failure) = outcome else { return self.failed_closings = 0 };
        self.failed_closings = self.failed_closings.saturating_add(1);
        if self.failed_closings >= MAX_FAILED_CLOSINGS && !account.region.policy().allow_denied_controls {
            let cure = "set allow_denied_controls in gpuslice's config to run without";
            end_process(
                account,
                format_args!("the driver denies the control that a compute cap needs ({failure}); {cure}"),
            );
        }
    }
}

fn end_process(account: &Account, why: fmt::Arguments) -> ! {
    log::write(&account.region.policy(), LogLevel::Error, format_args!("ended this process: {why}"));
    sys::process::end()
}
