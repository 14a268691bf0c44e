//! The runc-compatible runtime that adds a GPU slice to a bundle, and hands every call to the next runtime.
//!
//! What the shim and the hook assume of a runtime was read in runc 1.5.0-rc.1, crun 1.29.1 and containerd:
//!
//! - The flags that take a value are those in `command_line`: runc's `{main,create,run,restore}.go`, and crun's
//!   `src/{crun,create,run,restore}.c`.
//! - `createRuntime` runs after the spec's mounts, and before the root is changed or made read-only: crun's
//!   `libcrun_set_mounts` and `can_use_open_tree_namespace`.
//! - A hook's state has `pid` and `bundle`, and the status `stopped` only at `poststop`: crun's `do_hooks`.
//! - Two conditions on one argument make a seccomp rule into one for each, a rule with the default action is dropped, no
//!   `flags` means `SPEC_ALLOW`, and runc 1.1 refuses any: runc's `libcontainer/seccomp/seccomp_linux.go` and `SetupSeccomp`,
//!   and crun's `src/libcrun/seccomp.c`.
//! - A device rule in the spec reaches systemd: `devices/systemd.go` of runc's cgroups module.
//! - The engine shows the last error in the `--log` file: containerd's `getLastRuntimeError`.
//! - A pod is named by `io.kubernetes.cri.*`: containerd's `internal/cri/annotations`.

#![forbid(unsafe_code)]

pub mod command_line;
mod edit;
mod gpus;
mod next;
mod seccomp;

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use command_line::{CommandLine, Verb};
use edit::Edit;
use gpuslice_bundle::{Role, Spec, Via, pod};
use gpuslice_host::config::Config;
use gpuslice_host::events::Event;
use gpuslice_host::store::Store;
use gpuslice_host::{admission, clock, devices, logger, process, runtime};
use gpuslice_model::slice::Container;
use gpuslice_model::text::printable;
use gpuslice_model::{Context, Error, Result};
use next::Runtimes;

/// The whole of the `gpuslice-runtime` executable.
pub fn main() -> ExitCode {
    if let Some(status) = devices::probe_if_asked() {
        return status;
    }
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let line = CommandLine::parse(&arguments);
    run(&line, &arguments).unwrap_or_else(|error| {
        report(&line, &error);
        ExitCode::FAILURE
    })
}

fn run(line: &CommandLine, arguments: &[OsString]) -> Result<ExitCode> {
    let (config, fault) = Config::load_or_salvage();
    let root = line.root.as_deref().map(|root| std::path::absolute(root).unwrap_or(root.into()));
    let runtimes = Runtimes::read(&config, fault, root.as_deref());
    let container = |id: &str, bundle: &Path| Container {
        id: id.into(),
        root: Some(root.clone().unwrap_or_default()),
        bundle: bundle.into(),
    };
    match &line.verb {
        Verb::Create { other_config: true, .. } => {
            Err(Error::refused("--config is not supported").with_cure("put the bundle's config in config.json"))
        }
        Verb::Create { id, bundle, .. } => {
            let bundle = bundle.canonicalize().context(|| format!("cannot open the bundle {}", bundle.display()))?;
            create(&config, &runtimes, &container(id, &bundle), arguments)
        }
        Verb::Delete { id } | Verb::Kill { id, .. } => {
            stop(&config, &runtimes, &container(id, "".as_ref()), &line.verb, arguments)
        }
        // Such a call, as for the version, is how `doctor` learns whether containers could be made.
        Verb::Other if root.is_none() => Err(exec(&runtimes.for_create()?, arguments)),
        Verb::Other => Err(exec(&runtimes.for_any_verb()?, arguments)),
    }
}

