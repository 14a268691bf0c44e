//! The OCI hook that puts the limiter into a container.
//!
//! It runs as `createRuntime` or `prestart`, and again as `poststop`. It takes all that it mounts from the host, runs
//! nothing from the image, and reads neither the container's environment as its own nor its working directory.

#![forbid(unsafe_code)]

mod driver;
mod inject;
mod limiter;
mod mounts;
mod program;
mod rootfs;

use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;

use gpuslice_node::admission::{self, Applicant, Attached};
use gpuslice_node::bundle::{self, Engine, Role, Spec};
use gpuslice_node::config::Config;
use gpuslice_node::driver::{Inventory, Survey, survey};
use gpuslice_node::runtime::ROOT_ARGUMENT;
use gpuslice_node::slice::{Attachment, Container, Slice};
use gpuslice_node::system::{self, Cgroup, Process};
use gpuslice_node::text::printable;
use gpuslice_node::units::HostPid;
use gpuslice_node::{Context, Error, Result, daemon, events, log, ordinals};
use oci_spec::runtime::{ContainerState, State};

/// The whole of the `gpuslice-hook` executable.
pub fn main() -> ExitCode {
    if let Some(status) = survey::take_if_asked() {
        return status;
    }
    let arguments: Vec<String> = std::env::args_os().skip(1).map(|text| text.to_string_lossy().into()).collect();
    if arguments.iter().any(|argument| matches!(argument.as_str(), "-h" | "--help" | "-V" | "--version")) {
        println!("gpuslice-hook {}", env!("CARGO_PKG_VERSION"));
        println!("An OCI hook for the createRuntime and poststop stages. It reads the container's state on stdin.");
        return ExitCode::SUCCESS;
    }
    let root = arguments.iter().find_map(|argument| argument.strip_prefix(ROOT_ARGUMENT)).map(PathBuf::from);
    match run(root) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // crun hides a hook's stderr, so the config's log file is told too.
            log::to_file(&error);
            // It may name where one of the image's symlinks leads.
            eprintln!("gpuslice: {}", printable(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn run(root: Option<PathBuf>) -> Result<()> {
    let state: State = serde_json::from_reader(std::io::stdin().lock().take(bundle::LARGEST_CONFIG))
        .context(|| "cannot read the container's state on stdin; a runtime runs this program, as an OCI hook")?;
    let (config, fault) = Config::load_or_salvage();
    std::env::set_current_dir("/").context(|| "cannot leave the working directory")?;
    let bundle = state.bundle().canonicalize().unwrap_or_else(|_| state.bundle().clone());
    let container = Container { id: state.id().clone(), root, bundle };
    match (state.status(), state.pid().and_then(|pid| u32::try_from(pid).ok()).filter(|&pid| pid > 0)) {
        (ContainerState::Stopped, _) => {
            if let Err(error) = admission::release(&config, &container) {
                log!(Warn, "a later command will release {}: {error}", container.id);
            }
            Ok(())
        }
        (_, Some(pid)) => create(&config, fault, &container, HostPid(pid))
            .inspect_err(|why| events::note_refused_container(&config, &container, why)),
        (_, None) => Err(Error::host("the container's state has no pid").with_cure("run the hook at createRuntime")),
    }
}

fn create(config: &Config, fault: Option<Error>, container: &Container, pid: HostPid) -> Result<()> {
    let spec = Spec::from_json(&bundle::read(&container.bundle)?)?;
    let role = || admission::role(config, &spec, Engine::HookAlone);
    let after_shim = container.root.is_some();
    let own_role = (!after_shim).then(role);
    if own_role == Some(Ok(Role::Bystander)) {
        return Ok(());
    }
    if let Some(error) = fault.or(own_role.and_then(Result::err)) {
        return Err(error);
    }

    let init = Process::find(pid)?;
    let attach = |inventory: &Inventory| {
        admission::attach(config, container, &init, |slice| attachment(pid, &spec, slice, inventory))
    };
    // Whoever reserved has checked the survey against the driver.
    let attached = match attach(&Survey::known(config)?.inventory)? {
        Attached::Unreserved => {
            let role = role()?;
            let applicant = Applicant::new(container.clone(), &spec, &role, Engine::HookAlone, init.clone())?;
            attach(&admission::reserve(config, &applicant)?.inventory)?
        }
        attached => attached,
    };
    match attached {
        Attached::Unreserved => Err(Error::host("the container's reservation is gone").with_cure("start it again")),
        Attached::Done => Ok(()),
        Attached::Tenant { slice, member, ledger } => {
            let sources = inject::Sources::gather(config, &slice, &member, ledger)?;
            let root = container.bundle.join(&spec.root);
            let unloadable = inject::inject(pid, &root, &spec, sources)?;
            if let Some(why) = unloadable {
                log!(Info, "{}: {why}, so it does not load the limiter", container.id);
                admission::note_unloadable(config, &member, why)?;
            }
            admission::confirm(config, &slice)?;
            daemon::ensure(config, &slice)
        }
    }
}

/// What the kernel says of the new container, and how CUDA will number its cards.
fn attachment(pid: HostPid, spec: &Spec, slice: &Slice, inventory: &Inventory) -> Result<Attachment> {
    let gone = || Error::host(format!("the container's first process, {pid}, is gone"));
    let (_, pids) = system::name_and_pids(pid).ok_or_else(gone)?;
    let cards: Vec<_> = slice.gpus.iter().map(|gpu| gpu.uuid).collect();
    Ok(Attachment {
        cgroup: Cgroup::of(pid),
        pid_namespace: system::pid_namespace(pid).ok_or_else(gone)?,
        pid_depth: pids.len().saturating_sub(1),
        folder: spec.limiter_folder().into(),
        ordinals: ordinals::of(&cards, inventory, &spec.variables),
        unloadable: None,
    })
}
