//! The CDI spec that this host should have, for `install` and `doctor`.

use std::path::Path;

use anyhow::{Result, ensure};
use gpuslice_engines::{Disk, Engine, Files, Setup};
use gpuslice_host::cdi;
use gpuslice_host::config::{self, Config};
use gpuslice_host::devices::DeviceCache;
use serde_json::Value;

/// From the driver that the engine's config finds.
pub fn spec(disk: &Disk, setup: &Setup) -> Result<Value> {
    ensure!(disk.is_own(), "a CDI spec is made from the running driver; run this on the host, with no --root");
    let file = disk.source(setup.config.as_deref().unwrap_or(config::DEFAULT_PATH).as_ref())?;
    let config = match (file.saved(), &setup.config) {
        (None, None) => Config::default(),
        (None, Some(path)) => anyhow::bail!("the host has no config file {path}; name another with --config"),
        (Some(_), _) => Config::parse(&file.text, &file.path)?,
    };
    let inventory = DeviceCache::fresh(config.paths())?.inventory;
    Ok(cdi::spec(&inventory, setup.hook.as_ref(), setup.config.as_deref().map(Path::new))?)
}

/// The hook and the config that the spec in `file` has, with today's driver and cards. `None` if there is no spec.
pub fn renewed(disk: &Disk, file: &Path) -> Result<Option<Setup>> {
    let Some(hook) = Engine::Cdi.editor().registered(disk, file)? else { return Ok(None) };
    let config = Engine::Cdi.registered_config(disk, file)?.map(|path| path.display().to_string());
    let setup = Setup { hook: hook.display().to_string(), config, ..Setup::default() };
    Ok(Some(Setup { cdi_spec: Some(spec(disk, &setup)?), ..setup }))
}

pub fn faults(disk: &Disk, file: &Path) -> Result<Option<String>> {
    let Some(setup) = renewed(disk, file)? else { return Ok(None) };
    let is_stale = !Engine::Cdi.install(disk, file, &setup)?.changes.is_empty();
    Ok(is_stale.then(|| format!("{} does not fit this host's driver and cards", file.display())))
}
