//! The daemon. The guard, the reading of ledgers, HTTP and a scrape each have a thread, so none holds up another.

mod connections;
mod health;
mod http;
mod isolation;
mod metrics;
pub mod supervisor;
mod watch;

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail};
use connections::Server;
use gpuslice_node::config::Config;
use gpuslice_node::driver::Survey;
use gpuslice_node::guard::{Action, Findings};
use gpuslice_node::state::Store;
use gpuslice_node::{Error, Result, admission, events};
use health::{ErrorLog, Health};
use nix::sys::signal::{SigSet, Signal};

use crate::snapshot::Driver;

/// How often the ledgers are read for out-of-memory events.
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// When the guard has hung for this many seconds, the daemon ends, so that whatever runs it starts another.
const HUNG_SECONDS_TO_END: u32 = 120;

struct Daemon {
    config: Config,
    /// A slice started it.
    is_detached: bool,
    /// The guard's thread opens it, so that /healthz answers if that hangs.
    driver: OnceLock<Driver>,
    look: Mutex<Health>,
    findings: Mutex<Findings>,
    sweep: Mutex<Health>,
    /// Scrapes take turns, so that many at once take no more memory than one.
    scraping: Arc<tokio::sync::Mutex<()>>,
}

/// Returns when it is asked to stop. With no address it is a detached daemon. `each_second` runs on the main thread.
pub fn run(
    config: Config,
    address: Option<SocketAddr>,
    each_second: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (end, ending) = mpsc::channel();
    end_on_signal(end.clone())?;
    let daemon = Arc::new(Daemon {
        config,
        is_detached: address.is_none(),
        driver: OnceLock::new(),
        look: Mutex::new(Health::new("the guard")),
        findings: Mutex::default(),
        sweep: Mutex::new(Health::new("the reader of the ledgers")),
        scraping: Arc::default(),
    });
    if let Some(address) = address {
        let server = Server::bind(address)?;
        let guard = match daemon.config.guard {
            Action::Off => "is off",
            Action::Report => "reports",
            Action::Kill => "kills",
        };
        eprintln!("gpuslice: serving http://{address}/metrics; the guard {guard}");
        daemon.start("http", &end, |daemon| {
            server.run(daemon);
            Ok(())
        })?;
    }
    daemon.start("watch", &end, |daemon| watch::run(daemon))?;
    daemon.start("sweep", &end, |daemon| daemon.keep_sweeping())?;

    // Seconds are counted, and not read off the clock, which also runs while this process is stopped.
    let (mut hung_seconds, mut errors) = (0, ErrorLog::default());
    loop {
        match ending.recv_timeout(Duration::from_secs(1)) {
            Err(RecvTimeoutError::Timeout) => each_second()?,
            outcome => return Ok(outcome??),
        }
        let progress = lock(&daemon.look).check_progress();
        errors.note(&progress);
        hung_seconds = if progress.is_err() { hung_seconds + 1 } else { 0 };
        if hung_seconds == HUNG_SECONDS_TO_END {
            return progress.context("giving up");
        }
    }
}

/// Call it before any thread starts, so that all of them block the signals. As a container's PID 1, this process would
/// otherwise ignore them.
fn end_on_signal(end: Sender<Result<()>>) -> anyhow::Result<()> {
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop.thread_block()?;
    thread::Builder::new().name("signals".into()).spawn(move || stop.wait().map(|_| end.send(Ok(()))))?;
    Ok(())
}

impl Daemon {
    /// A thread that fails ends the daemon.
    fn start(
        self: &Arc<Self>,
        name: &str,
        end: &Sender<Result<()>>,
        work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let (daemon, end) = (self.clone(), end.clone());
        thread::Builder::new().name(name.into()).spawn(move || {
            let panicked = |_| Err(Error::host("a thread of serve has failed").with_cure("start it again"));
            if let Err(error) = catch_unwind(AssertUnwindSafe(|| work(&daemon))).unwrap_or_else(panicked) {
                let _ = end.send(Err(error));
            }
        })?;
        Ok(())
    }

    fn keep_sweeping(&self) -> ! {
        let mut errors = ErrorLog::default();
        loop {
            lock(&self.sweep).waits_for(health::STATE);
            let outcome = self.sweep();
            errors.note(&outcome);
            lock(&self.sweep).ended(outcome);
            thread::sleep(SWEEP_EVERY);
        }
    }

    fn sweep(&self) -> Result<()> {
        let store = Store::new(&self.config);
        store.check_locks()?;
        let slices = store.slices()?;
        events::note_refusals(store, &slices);
        let mut members = slices.iter().flat_map(|slice| &slice.members);
        if members.any(|member| !member.holder.is_visible()) {
            let fault = Error::host("the slices' processes cannot be seen from here");
            return Err(fault.with_cure("run gpuslice serve in the host's PID namespace"));
        }
        // The limit of a slice with no `memory` follows what programs outside any slice hold.
        if slices.iter().flat_map(|slice| &slice.gpus).any(|gpu| gpu.memory.is_none()) {
            lock(&self.sweep).waits_for(health::NVML);
            let survey = Survey::fresh(&self.config)?;
            lock(&self.sweep).waits_for(health::STATE);
            admission::follow(&self.config, &survey)?;
        }
        Ok(())
    }

    fn health(&self) -> Result<()> {
        let (look, sweep) = (lock(&self.look), lock(&self.sweep));
        look.check_progress().and(sweep.check_progress()).and(look.last_outcome()).and(sweep.last_outcome())
    }

    fn metrics(&self) -> anyhow::Result<String> {
        let Some(driver) = self.driver.get() else { bail!("it is starting, and waits for {}", health::NVML) };
        let snapshot = driver.snapshot(&self.config)?;
        let findings = (self.config.guard != Action::Off).then(|| lock(&self.findings).clone());
        Ok(metrics::Scrape { snapshot, findings, healthy: self.health().is_ok() }.into_text()?)
    }
}

/// No lock here guards anything that a panic could leave half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
