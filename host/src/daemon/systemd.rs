//! Starts the daemon's systemd unit, where that serves the same state folder.

use std::fs;
use std::io::{ErrorKind, read_to_string};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use gpuslice_model::units::HostPid;

use crate::config::{Config, DEFAULT_PATH, PATH_VARIABLE, Paths};
use crate::{process, runtime};

const UNIT: &str = "gpuslice.service";
/// It is there while systemd is the host's init: see sd_booted(3).
const BOOTED: &str = "/run/systemd/system";
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Whether systemd has been asked to start a daemon for this state folder.
pub fn start(paths: Paths) -> bool {
    let real = |folder: &Path| folder.canonicalize().ok();
    Path::new(BOOTED).is_dir()
        && units_config().is_some_and(|its| real(&its.state_dir) == real(paths.state_dir))
        // At boot the engine's own job may come first in systemd's queue.
        && systemctl(&["start", "--no-block", UNIT]).is_some()
}

/// Whether the process is the unit's.
pub fn runs(pid: HostPid) -> bool {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    cgroups.lines().any(|line| line.rsplit('/').next() == Some(UNIT))
}

fn units_config() -> Option<Config> {
    let shown = systemctl(&["show", "--property=LoadState,Environment,EnvironmentFiles", UNIT])?;
    let path = config_path(&shown, |file| fs::read_to_string(file).unwrap_or_default())?;
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound && path == Path::new(DEFAULT_PATH) => Some(Config::default()),
        text => Config::parse(&text.ok()?, &path).ok(),
    }
}

/// The config file that the unit would read. `None` if there is no unit, or it is masked.
fn config_path(shown: &str, read: impl Fn(&str) -> String) -> Option<PathBuf> {
    let values = |name: &'static str| shown.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix('='));
    values("LoadState").find(|&state| state == "loaded")?;
    // Such a line is `PATH (ignore_errors=yes)`. What the files set overrides `Environment`.
    let files = values("EnvironmentFiles").map(|line| read(line.rsplit_once(" (").map_or(line, |(path, _)| path)));
    let texts: Vec<String> = values("Environment").map(String::from).chain(files).collect();
    let words = texts.iter().flat_map(|text| text.lines()).filter_map(shlex::split).flatten();
    let named =
        words.filter_map(|word| Some(word.strip_prefix(PATH_VARIABLE)?.strip_prefix('=')?.to_owned())).next_back();
    Some(named.filter(|path| !path.is_empty()).map_or(DEFAULT_PATH.into(), |path| Path::new("/").join(path)))
}

/// What it printed, if it succeeded in time.
fn systemctl(arguments: &[&str]) -> Option<String> {
    let mut command = Command::new(runtime::which("systemctl".as_ref())?);
    let mut child =
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let status = process::wait_within(&mut child, ANSWER_WITHIN);
    let _ = child.kill();
    status.filter(|status| status.success())?;
    read_to_string(child.stdout?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_units_config_is_named_by_its_files_then_its_variables_and_is_else_the_usual_one() {
        let path = |variables: &str, file: &str| {
            let shown =
                format!("Environment={variables}\nEnvironmentFiles=/a b (ignore_errors=yes)\nLoadState=loaded\n");
            config_path(&shown, |name| if name == "/a b" { file.into() } else { String::new() }).unwrap()
        };
        assert_eq!(path("", "# GPUSLICE_CONFIG=/no\n"), Path::new(DEFAULT_PATH));
        assert_eq!(path("A=1 \"GPUSLICE_CONFIG=/x y\"", ""), Path::new("/x y"));
        assert_eq!(path("GPUSLICE_CONFIG=/x", "GPUSLICE_CONFIG=\"/z\"\n"), Path::new("/z"));
    }

    #[test]
    fn a_unit_that_is_missing_or_masked_has_none() {
        for state in ["not-found", "masked"] {
            assert_eq!(config_path(&format!("LoadState={state}\n"), |_| String::new()), None);
        }
    }
}
