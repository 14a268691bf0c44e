//! The guard's thread.

use std::thread;

use gpuslice_host::config::{Config, GuardAction};
use gpuslice_host::daemon::dependants;
use gpuslice_host::daemon::roles::Role;
use gpuslice_host::snapshot::Driver;
use gpuslice_host::store::Store;
use gpuslice_model::Result;

use crate::guard::{self, Guard};
use crate::health::{ErrorLog, NVML, STATE};
use crate::shared::{Daemon, lock};

/// Opens the driver and guards the slices. It returns where there is nothing that it could do.
pub fn run(daemon: &Daemon) -> Result<()> {
    let config = &daemon.config;
    let waits_for = |what| lock(&daemon.look).waits_for(what);
    waits_for(NVML);
    let driver = Driver::open(config.paths())?;
    let Driver { nvml, cache } = daemon.driver.get_or_init(|| driver);
    let mut errors = ErrorLog::default();
    let usable = if config.guard == GuardAction::Off { Ok(()) } else { guard::check_driver(nvml) };
    if config.guard == GuardAction::Off || usable.is_err() {
        errors.note(&usable);
        lock(&daemon.look).ended(usable.clone());
        // An operator's daemon still has its metrics to serve, and a detached one may have been started as the arbiter.
        if !daemon.is_detached || usable.is_ok() {
            return Ok(());
        }
        while !is_needed(config)? {
            thread::sleep(guard::PAUSE);
        }
        return usable;
    }

    let (mut guard, mut acts) = (Guard::new(Store::new(&config.state_dir), config.guard), false);
    loop {
        waits_for(NVML);
        let readings = guard.read(nvml, &cache.inventory.cards);
        waits_for(STATE);
        let settled = *lock(&daemon.settled);
        let judged = guard.judge(readings, settled, acts);
        // Slices start once the role is taken, so that comes after a look: they are watched from their first byte.
        let has_role = daemon.take_role(Role::Guard, Role::Operator);
        let acted = std::mem::replace(&mut acts, has_role == Ok(true));
        if acts && !acted {
            guard.start_afresh();
        }
        let outcome = judged.and(has_role.map(drop));
        errors.note(&outcome);
        lock(&daemon.findings).clone_from(&guard.findings);
        lock(&daemon.look).ended(outcome);
        thread::sleep(guard.pause());
    }
}

/// Whether a slice may not run without the guard.
fn is_needed(config: &Config) -> Result<bool> {
    let slices = Store::new(&config.state_dir).recorded()?;
    Ok(dependants(config.guard, &slices).count() > dependants(GuardAction::Off, &slices).count())
}
