//! The guard's thread.

use std::thread;

use gpuslice_node::Result;
use gpuslice_node::config::Config;
use gpuslice_node::daemon::roles::{Role, Roles};
use gpuslice_node::guard::{self, Action, Guard};

use super::health::{ErrorLog, NVML, STATE};
use super::{Daemon, lock};
use crate::snapshot::Driver;

/// Opens the driver and guards the slices. It returns at once where there is nothing that it could do.
pub fn run(daemon: &Daemon) -> Result<()> {
    let config = &daemon.config;
    let waits_for = |what| lock(&daemon.look).waits_for(what);
    waits_for(NVML);
    let driver = Driver::open(config)?;
    let Driver { nvml, survey } = daemon.driver.get_or_init(|| driver);
    let mut errors = ErrorLog::default();
    let usable = if config.guard == Action::Off { Ok(()) } else { guard::check_driver(nvml) };
    if config.guard == Action::Off || usable.is_err() {
        errors.note(&usable);
        lock(&daemon.look).ended(usable.clone());
        // An operator's daemon still has its metrics to serve.
        return if daemon.is_detached { usable } else { Ok(()) };
    }

    let (mut guard, mut roles, mut acts) = (Guard::new(config), None, false);
    loop {
        waits_for(NVML);
        let readings = guard.read(nvml, &survey.inventory.cards);
        waits_for(STATE);
        let judged = guard.judge(readings, acts);
        // Slices start once the role is taken, so that comes after a look: they are watched from their first byte.
        let has_role = take_role(config, &mut roles, daemon.is_detached);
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

/// Whether this guard is the one that acts. A detached one gives way to an operator's, whose flags and metrics count.
fn take_role(config: &Config, roles: &mut Option<Roles>, is_detached: bool) -> Result<bool> {
    roles.take_if(|roles| !roles.is_current());
    let roles = match roles {
        Some(roles) => roles,
        None if config.state_dir.exists() => roles.insert(Roles::open(config)?),
        None => return Ok(false),
    };
    let is_first = if is_detached { roles.holder(Role::Operator)?.is_none() } else { roles.take(Role::Operator)? };
    if is_first { roles.take(Role::Guard) } else { roles.leave(Role::Guard).map(|()| false) }
}
