//! A frozen borrower cannot leave the card when others need the room, so it leaves before it is paused.
//!
//! Neither verb fails because of that: an engine also pauses a container to copy from it, and resumes it to stop it.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};

use gpuslice_host::admission::suspension;
use gpuslice_host::config::Config;
use gpuslice_host::events::{Event, Kind};
use gpuslice_host::process;
use gpuslice_host::store::Store;
use gpuslice_model::slice::{Container, Member, Slice};
use gpuslice_model::{Context, Error, Result};

use crate::next::exec;

pub fn pause(config: &Config, runtime: &Path, container: &Container, arguments: &[OsString]) -> Result<ExitCode> {
    let store = Store::new(&config.state_dir);
    let Some((slice, member)) = suspension::borrower(store, container) else { return Err(exec(runtime, arguments)) };
    if !member.paused
        && let Err(why) = suspension::before_pause(config.paths(), &slice, &member)
    {
        warn(store, &slice, why.within("pause"));
    }
    let status = Command::new(runtime).args(arguments).status();
    if !member.paused && !status.as_ref().is_ok_and(|status| status.success()) {
        let_go(store, &slice, &member);
    }
    let status = status.context(|| format!("cannot run {}", runtime.display()))?;
    Ok(process::shell_status(status).map_or(ExitCode::FAILURE, ExitCode::from))
}

pub fn resume(config: &Config, runtime: &Path, container: &Container, arguments: &[OsString]) -> Result<ExitCode> {
    let store = Store::new(&config.state_dir);
    if let Some((slice, member)) = suspension::borrower(store, container).filter(|(_, member)| member.paused) {
        let_go(store, &slice, &member);
    }
    Err(exec(runtime, arguments))
}

fn let_go(store: Store, slice: &Slice, member: &Member) {
    if let Err(why) = suspension::after_pause(store, slice, member) {
        warn(store, slice, why.within("the slice stays suspended until `gpuslice resume`"));
    }
}

/// Engines lose a runtime's stderr.
fn warn(store: Store, slice: &Slice, why: Error) {
    log::warn!("{}: {why}", slice.id);
    Event::of(slice, Kind::Refused, &why.to_string()).record(store.root);
}
