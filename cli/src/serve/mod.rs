//! The daemon. One thread watches, and each scrape is answered by a thread of its own, so neither holds up the other.

#![forbid(unsafe_code)]

mod http;
mod metrics;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gpuslice_node::config::Config;
use gpuslice_node::guard::{Action, Findings, Guard};
use gpuslice_node::state::Store;
use gpuslice_node::{Error, Result, events, log};
use nix::sys::signal::{SigSet, Signal};

use crate::snapshot::Driver;

/// How often the ledgers are read for out-of-memory events.
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// A watcher that has been silent for this long hangs, most likely in the driver.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

struct Daemon {
    config: Config,
    driver: Driver,
    last_look: Mutex<Look>,
    /// Scrapes take turns, so that many at once take no more memory than one.
    scraping: Mutex<()>,
}

#[derive(Clone)]
struct Look {
    ended: Instant,
    outcome: Result<()>,
    findings: Findings,
}

/// Returns when it is asked to stop.
pub fn run(config: Config, address: SocketAddr) -> anyhow::Result<()> {
    // Blocked before any thread starts. As a container's PID 1, it would otherwise ignore them.
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop.thread_block()?;

    let driver = Driver::open(&config)?;
    let outcome = Err(Error::Host("it is starting".into()));
    let last_look = Mutex::new(Look { ended: Instant::now(), outcome, findings: Findings::default() });
    let daemon = Arc::new(Daemon { config, driver, last_look, scraping: Mutex::new(()) });
    http::listen(address, daemon.clone())?;
    let guard = match daemon.config.guard {
        Action::Off => "is off",
        Action::Report => "reports",
        Action::Kill => "kills",
    };
    eprintln!("gpuslice: serving http://{address}/metrics; the guard {guard}");
    thread::Builder::new().name("watch".into()).spawn(move || daemon.watch())?;
    stop.wait()?;
    Ok(())
}

impl Daemon {
    fn watch(&self) -> ! {
        let (mut guard, mut next_sweep, mut swept) = (Guard::new(&self.config), Instant::now(), Ok(()));
        let mut last_outcome = Ok(());
        loop {
            let looked = guard.look(&self.driver.nvml, &self.driver.survey.inventory.cards);
            if Instant::now() >= next_sweep {
                (swept, next_sweep) = (self.sweep(), Instant::now() + SWEEP_EVERY);
            }
            let outcome = looked.and(swept.clone());
            if outcome != last_outcome
                && let Err(error) = &outcome
            {
                log!(Error, "{error}");
            }
            last_outcome = outcome.clone();
            *lock(&self.last_look) = Look { ended: Instant::now(), outcome, findings: guard.findings.clone() };
            thread::sleep(guard.pause());
        }
    }

    fn sweep(&self) -> Result<()> {
        let store = Store::new(&self.config);
        let slices = store.slices()?;
        events::note_refusals(store, &slices);
        let mut members = slices.iter().flat_map(|slice| &slice.members);
        if members.any(|member| !member.holder.is_visible()) {
            let fault =
                "the slices' processes cannot be seen from here; run gpuslice serve in the host's PID namespace";
            return Err(Error::Host(fault.into()));
        }
        Ok(())
    }

    fn health(&self) -> Result<()> {
        let look = lock(&self.last_look);
        match look.ended.elapsed() {
            silence if silence > LONGEST_SILENCE => {
                Err(Error::Host(format!("the last look was {} s ago; see whether nvidia-smi works", silence.as_secs())))
            }
            _ => look.outcome.clone(),
        }
    }

    fn metrics(&self) -> anyhow::Result<String> {
        let _turn = lock(&self.scraping);
        let snapshot = self.driver.snapshot(&self.config)?;
        let findings = (self.config.guard != Action::Off).then(|| lock(&self.last_look).findings.clone());
        Ok(metrics::Scrape { snapshot, findings, healthy: self.health().is_ok() }.into_text()?)
    }
}

/// No lock here guards anything that a panic could leave half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