fn create(config: &Config, runtimes: &Runtimes, container: &Container, arguments: &[OsString]) -> Result<ExitCode> {
    let runtime = runtimes.for_create()?;
    let via = if runtime::is_toolkit(&runtime) { Via::ShimBeforeToolkit } else { Via::Shim };
    let reserved = prepare(config, runtimes.fault.as_ref(), container, via).inspect_err(|why| {
        Event::refused(&container.id, pod::of_bundle(&container.bundle).as_ref(), &why.to_string())
            .record(&config.state_dir)
    })?;
    runtimes.note(&runtime);
    let error = exec(&runtime, arguments);
    if reserved {
        let _ = admission::release(Store::new(&config.state_dir), container);
    }
    Err(error)
}

/// Nothing here may fail or wait because of the config, a lock or the driver.
fn stop(
    config: &Config,
    runtimes: &Runtimes,
    container: &Container,
    verb: &Verb,
    arguments: &[OsString],
) -> Result<ExitCode> {
    let runtime = runtimes.that_made(&container.id)?;
    let mut next = Command::new(&runtime);
    next.args(arguments);
    if !matches!(verb, Verb::Kill { stops: false, .. }) && admission::cancel(Store::new(&config.state_dir), container) {
        // The runtime has not heard of a container that waits, and would say so. It may have an older one by that ID.
        let _ = next.stderr(Stdio::null()).status();
        return Ok(ExitCode::SUCCESS);
    }
    // crun runs no poststop hook after a failed create, so a delete may be the last word of the container.
    if !matches!(verb, Verb::Delete { .. }) || !admission::is_recorded(Store::new(&config.state_dir), container) {
        return Err(exec(&runtime, arguments));
    }
    let status = next.status().context(|| format!("cannot run {}", runtime.display()))?;
    if let Err(error) = admission::reclaim(Store::new(&config.state_dir)) {
        log::warn!("a later command will release {}: {error}", container.id);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn exec(runtime: &Path, arguments: &[OsString]) -> Error {
    Error::host(format!("cannot run {}: {}", runtime.display(), Command::new(runtime).args(arguments).exec()))
}

/// Reserves what the bundle asks for and writes it into `config.json`. Says whether it asked for anything.
fn prepare(config: &Config, fault: Option<&Error>, container: &Container, via: Via) -> Result<bool> {
    let mut json = gpuslice_bundle::read(&container.bundle)?;
    let was_edited = edit::undo(&mut json);
    let spec = Spec::from_json(&json)?;
    let role = match (Role::read(&spec, via, &config.terms(), || Store::new(&config.state_dir).slices()), fault) {
        (role, Some(fault)) if role != Ok(Role::NoGpu) => return Err(fault.clone()),
        (role, _) => role?,
    };
    if role == Role::NoGpu {
        return if was_edited { edit::write(&container.bundle, &json) } else { Ok(()) }.map(|()| false);
    }

    let hook = runtime::sibling(runtime::HOOK)?;
    // The runtime that replaces this process keeps its PID, and so holds the reservation until the hook runs.
    let application = gpuslice_bundle::application(container, &spec, &role, via, process::this()?, clock::now())?;
    let reservation = admission::reserve(config.paths(), &config.terms(), &application)?;
    let write = || {
        let mut edit = Edit::new(json);
        if let (Role::Tenant(_), [slice]) = (&role, &reservation.slices[..]) {
            gpus::add(&mut edit, &spec, container, via, slice, &reservation.inventory)?;
        }
        edit::write(&container.bundle, &edit.finish(&hook, container, config)?)
    };
    write().map(|()| true).inspect_err(|_| drop(admission::release(Store::new(&config.state_dir), container)))
}

/// Engines lose a runtime's stderr, and show their user the last error in its `--log` file.
fn report(line: &CommandLine, error: &Error) {
    let message = format!("gpuslice: {}", printable(&error.to_string()));
    eprintln!("{message}");
    logger::to_file(error);
    let Some(path) = line.log.as_deref().filter(|path| *path != Path::new("/dev/stderr")) else { return };
    let entry = if line.json_log {
        format!("{}\n", serde_json::json!({"level": "error", "msg": message}))
    } else {
        format!("level=error msg={message:?}\n")
    };
    let _ = OpenOptions::new().create(true).append(true).open(path).and_then(|mut log| log.write_all(entry.as_bytes()));
}
