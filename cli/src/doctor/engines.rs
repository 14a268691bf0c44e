//! Each engine's config, as it is on disk.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use gpuslice_host::runtime::which;
use gpuslice_model::Error;

use super::{Finding, Status, output_of};
use crate::cdi;
use gpuslice_engines::{Disk, Engine};

/// The engines that the host has. It may well use gpuslice with only one: every Docker host has a containerd too.
pub fn all() -> Result<Vec<Finding>> {
    let disk = Disk::new(Path::new("/"))?;
    let mut findings = Vec::new();
    let mut unused = Vec::new();
    for &engine in Engine::value_variants() {
        let is_installed = engine.program().is_some_and(|name| which(name.as_ref()).is_some());
        match check(engine, &disk, None) {
            Ok(Some(found)) => findings.extend(found),
            Ok(None) if is_installed => unused.push(engine),
            Err(error) if is_installed || engine == Engine::Cdi => findings.push(unreadable(engine, &error)),
            _ => {}
        }
    }
    let status = if findings.is_empty() { Status::Warning } else { Status::Skipped };
    findings.extend(unused.into_iter().map(|engine| Finding { status, ..not_set_up(engine, None) }));
    if findings.is_empty() {
        findings.push(Finding::skipped("engines", "none is installed; `gpuslice run` needs none"));
    }
    Ok(findings)
}

pub fn one(engine: Engine, config: Option<&Path>) -> Result<Vec<Finding>> {
    let config = config.map(std::path::absolute).transpose()?;
    Ok(match check(engine, &Disk::new(Path::new("/"))?, config.as_deref()) {
        Ok(found) => found.unwrap_or_else(|| vec![not_set_up(engine, config.as_deref())]),
        Err(error) => vec![unreadable(engine, &error)],
    })
}

/// `None` when the engine's config does not name gpuslice.
fn check(engine: Engine, disk: &Disk, named_config: Option<&Path>) -> Result<Option<Vec<Finding>>> {
    let config = named_config.map_or_else(|| engine.default_config(disk), |path| Ok(path.to_owned()))?;
    let Some(program) = engine.editor().registered(disk, &config)? else { return Ok(None) };
    let mut faults = engine.editor().faults(disk, &config)?;
    if engine == Engine::Cdi {
        faults.extend(cdi::faults(disk, &config)?);
    }
    match which(&program) {
        None => {
            faults.push(format!("{} names {}, which is missing or cannot be run", config.display(), program.display()))
        }
        Some(program) => faults.extend(output_of(Command::new(program).arg("--version")).err()),
    }
    if faults.is_empty() {
        // Installing again would not mend these.
        if named_config.is_none()
            && let Err(error) = engine.check_is_used(disk, &config)
        {
            return Ok(Some(vec![Finding { status: Status::Warning, ..unreadable(engine, &error) }]));
        }
        if let Err(objection) = gpuslice_engines::check(engine, disk, &config) {
            return Ok(Some(vec![unreadable(engine, &objection.into())]));
        }
        return Ok(Some(vec![Finding::ok(engine, format!("{} names {}", config.display(), program.display()))]));
    }
    Ok(Some(faults.into_iter().map(|fault| Finding::fault(engine, fault, cure(engine, named_config))).collect()))
}

fn not_set_up(engine: Engine, config: Option<&Path>) -> Finding {
    Finding::fault(engine, "it is not set up to use gpuslice", cure(engine, config))
}

fn unreadable(engine: Engine, error: &anyhow::Error) -> Finding {
    let error = error.downcast_ref::<Error>().cloned().unwrap_or_else(|| Error::host(format!("{error:#}")));
    Finding::from_error(engine, &error, "mend the engine's config")
}

fn cure(engine: Engine, config: Option<&Path>) -> String {
    let flag = config.map(|config| format!(" --engine-config {}", config.display())).unwrap_or_default();
    let reload = engine.reload().map(|command| format!(", then {command}")).unwrap_or_default();
    format!("gpuslice install {engine}{flag}{reload}")
}
