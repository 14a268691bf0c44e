//! How each of the daemon's threads is doing: what it waits for, and how its last round went.

use std::time::{Duration, Instant};

use gpuslice_model::{Error, Result};

pub const NVML: &str = "NVML; see whether nvidia-smi works";
pub const STATE: &str = "the state folder; see whether a gpuslice command is stopped";
/// A step that has lasted this long hangs.
const LONGEST_STEP: Duration = Duration::from_secs(10);
const REPEAT_ERROR_AFTER: Duration = Duration::from_secs(600);

pub struct Health {
    name: &'static str,
    /// What it waits for, and since when. `None` between two rounds.
    step: Option<(&'static str, Instant)>,
    /// `None` until its first round has ended.
    outcome: Option<Result<()>>,
}

impl Health {
    pub fn new(name: &'static str) -> Self {
        Self { name, step: None, outcome: None }
    }

    pub fn waits_for(&mut self, what: &'static str) {
        self.step = Some((what, Instant::now()));
    }

    pub fn ended(&mut self, outcome: Result<()>) {
        (self.step, self.outcome) = (None, Some(outcome));
    }

    pub fn check_progress(&self) -> Result<()> {
        match self.step {
            Some((what, since)) if since.elapsed() > LONGEST_STEP => {
                Err(Error::host(format!("{} has waited over {LONGEST_STEP:?} for {what}", self.name)))
            }
            _ => Ok(()),
        }
    }

    pub fn last_outcome(&self) -> Result<()> {
        self.outcome.clone().unwrap_or_else(|| Err(Error::host("it is starting")))
    }
}

/// Logs an error when it is new, and seldom after that, however often it comes and goes.
#[derive(Default)]
pub struct ErrorLog {
    recent: Vec<(Error, Instant)>,
}

impl ErrorLog {
    pub fn note<T>(&mut self, outcome: &Result<T>) {
        let Err(error) = outcome else { return };
        self.recent.retain(|(_, logged)| logged.elapsed() < REPEAT_ERROR_AFTER);
        if !self.recent.iter().any(|(recent, _)| recent == error) {
            log::error!("{error}");
            self.recent.push((error.clone(), Instant::now()));
        }
    }
}
