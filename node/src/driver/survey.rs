//! What the driver says of the cards, asked by a process of its own and kept on disk.
//!
//! Starting NVML takes half as long as starting a container, and `cuInit` several times as long. So the inventory is
//! kept until the boot, the driver's files or its device nodes change. The memory that programs outside any slice
//! hold can change at any moment, so it comes with the time at which it was read.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::{CUDA, Location, NVML};
use super::outside::{self, Outside};
pub use super::query::take_if_asked;
use super::query::{self, Asker};
use super::{Inventory, Nvml, cuda};
use crate::config::Config;
use crate::state::disk;
use crate::system::{self, Moment};
use crate::units::{Bytes, Uuid};
use crate::{Error, Result};

const VERSION: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Survey {
    version: u32,
    stamp: String,
    pub inventory: Inventory,
    /// For each card, the memory that is in use and that no reservation covers.
    pub outside: BTreeMap<Uuid, Bytes>,
    /// The part of `outside` that slices with no memory limit hold, by their ledgers.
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

    /// The last survey of this boot, even if the driver has changed since; else a new one. Running slices still have the
    /// cards that it lists, and NVML may no longer start.
    pub fn known(config: &Config) -> Result<Self> {
        read(config).filter(|survey| survey.stamp.starts_with(system::boot_id())).map_or_else(|| Self::any(config), Ok)
    }

    /// A survey taken now.
    pub fn fresh(config: &Config) -> Result<Self> {
        Self::since(config, Moment::now())
    }

    /// A survey no older than `moment`. Callers that arrive together share one.
    pub fn since(config: &Config, moment: Moment) -> Result<Self> {
        let shared = Asker::new(config).share_or_ask(|| Self::kept(config).filter(|survey| survey.taken >= moment))?;
        shared.or_else(|| read(config)).ok_or_else(|| Error::host(format!("cannot read {}", file(config).display())))
    }

    /// Starts a survey and does not wait for it. A later [`Survey::since`] waits for it, or takes its own.
    pub fn start(config: &Config) {
        query::start(config);
    }

    /// The last survey, unchecked, for a reader that cannot reach the driver.
    pub fn last(config: &Config) -> Option<Self> {
        read(config)
    }

    fn kept(config: &Config) -> Option<Self> {
        read(config).filter(|Self { stamp: then, inventory, .. }| {
            // A container cannot start if a file that it is to get has been removed.
            let mut files = inventory.libraries.iter().chain(&inventory.programs);
            *then == stamp(config, &inventory.location) && files.all(|file| file.path.exists())
        })
    }

    pub fn outside_on(&self, card: Uuid) -> Bytes {
        self.outside.get(&card).copied().unwrap_or_default()
    }
}

pub(super) fn take(config: &Config) -> Result<()> {
    // `gpuslice run` shares the state folder, so the slice's figures would be kept as the cards'.
    if system::is_in_a_slice() {
        let message = "this command runs in a slice, which sees only its own part of the GPUs";
        return Err(Error::host(message).with_cure("run it on the host"));
    }
    let last = read(config);
    let location = Location::find(config, last.as_ref().map(|last| last.inventory.location.libraries.as_path()))?;
    let libcuda = location.library(CUDA)?;
    query::begin_step(config, "NVML");
    let nvml = Nvml::open(&location)?;
    let (driver_version, cards) = (nvml.driver_version()?, nvml.cards()?);

    let unchanged = last.filter(|last| last.inventory.cards == cards && last.stamp == stamp(config, &location));
    let cuda_order = match unchanged.and_then(|last| last.inventory.cuda_order) {
        Some(order) => Some(order),
        None if cards.len() < 2 => Some(cards.iter().map(|card| card.uuid).collect()),
        // Limits follow the UUID, so without this only the ordinals that `ps` shows may be wrong.
        None => {
            query::begin_step(config, "libcuda");
            cuda::device_order(&libcuda).inspect_err(|why| crate::log!(Info, "no order from libcuda: {why}")).ok()
        }
    };
    let (libraries, programs) = (location.all_libraries(&driver_version), location.all_programs());
    let inventory = Inventory { driver_version, location, libraries, programs, cards, cuda_order };

    let taken = Moment::now();
    let Outside { all: outside, borrowed } = outside::read(config, &nvml, &inventory.cards)?;
    let survey =
        Survey { version: VERSION, stamp: stamp(config, &inventory.location), inventory, outside, borrowed, taken };
    disk::write_json(&file(config), &survey)?;
    query::end(config);
    Ok(())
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
    let survey: Survey = serde_json::from_slice(&fs::read(file(config)).ok()?).ok()?;
    // A time that is still to come is from another clock, and would pass for fresh until then.
    let taken = if survey.taken <= Moment::now() { survey.taken } else { Moment::ZERO };
    (survey.version == VERSION).then_some(Survey { taken, ..survey })
}

fn file(config: &Config) -> PathBuf {
    query::folder(config).join("cards.json")
}
