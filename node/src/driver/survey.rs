//! What the driver says of the cards, asked by a process of its own and kept on disk.
//!
//! Starting NVML takes half as long as starting a container, and `cuInit` several times as long. So the inventory is
//! kept until the boot, the driver's files or its device nodes change. The memory that programs outside any slice
//! hold can change at any moment, so it comes with the time at which it was read.
//!
//! A separate process keeps the driver's threads and descriptors out of the shim and the hook, can run while the
//! runtime does, and can be timed out when the driver hangs.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::files::{CUDA, Location, NVML};
use super::{Inventory, Nvml, cuda};
use crate::config::Config;
use crate::state::{Store, disk, ledger};
use crate::system::{self, Moment};
use crate::units::{Bytes, Uuid};
use crate::{Context, Error, Result};

const VERSION: u32 = 1;
/// The `argv[0]` under which any of our executables takes a survey.
const PROGRAM: &str = "gpuslice-survey";
const TIMEOUT_SECONDS: u32 = 60;
/// What an idle card shows as used, and what each process costs it beyond its own allocations, is less than this.
const OVERHEAD: Bytes = Bytes::mib(16);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Survey {
    version: u32,
    stamp: String,
    pub inventory: Inventory,
    /// For each card, the memory that is in use and that no reservation covers.
    pub outside: BTreeMap<Uuid, Bytes>,
    /// The part of `outside` that slices with no `memory` hold, by their ledgers.
    #[serde(default)]
    pub borrowed: BTreeMap<Uuid, Bytes>,
    /// When `outside` was read.
    pub taken: Moment,
}

impl Survey {
    /// The last survey, or a new one if the driver or the cards have changed since.
    pub fn any(config: &Config) -> Result<Self> {
        Self::kept(config).map_or_else(|| Self::since(config, Moment::ZERO), Ok)
    }

    /// A survey taken now.
    pub fn fresh(config: &Config) -> Result<Self> {
        Self::since(config, Moment::now())
    }

    /// A survey no older than `moment`. Callers that arrive together share one.
    pub fn since(config: &Config, moment: Moment) -> Result<Self> {
        let lock = disk::lock(&folder(config))?;
        if let Some(survey) = Self::kept(config).filter(|survey| survey.taken >= moment) {
            return Ok(survey);
        }
        let describe = || "cannot ask the driver about the GPUs";
        let output = command(config, lock.try_clone().context(describe)?).output().context(describe)?;
        match String::from_utf8_lossy(&output.stdout).trim() {
            _ if output.status.success() => read(config).ok_or_else(|| Error::Host(describe().into())),
            "" => Err(Error::Host(format!("{}: the query ended with {}; try nvidia-smi", describe(), output.status))),
            message => Err(Error::Host(message.into())),
        }
    }

    /// Starts a survey and does not wait for it. A later [`Survey::since`] waits for it, or takes its own.
    pub fn start(config: &Config) {
        if let Some(lock) = disk::try_lock(&folder(config)) {
            let _ = command(config, lock).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        }
    }

    /// The last survey, unchecked, for a reader that cannot reach the driver.
    pub fn last(config: &Config) -> Option<Self> {
        read(config)
    }

    fn kept(config: &Config) -> Option<Self> {
        read(config).filter(|survey| survey.stamp == stamp(config, &survey.inventory.location))
    }

    pub fn outside_on(&self, card: Uuid) -> Bytes {
        self.outside.get(&card).copied().unwrap_or_default()
    }
}

/// If this process was started to take a survey, takes it and gives the exit status. Each executable calls this first.
pub fn take_if_asked() -> Option<ExitCode> {
    std::env::args_os().next().filter(|name| name == PROGRAM)?;
    nix::unistd::alarm::set(TIMEOUT_SECONDS);
    Some(match Config::load().and_then(|config| take(&config)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            println!("{error}");
            ExitCode::FAILURE
        }
    })
}

/// The child holds `lock`, as its stdin, until it has written the survey or dies.
fn command(config: &Config, lock: File) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(PROGRAM).stdin(lock);
    for variable in ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_PRELOAD"] {
        command.env_remove(variable);
    }
    command.envs(config.file.iter().map(|file| (crate::config::PATH_VARIABLE, file)));
    command
}

