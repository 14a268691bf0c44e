//! What the daemon's threads share.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::bail;
use gpuslice_host::config::{Config, GuardAction};
use gpuslice_host::snapshot::Driver;
use gpuslice_host::store::Store;
use gpuslice_model::Result;

use crate::guard::Findings;
use crate::health::{self, Health};
use crate::metrics;

pub struct Daemon {
    pub config: Config,
    /// A slice started it.
    pub is_detached: bool,
    /// The guard's thread opens it, so that /healthz answers if that hangs.
    pub driver: OnceLock<Driver>,
    pub look: Mutex<Health>,
    pub findings: Mutex<Findings>,
    pub sweep: Mutex<Health>,
    /// Scrapes take turns, so that many at once take no more memory than one.
    pub scraping: Arc<tokio::sync::Mutex<()>>,
}

impl Daemon {
    pub fn health(&self) -> Result<()> {
        let (look, sweep) = (lock(&self.look), lock(&self.sweep));
        look.check_progress().and(sweep.check_progress()).and(look.last_outcome()).and(sweep.last_outcome())
    }

    pub fn metrics(&self) -> anyhow::Result<String> {
        let Some(driver) = self.driver.get() else { bail!("it is starting, and waits for {}", health::NVML) };
        let snapshot = driver.snapshot(Store::new(&self.config.state_dir), &self.config.terms())?;
        let findings = (self.config.guard != GuardAction::Off).then(|| lock(&self.findings).clone());
        Ok(metrics::Scrape { snapshot, findings, healthy: self.health().is_ok() }.into_text()?)
    }
}

/// No lock here guards anything that a panic could leave half made.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
