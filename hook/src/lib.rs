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

use gpuslice_bundle::{Role, Spec, Via, pod};
use gpuslice_host::admission::{self, Attached};
use gpuslice_host::config::Config;
use gpuslice_host::devices::{self, DeviceCache};
use gpuslice_host::events::Event;
use gpuslice_host::runtime::ROOT_ARGUMENT;
use gpuslice_host::store::Store;
use gpuslice_host::{cgroup, clock, daemon, logger, process};
use gpuslice_model::cards::Inventory;
use gpuslice_model::slice::{Attachment, Container, Slice};
use gpuslice_model::text::printable;
use gpuslice_model::units::HostPid;
use gpuslice_model::{Context, Error, Result, ordinals};
use oci_spec::runtime::{ContainerState, State};

/// The whole of the `gpuslice-hook` executable.
pub fn main() -> ExitCode {
    if let Some(status) = devices::probe_if_asked() {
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
            logger::to_file(&error);
            // It may name where one of the image's symlinks leads.
            eprintln!("gpuslice: {}", printable(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn run(root: Option<PathBuf>) -> Result<()> {
    let state: State = serde_json::from_reader(std::io::stdin().lock().take(gpuslice_bundle::LARGEST_CONFIG))
        .context(|| "cannot read the container's state on stdin; a runtime runs this program, as an OCI hook")?;
    let (config, fault) = Config::load_or_salvage();
    std::env::set_current_dir("/").context(|| "cannot leave the working directory")?;
    let bundle = state.bundle().canonicalize().unwrap_or_else(|_| state.bundle().clone());
    let container = Container { id: state.id().clone(), root, bundle };
    match (state.status(), state.pid().and_then(|pid| u32::try_from(pid).ok()).filter(|&pid| pid > 0)) {
        (ContainerState::Stopped, _) => {
            if let Err(error) = admission::release(Store::new(&config.state_dir), &container) {
                log::warn!("a later command will release {}: {error}", container.id);
            }
            Ok(())
        }
        (_, Some(pid)) => create(&config, fault, &container, HostPid(pid)).inspect_err(|why| {
            Event::refused(&container.id, pod::of_bundle(&container.bundle).as_ref(), &why.to_string())
                .record(&config.state_dir)
        }),
        (_, None) => Err(Error::host("the container's state has no pid").with_cure("run the hook at createRuntime")),
    }
}

fn create(config: &Config, fault: Option<Error>, container: &Container, pid: HostPid) -> Result<()> {
    let spec = Spec::from_json(&gpuslice_bundle::read(&container.bundle)?)?;
    let role = || Role::read(&spec, Via::HookAlone, &config.terms(), || Store::new(&config.state_dir).slices());
    let after_shim = container.root.is_some();
    let own_role = (!after_shim).then(role);
    if own_role == Some(Ok(Role::NoGpu)) {
        return Ok(());
    }
    if let Some(error) = fault.or(own_role.and_then(Result::err)) {
        return Err(error);
    }

    let init = process::find(pid)?;
    let attach = |inventory: &Inventory| {
        admission::attach(Store::new(&config.state_dir), container, &init, |slice| {
            attachment(pid, &spec, slice, inventory)
        })
    };
    // Whoever reserved has checked the device cache against the driver.
    let attached = match attach(&DeviceCache::known(config.paths())?.inventory)? {
        Attached::Unreserved => {
            let role = role()?;
            let application =
                gpuslice_bundle::application(container, &spec, &role, Via::HookAlone, init.clone(), clock::now())?;
            attach(&admission::reserve(config.paths(), &config.terms(), &application)?.inventory)?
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
                log::info!("{}: {why}, so it does not load the limiter", container.id);
                admission::note_unloadable(Store::new(&config.state_dir), &member, why)?;
            }
            admission::confirm(config.paths(), &config.terms(), &slice)?;
            daemon::ensure(config.paths(), config.guard, &slice)
        }
    }
}

/// What the kernel says of the new container, and how CUDA will number its cards.
fn attachment(pid: HostPid, spec: &Spec, slice: &Slice, inventory: &Inventory) -> Result<Attachment> {
    let gone = || Error::host(format!("the container's first process, {pid}, is gone"));
    let (_, pids) = process::name_and_pids(pid).ok_or_else(gone)?;
    let cards: Vec<_> = slice.gpus.iter().map(|gpu| gpu.uuid).collect();
    Ok(Attachment {
        cgroup: cgroup::of(pid),
        pid_namespace: process::pid_namespace(pid).ok_or_else(gone)?,
        pid_depth: pids.len().saturating_sub(1),
        folder: spec.limiter_folder().into(),
        ordinals: ordinals::of(&cards, inventory, &spec.variables),
        limiter_features: gpuslice_region::LIMITER_FEATURES.map(String::from).into(),
        unloadable: None,
    })
}
