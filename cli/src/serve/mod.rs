//! The daemon. The guard, the reading of ledgers and each scrape have a thread of their own, so none holds up another.

mod http;
mod metrics;

use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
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

/// After this many seconds of that, the daemon ends, so that whatever runs it starts another.
const SILENT_SECONDS_TO_END: u32 = 120;

struct Daemon {
    config: Config,
    driver: Driver,
    last_look: Mutex<Look>,
    /// When it ended, and how.
    last_sweep: Mutex<(Instant, Result<()>)>,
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
    let starting = || Err(Error::Host("it is starting".into()));
    let last_sweep = Mutex::new((Instant::now(), starting()));
    let last_look = Mutex::new(Look { ended: Instant::now(), outcome: starting(), findings: Findings::default() });
    let daemon = Arc::new(Daemon { config, driver, last_look, last_sweep, scraping: Mutex::new(()) });
    http::listen(address, daemon.clone())?;
    let guard = match daemon.config.guard {
        Action::Off => "is off",
        Action::Report => "reports",
        Action::Kill => "kills",
    };
    eprintln!("gpuslice: serving http://{address}/metrics; the guard {guard}");
    let start = |name: &str, work: fn(&Daemon) -> !| {
        let daemon = daemon.clone();
        thread::Builder::new().name(name.into()).spawn(move || work(&daemon))
    };
    let workers = [start("watch", Daemon::watch)?, start("sweep", Daemon::keep_sweeping)?];
    let (asked, is_asked) = mpsc::channel();
    thread::Builder::new().name("signals".into()).spawn(move || asked.send(stop.wait()))?;

    // Seconds are counted, and not read off the clock, which also runs while this process is stopped.
    let mut silent_seconds = 0;
    while is_asked.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
        ensure!(!workers.iter().any(thread::JoinHandle::is_finished), "a thread of serve has failed; start it again");
        silent_seconds = if lock(&daemon.last_look).ended.elapsed() > LONGEST_SILENCE { silent_seconds + 1 } else { 0 };
        ensure!(silent_seconds < SILENT_SECONDS_TO_END, "the guard hangs; see whether nvidia-smi works");
    }
    Ok(())
}

impl Daemon {
    fn watch(&self) -> ! {
        let mut guard = Guard::new(&self.config);
        loop {
            let outcome = guard.look(&self.driver.nvml, &self.driver.survey.inventory.cards);
            let look = Look { ended: Instant::now(), outcome: outcome.clone(), findings: guard.findings.clone() };
            let before = std::mem::replace(&mut *lock(&self.last_look), look);
            log_if_new(&outcome, &before.outcome);
            thread::sleep(guard.pause());
        }
    }

    fn keep_sweeping(&self) -> ! {
        loop {
            let outcome = self.sweep();
            let (_, before) = std::mem::replace(&mut *lock(&self.last_sweep), (Instant::now(), outcome.clone()));
            log_if_new(&outcome, &before);
            thread::sleep(SWEEP_EVERY);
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
        let (swept, sweep) = lock(&self.last_sweep).clone();
        let look = lock(&self.last_look);
        match look.ended.elapsed() {
            silence if silence > LONGEST_SILENCE => {
                Err(Error::Host(format!("the last look was {} s ago; see whether nvidia-smi works", silence.as_secs())))
            }
            _ if swept.elapsed() > SWEEP_EVERY + LONGEST_SILENCE => Err(Error::Host(format!(
                "the ledgers were last read {} s ago; see whether a gpuslice command is stopped",
                swept.elapsed().as_secs()
            ))),
            _ => look.outcome.clone().and(sweep),
        }
    }

    fn metrics(&self) -> anyhow::Result<String> {
        let _turn = lock(&self.scraping);
        let snapshot = self.driver.snapshot(&self.config)?;
        let findings = (self.config.guard != Action::Off).then(|| lock(&self.last_look).findings.clone());
        Ok(metrics::Scrape { snapshot, findings, healthy: self.health().is_ok() }.into_text()?)
    }
}

fn log_if_new(outcome: &Result<()>, before: &Result<()>) {
    if let Err(error) = outcome
        && outcome != before
    {
        log!(Error, "{error}");
    }
}

/// No lock here guards anything that a panic could leave half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
