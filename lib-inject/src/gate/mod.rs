//! Sharing out the card's time, by acting on this process's own channels.
//!
//! A cap closes them for part of each period; a weight or a priority sets their time slice. The decisions are pure,
//! in `meter`, `pacer` and `turn`. One thread carries them out, and with no cap it sleeps until the policy changes.

mod context;
mod meter;
mod pacer;
#[cfg(test)]
mod tests;
mod thread;
mod turn;
mod watcher;

use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use gpuslice_region::{GpuPolicy, LogLevel, MAX_GPUS};

use crate::account::{Account, Refused};
use crate::driver::Name;
use crate::sys::{self, Mutex};
pub use context::Place;
use context::{Channels, Context};
use meter::Meter;

const EVERYONE: u32 = i32::MAX.cast_unsigned();

#[derive(Default)]
pub struct Gate {
    /// Held while a control is sent, and while a channel is freed.
    contexts: Mutex<Vec<Context>>,
    /// The same contexts' count on each card, for callers that must not wait for a control.
    counts: Mutex<[usize; MAX_GPUS]>,
    started: Mutex<bool>,
    failed: AtomicBool,
}

impl Gate {
    /// Has `spawn` start the gate's thread, unless that runs. It uses the program's allocator, so the caller holds no lock.
    pub fn start(&self, spawn: impl FnOnce() -> bool) {
        let mut started = self.started.lock();
        *started = *started || spawn();
    }

    /// Makes sure that a new context can be held to the slice's limits.
    pub fn admit(&self, account: &Account, place: Place) -> Result<(), Refused> {
        if account.slice.gpu(place.gpu).window.is_some()
            && let Err(failure) = place.try_gate()
        {
            denied(account, format_args!("the control that a compute cap needs ({failure})"))?;
        }
        if !*self.started.lock() {
            account.slice.error(format_args!("refused the GPU: cannot start the thread that shares out its time"));
            return Err(Refused);
        }
        account.set_contexts(place.gpu, self.counts.lock()[place.gpu])
    }

    pub fn add_context(&self, account: &Account, group: Name, place: Place) {
        let (ledger, gpu, now) = (&account.slice.ledger, place.gpu, sys::now());
        let policy = account.slice.gpu(gpu);
        if policy.window.is_some() || policy.time_slice_us.is_some() {
            account.sweep(gpu);
        }
        if ledger.contexts(gpu) == 0 {
            let mut meter = Meter::from_words(ledger.meter(gpu));
            meter.resume(cap(&policy), now);
            ledger.set_meter(gpu, meter.to_words(), None);
        }
        self.contexts.lock().push(Context::new(group, place, now));
        self.recount(account, gpu, |count| count + 1);
    }

    pub fn add_channel(&self, group: Name, channel: u32) {
        self.with(group, |context| context.channels.push(channel));
    }

    pub fn scheduled(&self, group: Name) {
        self.with(group, |context| context.ready_at = 0);
    }

    /// Sets the slice's own time slice again, after the program has set another.
    pub fn restore_time_slice(&self, account: &Account, group: Name) -> Result<(), Refused> {
        let outcome = self.with(group, |context| {
            let gpu = context.place.gpu;
            let us = turn::time_slice(account.slice.gpu(gpu).time_slice_us, account.slice.ledger.contexts(gpu), false);
            (context.ready_at, context.time_slice) = (0, None);
            // Again, for a thread that was about to sleep when the context was counted.
            ring_if_turns_change(account, gpu);
            context.set_time_slice(us)
        });
        match outcome {
            Some(Err(failure)) => denied(account, format_args!("the control that weights need ({failure})")),
            _ => Ok(()),
        }
    }

    /// Runs `free`. If it ends contexts or channels, `names`, every context is opened first and the gate's thread waits.
    pub fn opened_for<E>(
        &self,
        account: &Account,
        names: impl Iterator<Item = Name>,
        free: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let names: Vec<_> = names.collect();
        if names.is_empty() {
            return free();
        }
        let mut contexts = self.contexts.lock();
        // All of them: freeing a channel may wait for the card, and nothing can open the others meanwhile.
        for context in contexts.iter_mut().filter(|context| context.state != Channels::Open) {
            context.forced_open_at.get_or_insert(sys::now());
            let _ = context.open();
            // The gate's thread then closes what is left as soon as it gets the lock, and not a period later.
            account.slice.bell().wake(EVERYONE);
        }
        free()?;
        // Here and not only in `remove`: between the two, the gate's thread would act on channels that are gone.
        for context in contexts.iter_mut() {
            let group = context.group;
            context.channels.retain(|&channel| !names.contains(&group.sibling(channel)));
        }
        Ok(())
    }

    /// Forgets a context or a channel that is gone.
    pub fn remove(&self, account: &Account, name: Name) {
        let mut contexts = self.contexts.lock();
        let Some(index) = contexts.iter().position(|context| context.has(name)) else { return };
        if contexts[index].group == name {
            let gpu = contexts.swap_remove(index).place.gpu;
            self.recount(account, gpu, |count| count.saturating_sub(1));
        } else {
            contexts[index].channels.retain(|&channel| channel != name.handle);
        }
    }

    pub fn leave(&self, account: &Account) {
        for gpu in self.cards() {
            self.recount(account, gpu, |_| 0);
        }
    }

    /// The cards on which this process has a context.
    pub fn cards(&self) -> impl Iterator<Item = usize> + use<> {
        let counts = *self.counts.lock();
        (0..MAX_GPUS).filter(move |&gpu| counts[gpu] > 0)
    }

    /// The driver has stopped obeying the gate, so the process gets nothing more from the card.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    fn with<T>(&self, group: Name, change: impl FnOnce(&mut Context) -> T) -> Option<T> {
        self.contexts.lock().iter_mut().find(|context| context.group == group).map(change)
    }

    fn recount(&self, account: &Account, gpu: usize, change: impl FnOnce(usize) -> usize) {
        let mut counts = self.counts.lock();
        counts[gpu] = change(counts[gpu]);
        // `admit` has taken the slot, so this cannot fail.
        let _ = account.set_contexts(gpu, counts[gpu]);
        ring_if_turns_change(account, gpu);
    }
}

/// Wakes the gate's thread in each process of the slice, unless a context more or less makes no difference to them.
fn ring_if_turns_change(account: &Account, gpu: usize) {
    let (of_slice, contexts) = (account.slice.gpu(gpu).time_slice_us, account.slice.ledger.contexts(gpu));
    let turn = |contexts| turn::time_slice(of_slice, contexts, false);
    if turn(contexts.saturating_sub(1)) != turn(contexts + 1) {
        account.slice.bell().wake(EVERYONE);
    }
}

fn cap(policy: &GpuPolicy) -> f64 {
    policy.window.map_or(1.0, |window| share(window.length_percent))
}

fn share(percent: u8) -> f64 {
    f64::from(percent) / 100.0
}

/// The driver denies a control. That ends the process's use of the GPU, unless the config allows it.
fn denied(account: &Account, control: fmt::Arguments) -> Result<(), Refused> {
    if account.slice.policy().allow_denied_controls {
        account.slice.log(LogLevel::Info, format_args!("the driver denies {control}; going on without it"));
        return Ok(());
    }
    account.slice.error(format_args!(
        "refused the GPU: the driver denies {control}; set allow_denied_controls in gpuslice's config to run without"
    ));
    Err(Refused)
}
