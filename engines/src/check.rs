//! Has an engine's own program read its config, as it would at its next start.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpuslice_host::runtime::which;
use gpuslice_model::{Context, Error, Result};

use crate::{Disk, Engine, containerd, generated};

/// Gives the program that accepts `config`, or `None` where there is none to ask. An error is its objection.
pub fn check(engine: Engine, disk: &Disk, config: &Path) -> Result<Option<PathBuf>> {
    let Some(program) = engine.program().filter(|_| disk.is_own()).and_then(|name| which(name.as_ref())) else {
        return Ok(None);
    };
    let outcome = match engine {
        // Docker 20.10 lacks the flag.
        Engine::Docker if run(&program, &["--help".as_ref()]).is_ok_and(|help| help.contains("--validate")) => {
            run(&program, &["--validate".as_ref(), "--config-file".as_ref(), config.as_ref()]).map(drop)
        }
        Engine::Containerd if !matches!(generated::k0s_config_of(disk, config), Ok(Some(_))) => {
            run(&program, &["--config".as_ref(), config.as_ref(), "config".as_ref(), "dump".as_ref()])
                .and_then(|dump| containerd::check_dump(&dump))
        }
        _ => return Ok(None),
    };
    let (name, file) = (program.display(), config.display());
    outcome.map_err(|why| {
        why.within(format_args!("{name} objects to {file}"))
            .with_cure("mend that, or if another program reads this file, put its folder first in PATH")
    })?;
    Ok(Some(program))
}

/// What the program prints, or else its last words.
fn run(program: &Path, arguments: &[&OsStr]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().context(|| "it cannot be run")?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    let last = errors.lines().map(str::trim).rfind(|line| !line.is_empty());
    Err(Error::host(last.map_or_else(|| format!("it ended with {}", output.status), String::from)))
}
