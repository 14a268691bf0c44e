//! The runc-compatible runtime that adds a GPU slice to a bundle, and hands every call to the next runtime.

#![forbid(unsafe_code)]

pub mod command_line;
mod edit;
mod gpus;

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode};

use command_line::{CommandLine, Verb};
use edit::Edit;
use gpuslice_node::admission::{self, Applicant};
use gpuslice_node::bundle::{self, Engine, Role, Spec};
use gpuslice_node::config::Config;
use gpuslice_node::driver::survey;
use gpuslice_node::slice::Container;
use gpuslice_node::system::Process;
use gpuslice_node::text::printable;
use gpuslice_node::{Context, Error, Result, events, log, runtime};

/// The whole of the `gpuslice-runtime` executable.
pub fn main() -> ExitCode {
    if let Some(status) = survey::take_if_asked() {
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
    let (config, is_whole) = match (Config::load(), &line.verb) {
        (Err(_), Verb::Delete { .. } | Verb::Other) => (Config::load_runtime()?, false),
        (config, _) => (config?, true),
    };
    let runtime = runtime::next(&config)?;
    let mut next = Command::new(&runtime);
    next.args(arguments);
    let cannot_run = || format!("cannot run {}", runtime.display());
    let container = |id: &str, bundle: &Path| {
        let root = line.root.as_deref().map(|root| std::path::absolute(root).unwrap_or(root.into()));
        Container { id: id.into(), root: Some(root.unwrap_or_default()), bundle: bundle.into() }
    };

    match &line.verb {
        Verb::Create { other_config: true, .. } => {
            return Err(Error::Refused("--config is not supported; put the bundle's config in config.json".into()));
        }
        Verb::Create { id, bundle, .. } => {
            let bundle = bundle.canonicalize().context(|| format!("cannot open the bundle {}", bundle.display()))?;
            let container = container(id, &bundle);
            let engine = if runtime::is_toolkit(&runtime) { Engine::ShimBeforeToolkit } else { Engine::Shim };
            let reserved = prepare(&config, &container, engine)
                .inspect_err(|why| events::note_refused_container(&config, &container, why))?;
            let error = next.exec();
            if reserved {
                admission::release(&config, &container)?;
            }
            return Err(error).context(cannot_run);
        }
        // crun runs no poststop hook after a failed create, so this call may be the last word of the container.
        // Under a faulty config a later command releases the slice: this one would publish policies from defaults.
        Verb::Delete { id } if is_whole && admission::is_recorded(&config, &container(id, "".as_ref())) => {
            let status = next.status().context(cannot_run)?;
            if let Err(error) = admission::reclaim(&config) {
                log!(Warn, "{error}");
            }
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from));
        }
        Verb::Delete { .. } | Verb::Other => {}
    }
    Err(next.exec()).context(cannot_run)
}

/// Reserves what the bundle asks for and writes it into `config.json`. Says whether it asked for anything.
fn prepare(config: &Config, container: &Container, engine: Engine) -> Result<bool> {
    let mut json = bundle::read(&container.bundle)?;
    let was_edited = edit::undo(&mut json);
    let spec = Spec::from_json(&json)?;
    let role = admission::role(config, &spec, engine)?;
    if role == Role::Bystander {
        return if was_edited { edit::write(&container.bundle, &json) } else { Ok(()) }.map(|()| false);
    }

    let hook = runtime::sibling(runtime::HOOK)?;
    // The runtime that replaces this process keeps its PID, and so holds the reservation until the hook runs.
    let applicant = Applicant::new(container.clone(), &spec, &role, engine, Process::this()?)?;
    let reservation = admission::reserve(config, &applicant)?;
    let write = || {
        let mut edit = Edit::new(json);
        if let (Role::Tenant(_), [slice]) = (&role, &reservation.slices[..]) {
            gpus::add(&mut edit, &spec, container, engine, slice, &reservation.inventory)?;
        }
        edit::write(&container.bundle, &edit.finish(&hook, container, config)?)
    };
    write().map(|()| true).inspect_err(|_| drop(admission::release(config, container)))
}

/// Engines lose a runtime's stderr, and show their user the last error in its `--log` file.
fn report(line: &CommandLine, error: &Error) {
    let message = format!("gpuslice: {}", printable(&error.to_string()));
    eprintln!("{message}");
    log::to_file(error);
    let Some(path) = line.log.as_deref().filter(|path| *path != Path::new("/dev/stderr")) else { return };
    let entry = if line.json_log {
        format!("{}\n", serde_json::json!({"level": "error", "msg": message}))
    } else {
        format!("level=error msg={message:?}\n")
    };
    let _ = OpenOptions::new().create(true).append(true).open(path).and_then(|mut log| log.write_all(entry.as_bytes()));
}
