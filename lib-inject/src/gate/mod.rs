//! Sharing out the card's time, by acting on this process's own channels.
//!
//! A cap closes them for part of each period; a weight or a priority sets their time slice. The decisions are pure,
//! in `meter`, `pacer`, `prober` and `time_slice`. One thread carries them out. With no cap it sleeps until the policy
//! changes.

mod context;
mod meter;
mod pacer;
mod prober;
#[cfg(test)]
mod tests;
mod thread;
mod time_slice;
mod watcher;

use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use gpuslice_region::{LogLevel, MAX_GPUS};

use crate::account::{Account, Refused};
use crate::driver::{ObjectId, abi};
use crate::sys::{self, Mutex, clock};
pub use context::CardHandle;
use context::{Channels, Context};

const NO_CLOCK: &str = "a compute cap needs the system call clock_gettime; allow it in the container's seccomp profile";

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
    /// Has `spawn` start the gate's thread, unless that runs. It uses the program's allocator, so the caller holds no
    /// lock.
    pub fn start(&self, spawn: impl FnOnce() -> bool) {
        let mut started = self.started.lock();
        *started = *started || spawn();
    }

    /// Makes sure that a new context can be held to the slice's limits.
    pub fn admit(&self, account: &Account, card: CardHandle) -> Result<(), Refused> {
        if account.region.gpu(card.gpu).window.is_some() {
            if clock::wall() == 0 {
                account.region.error(format_args!("refused the GPU: {NO_CLOCK}"));
                return Err(Refused);
            }
            if let Err(failure) = card.try_gate() {
                denied(account, format_args!("the control that a compute cap needs ({failure})"))?;
            }
        }
        if !*self.started.lock() {
            account.region.error(format_args!("refused the GPU: cannot start the thread that shares out its time"));
            return Err(Refused);
        }
        account.set_contexts(card.gpu, self.counts.lock()[card.gpu])
    }

    /// A channel in a group that this process did not make: a client of an MPS server runs in the server's. Closing it
    /// would stall every other client. It is refused with no cap too, since a slice can be given one at any time.
    pub fn admit_foreign_channel(&self, account: &Account) -> Result<(), Refused> {
        if account.region.policy().allow_denied_controls {
            return Ok(());
        }
        account.region.error(format_args!(
            "refused the GPU: a client of an MPS server cannot be held to a share of the card's time; set \
             CUDA_MPS_PIPE_DIRECTORY=/dev/null to run without the server"
        ));
        Err(Refused)
    }

    pub fn add_context(&self, account: &Account, group: ObjectId, card: CardHandle) {
        let policy = account.region.gpu(card.gpu);
        if policy.window.is_some() || policy.time_slice_us.is_some() {
            account.sweep(card.gpu);
        }
        account.region.ledger.note_context_made();
        self.contexts.lock().push(Context::new(group, card, sys::now()));
        self.recount(account, card.gpu, |count| count + 1);
    }

    pub fn add_channel(&self, account: &Account, group: ObjectId, channel: u32, class: u32) {
        self.with(group, |context| {
            context.add_channel(channel);
            // It was seen on these. Channels of any other class must first show it.
            if class == abi::CLASS_HOPPER_CHANNEL {
                account.region.ledger.note_pending_work(context.card.gpu);
            }
        });
    }

    /// A context or a channel can run from now on. A short job must not be over before the gate's thread has heard of it.
    pub fn scheduled(&self, account: &Account, id: ObjectId) {
        let gpu = self.contexts.lock().iter_mut().find(|context| context.has(id)).map(|context| {
            context.scheduled(id);
            context.card.gpu
        });
        if gpu.is_some_and(|gpu| account.region.gpu(gpu).window.is_some()) {
            account.region.policy_futex().wake_all();
        }
    }

    /// Sets the slice's own time slice again, after the program has set another.
    pub fn restore_time_slice(&self, account: &Account, group: ObjectId) -> Result<(), Refused> {
        let outcome = self.with(group, |context| {
            let gpu = context.card.gpu;
            let us = time_slice::per_context(
                account.region.gpu(gpu).time_slice_us,
                account.region.ledger.contexts(gpu),
                false,
            );
            (context.ready_at, context.time_slice) = (0, None);
            // Again, for a thread that was about to sleep when the context was counted.
            wake_if_time_slices_change(account, gpu);
            context.set_time_slice(us)
        });
        match outcome {
            Some(Err(failure)) => denied(account, format_args!("the control that weights need ({failure})")),
            _ => Ok(()),
        }
    }

    /// Runs `free`. If it ends contexts or channels, `ids`, every context is opened first and the gate's thread waits.
    pub fn opened_for<E>(
        &self,
        account: &Account,
        ids: impl Iterator<Item = ObjectId>,
        free: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let ids: Vec<_> = ids.collect();
        if ids.is_empty() {
            return free();
        }
        let mut contexts = self.contexts.lock();
        // All of them: freeing a channel may wait for the card, and nothing can open the others meanwhile.
        for context in contexts.iter_mut().filter(|context| context.state != Channels::Open && !context.is_held) {
            context.forced_open_at.get_or_insert(clock::wall());
            let _ = context.open();
            // The gate's thread then closes what is left as soon as it gets the lock, and not a period later.
            account.region.policy_futex().wake_all();
        }
        free()?;
        // Here and not only in `remove`: between the two, the gate's thread would act on channels that are gone.
        contexts.iter_mut().for_each(|context| context.remove_channels(&ids));
        Ok(())
    }

    /// Leaves every context to the caller, who closes it: a cap must not open channels over memory that is missing.
    pub fn hold(&self) {
        self.contexts.lock().iter_mut().for_each(|context| context.is_held = true);
    }

    /// Takes the contexts back, once the caller has opened them.
    pub fn release(&self, account: &Account) {
        let mut has_work = false;
        for context in self.contexts.lock().iter_mut() {
            context.is_held = false;
            if context.state != Channels::Open {
                context.state = Channels::Unsure;
                context.forced_open_at.get_or_insert(clock::wall());
            }
            let limits = account.region.gpu(context.card.gpu);
            has_work |= context.state != Channels::Open || limits.window.is_some();
            has_work |= limits.time_slice_us.is_some() || context.time_slice.is_some();
        }
        if has_work {
            account.region.policy_futex().wake_all();
        }
    }

    /// Forgets a context or a channel that is gone.
    pub fn remove(&self, account: &Account, id: ObjectId) {
        let mut contexts = self.contexts.lock();
        let Some(index) = contexts.iter().position(|context| context.has(id)) else { return };
        if contexts[index].group == id {
            let gpu = contexts.swap_remove(index).card.gpu;
            self.recount(account, gpu, |count| count.saturating_sub(1));
        } else {
            contexts[index].remove_channels(&[id]);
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

    fn with<T>(&self, group: ObjectId, change: impl FnOnce(&mut Context) -> T) -> Option<T> {
        self.contexts.lock().iter_mut().find(|context| context.group == group).map(change)
    }

    fn recount(&self, account: &Account, gpu: usize, change: impl FnOnce(usize) -> usize) {
        let mut counts = self.counts.lock();
        counts[gpu] = change(counts[gpu]);
        // `admit` has taken the slot, so this cannot fail.
        let _ = account.set_contexts(gpu, counts[gpu]);
        wake_if_time_slices_change(account, gpu);
    }
}

/// Wakes the gate's thread in each process of the slice, unless a context more or less makes no difference to them.
fn wake_if_time_slices_change(account: &Account, gpu: usize) {
    let (of_slice, contexts) = (account.region.gpu(gpu).time_slice_us, account.region.ledger.contexts(gpu));
    let turn = |contexts| time_slice::per_context(of_slice, contexts, false);
    if turn(contexts.saturating_sub(1)) != turn(contexts + 1) {
        account.region.policy_futex().wake_all();
    }
}

/// The driver denies a control. That ends the process's use of the GPU, unless the config allows it.
fn denied(account: &Account, control: fmt::Arguments) -> Result<(), Refused> {
    if account.region.policy().allow_denied_controls {
        account.region.log(LogLevel::Info, format_args!("the driver denies {control}; going on without it"));
        return Ok(());
    }
    account.region.error(format_args!(
        "refused the GPU: the driver denies {control}; set allow_denied_controls in gpuslice's config to run without"
    ));
    Err(Refused)
}
