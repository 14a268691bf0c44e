//! NVML's utilisation figures, for a command that must end even if the driver hangs.
//!
//! A child asks for them. A thread that hangs in the kernel would keep its whole process from ending.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use gpuslice_host::config::Config;
use gpuslice_host::devices::DeviceCache;
use gpuslice_host::driver::Nvml;
use gpuslice_host::process;
use gpuslice_host::status::{self, SliceStatus};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork};

const TIMEOUT: Duration = Duration::from_secs(4);

/// Call it only while the process has one thread.
pub fn add(config: &Config, slices: &mut [SliceStatus]) {
    let figures = ask(config, slices).unwrap_or_default();
    for (gpu, percent) in slices.iter_mut().flat_map(|slice| &mut slice.gpus).zip(figures) {
        gpu.utilisation_percent = percent;
    }
}

fn ask(config: &Config, slices: &mut [SliceStatus]) -> Result<Vec<Option<f64>>> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(TIMEOUT))?;
    // SAFETY: this process has one thread.
    let ForkResult::Parent { child } = unsafe { fork() }? else {
        let _ = answer(config, slices, theirs);
        std::process::exit(0);
    };
    drop(theirs);
    let mut bytes = Vec::new();
    if ours.read_to_end(&mut bytes).is_err() {
        log::warn!(
            "NVML has not answered in {TIMEOUT:?}, so some utilisation is unknown; see whether nvidia-smi works"
        );
        kill(child, Signal::SIGKILL)?;
    }
    // Where PID 1 reaps no orphans, each command would leave a zombie.
    process::wait_until(TIMEOUT / 4, || Ok(waitpid(child, Some(WaitPidFlag::WNOHANG)) != Ok(WaitStatus::StillAlive)))?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn answer(config: &Config, slices: &mut [SliceStatus], parent: UnixStream) -> Result<()> {
    // Whoever reads the command's output must not wait for this process.
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
    // It may be left behind by a parent that is killed.
    nix::unistd::alarm::set(60);
    let nvml = Nvml::open(&DeviceCache::known(config.paths())?.inventory.location)?;
    status::add_utilisation(slices, &nvml);
    let figures: Vec<_> = slices.iter().flat_map(|slice| &slice.gpus).map(|gpu| gpu.utilisation_percent).collect();
    Ok(serde_json::to_writer(parent, &figures)?)
}
