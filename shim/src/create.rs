//! The way of a container through the shim.

use std::convert::Infallible;
use std::ffi::OsString;

use gpuslice_bundle::{Role, Spec, Via};
use gpuslice_host::config::Config;
use gpuslice_host::edits::{HookSetup, edits};
use gpuslice_host::store::Store;
use gpuslice_host::{admission, clock, process, runtime};
use gpuslice_model::Error;
use gpuslice_model::slice::Container;

use crate::draft::{self, Draft};
use crate::next::{Runtimes, exec};
use crate::{gpus, seccomp, writer};

pub enum Failure {
    /// The container cannot have what it asks for.
    Refused(Error),
    /// The next runtime cannot be run.
    NoRuntime(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// Reserves what the bundle asks for, writes that into its `config.json`, and becomes the next runtime.
pub fn create(
    config: &Config,
    runtimes: &Runtimes,
    container: &Container,
    arguments: &[OsString],
) -> Result<Infallible, Failure> {
    let (store, terms) = (Store::new(&config.state_dir), config.terms());
    let next = runtimes.for_create().map_err(Failure::NoRuntime)?;
    let via = if runtime::is_toolkit(&next) { Via::ShimBeforeToolkit } else { Via::Shim };
    let hand_over = || {
        runtimes.note(&next);
        Err(Failure::NoRuntime(exec(&next, arguments)))
    };

    // Read the request, from the bundle as its engine wrote it.
    let mut json = gpuslice_bundle::read(&container.bundle)?;
    let was_edited = draft::undo(&mut json);
    let spec = Spec::from_json(&json)?;
    let role = Role::read(&spec, via, &terms, || store.slices());
    if role == Ok(Role::NoGpu) {
        if was_edited {
            draft::write(&container.bundle, &json)?;
        }
        return hand_over();
    }
    // A faulty config stops only a container that wants a GPU, and may be why its request cannot be read.
    let role = runtimes.fault.clone().map_or(role, Err)?;
    let hook = runtime::sibling(runtime::HOOK)?;

    // Reserve. The runtime that replaces this process keeps its PID, and so holds the reservation until the hook runs.
    let application = gpuslice_bundle::application(container, &spec, &role, via, process::this()?, clock::now())?;
    let reservation = admission::reserve(config.paths(), &terms, &application)?;
    let _unless_replaced = Release { store, container };

    // Work out what the container needs.
    let gpus = match (&role, &reservation.slices[..]) {
        (Role::Tenant(_), [slice]) => Some(gpus::describe(&spec, container, via, slice, &reservation.inventory)?),
        _ => None,
    };
    let (config_file, runtime_root) = (config.file.as_deref(), container.root.as_deref());
    let edits = edits(gpus.as_ref(), &HookSetup { program: &hook, config_file, runtime_root });

    // Take away every other way to a GPU, and write the edits.
    let mut draft = Draft::new(json);
    if let Some(gpus) = &gpus {
        seccomp::deny_unmarked(&mut draft, &spec)?;
        gpus::confine(&mut draft, &spec, gpus)?;
    }
    draft::write(&container.bundle, &writer::apply(draft, &spec, &edits)?)?;
    hand_over()
}

/// Gives a reservation back when it is dropped, which `exec` does not do.
struct Release<'a> {
    store: Store<'a>,
    container: &'a Container,
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        let _ = admission::release(self.store, self.container);
    }
}