fn take(config: &Config) -> Result<()> {
    // `gpuslice run` shares the state folder, so the slice's figures would be kept as the cards'.
    if system::is_in_a_slice() {
        let message = "this command runs in a slice, which sees only its own part of the GPUs; run it on the host";
        return Err(Error::Host(message.into()));
    }
    let last = read(config);
    let location = Location::find(config, last.as_ref().map(|last| last.inventory.location.libraries.as_path()))?;
    let libcuda = location.library(CUDA)?;
    let nvml = Nvml::open(&location)?;
    let (driver_version, cards) = (nvml.driver_version()?, nvml.cards()?);

    let unchanged = last.filter(|last| last.inventory.cards == cards && last.stamp == stamp(config, &location));
    let cuda_order = match unchanged.and_then(|last| last.inventory.cuda_order) {
        Some(order) => Some(order),
        None if cards.len() < 2 => Some(cards.iter().map(|card| card.uuid).collect()),
        // Limits follow the UUID, so without this only the ordinals that `ps` shows may be wrong.
        None => cuda::device_order(&libcuda).inspect_err(|why| crate::log!(Info, "no order from libcuda: {why}")).ok(),
    };
    let (libraries, programs) = (location.all_libraries(&driver_version), location.all_programs());
    let inventory = Inventory { driver_version, location, libraries, programs, cards, cuda_order };

    let taken = Moment::now();
    let outside = outside_memory(config, &nvml, &inventory)?;
    let survey = Survey {
        version: VERSION,
        stamp: stamp(config, &inventory.location),
        inventory,
        outside,
        borrowed: BTreeMap::new(),
        taken,
    };
    disk::write_json(&file(config), &survey)?;
    // A hook may be waiting with its container, and need not wait for NVML to shut down too.
    let _ = flock(std::io::stdin(), FlockOperation::Unlock);
    Ok(())
}

/// What each card holds beyond what its slices use within their limits.
fn outside_memory(config: &Config, nvml: &Nvml, inventory: &Inventory) -> Result<BTreeMap<Uuid, Bytes>> {
    let used = || inventory.cards.iter().map(|card| (card.uuid, nvml.memory_used(card.nvml_index).unwrap_or_default()));
    let mut outside: BTreeMap<Uuid, Bytes> = used().filter(|(_, used)| *used > OVERHEAD).collect();
    if outside.is_empty() {
        return Ok(outside);
    }
    let mut inside = BTreeMap::<Uuid, Bytes>::new();
    let reader = ledger::Reader::new(Store::new(config));
    for slice in Store::new(config).slices()? {
        let Some(usage) = reader.usage(&slice) else { continue };
        for (gpu, usage_here) in slice.gpus.iter().zip(usage.gpus) {
            let overhead = OVERHEAD.scaled(usage.processes.len() as u64, 1);
            // The count of processes is the tenant's word, and each true one has paid many times its overhead.
            let covered = |limit: Bytes| limit.min(Bytes(usage_here.used_bytes)) + overhead.min(limit.scaled(1, 16));
            let covered = gpu.memory.map(covered);
            let sum = inside.entry(gpu.uuid).or_default();
            *sum = *sum + covered.unwrap_or_default();
        }
    }
    // Tenants allocate and free while their ledgers are read. The lesser of two readings does not blame that on others.
    for (uuid, again) in used() {
        let inside = inside.get(&uuid).copied().unwrap_or_default();
        outside.entry(uuid).and_modify(|first| *first = again.min(*first) - inside);
    }
    outside.retain(|_, bytes| *bytes > OVERHEAD);
    Ok(outside)
}

/// Text that changes when the boot, the driver or the set of cards does. It takes no call into the driver.
fn stamp(config: &Config, location: &Location) -> String {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.ino(), file.size(), file.mtime()));
    let libraries = [NVML, CUDA].map(|name| location.library(name).ok().and_then(|path| identity(&path)));
    let nodes: BTreeMap<_, _> = (fs::read_dir(&location.nodes).into_iter().flatten().flatten())
        .filter(|node| node.file_name().as_encoded_bytes().starts_with(b"nvidia"))
        .map(|node| (node.file_name(), fs::metadata(node.path()).ok().map(|node| (node.ino(), node.rdev()))))
        .collect();
    let module = fs::read_to_string("/sys/module/nvidia/version").ok();
    format!("{} {:?} {module:?} {libraries:?} {nodes:?}", system::boot_id(), config.driver_root)
}

fn read(config: &Config) -> Option<Survey> {
    serde_json::from_slice(&fs::read(file(config)).ok()?).ok().filter(|survey: &Survey| survey.version == VERSION)
}

fn folder(config: &Config) -> PathBuf {
    config.state_dir.join("survey")
}

fn file(config: &Config) -> PathBuf {
    folder(config).join("cards.json")
}
