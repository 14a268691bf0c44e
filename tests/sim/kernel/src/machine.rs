//! A simulated machine: what it is made of, and the file that holds its state.

use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use crate::account::{Account, MAX_PROCESSES};
use crate::steps::Hold;
use crate::sys;
use crate::timeline::Timelines;

pub const MAX_CARDS: usize = 8;
/// Where `mounts` puts the folder of the state file in a container.
pub const CONTAINER_FOLDER: &str = "/dev/gpuslice-sim";
/// Under a machine's folder.
pub const DRIVER_FOLDER: &str = "driver";
pub const KERNEL_FOLDER: &str = "kernel";
/// Under the driver's folder.
pub const LIBRARY_FOLDER: &str = "usr/lib/x86_64-linux-gnu";

/// Testing a lock walks all the locks of its file, so they are spread over several.
pub(crate) const SLOTS_PER_LOCK_FILE: usize = 64;
const STATE_FILE: &str = "state";
/// The format's version is its size: the file is made and read by one build.
const VERSION: u64 = size_of::<State>() as u64;

/// Bits of `Description::quirks`.
pub mod quirk {
    pub const NVML_HOST_PIDS: u32 = 1;
    pub const NVML_FAILS_IN_CONTAINERS: u32 = 2;
    pub const UTILIZATION_FAILS: u32 = 4;
    pub const CONTROLS_DENIED: u32 = 8;
    pub const FOREIGN_SAMPLES: u32 = 16;
    pub const STATE_DENIED: u32 = 32;
    pub const STATE_BLANK: u32 = 64;
    pub const TURING: u32 = 128;
    pub const MPS: u32 = 256;
    pub const SMALL_CONTEXTS: u32 = 512;
    pub const BAD_COPIES: u32 = 1024;
}

/// Bits of `Card::quirks`.
pub mod card_quirk {
    pub const MIG: u32 = 1;
    pub const NO_MEMORY_FIGURE: u32 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Card {
    pub uuid: [u8; 16],
    /// What programs can have.
    pub memory: u64,
    /// What the driver keeps beyond that, which only NVML's total includes.
    pub reserved: u64,
    /// The card's place on the PCI bus, which is its NVML index on the host.
    pub index: usize,
    /// The N of `/dev/nvidiaN`, and the device instance in requests.
    pub minor: u32,
    /// CUDA's default order is by this, lowest first.
    pub slowness: u32,
    pub quirks: u32,
}

impl Card {
    pub fn uuid_text(&self) -> String {
        let hex: String = self.uuid.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    pub fn name(&self) -> String {
        format!("Simulated GPU {}GB", self.memory >> 30)
    }

    pub fn pci_bus(&self) -> u32 {
        u32::try_from(0x10 * (self.index + 1)).unwrap_or(0)
    }

    pub fn has(&self, quirk: u32) -> bool {
        self.quirks & quirk != 0
    }
}

/// The part of the state that never changes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Description {
    pub driver_version: [u8; 32],
    pub quirks: u32,
    pub card_count: usize,
    pub cards: [Card; MAX_CARDS],
}

#[repr(C)]
struct State {
    version: u64,
    description: Description,
    account: Account,
    timelines: Timelines,
    opens_to_fail: AtomicU64,
    wall_clock_offset: AtomicU64,
    faults: AtomicU64,
    hold: Hold,
}

pub struct Machine {
    state: &'static State,
    path: PathBuf,
    devices: PathBuf,
}

impl Machine {
    pub fn create(folder: &Path, description: Description) -> io::Result<()> {
        let create = |name: &str| {
            let file = File::create_new(folder.join(KERNEL_FOLDER).join(name))?;
            // Any user of a container is a user of the driver.
            file.set_permissions(Permissions::from_mode(0o666)).map(|()| file)
        };
        (0..MAX_PROCESSES).step_by(SLOTS_PER_LOCK_FILE).try_for_each(|slot| create(&lock_file(slot)).map(drop))?;
        let file = create(STATE_FILE)?;
        file.set_len(VERSION)?;
        let state = sys::map(&file, size_of::<State>())?.cast::<State>();
        // SAFETY: the mapping is as large as a `State`, and nobody reads it until it has a version.
        unsafe {
            (*state).description = description;
            (*state).version = VERSION;
        }
        Ok(())
    }

    /// The machine in `folder`, as the host sees it.
    pub fn open(folder: &Path) -> io::Result<Self> {
        Self::map(folder.join(KERNEL_FOLDER).join(STATE_FILE), folder.join(DRIVER_FOLDER).join("dev"))
    }

    /// The machine that this container was given, or on the host the one that this library was loaded from.
    pub fn locate() -> io::Result<Self> {
        if Path::new(CONTAINER_FOLDER).exists() {
            return Self::map(Path::new(CONTAINER_FOLDER).join(STATE_FILE), "/dev".into());
        }
        let library = sys::own_library().ok_or(io::ErrorKind::NotFound)?.canonicalize()?;
        let depth = Path::new(DRIVER_FOLDER).join(LIBRARY_FOLDER).components().count() + 1;
        Self::open(library.ancestors().nth(depth).ok_or(io::ErrorKind::NotFound)?)
    }

    fn map(path: PathBuf, devices: PathBuf) -> io::Result<Self> {
        let file = open_for_writing(&path)?;
        let stale = || io::Error::other("this machine was made by another build; make it again");
        if file.metadata()?.len() != VERSION {
            return Err(stale());
        }
        // SAFETY: the mapping is a whole `State` and stays; any bytes are valid, and only its atomics change.
        let state = unsafe { &*sys::map(&file, size_of::<State>())?.cast::<State>() };
        if state.version == VERSION { Ok(Self { state, path, devices }) } else { Err(stale()) }
    }

    pub fn cards(&self) -> &'static [Card] {
        &self.state.description.cards[..self.state.description.card_count]
    }

    /// The cards whose nodes this process may open.
    pub fn granted_cards(&self) -> Vec<Card> {
        self.cards().iter().filter(|card| self.is_granted(card)).copied().collect()
    }

    pub(crate) fn is_granted(&self, card: &Card) -> bool {
        // No driver is behind a card's node, so ENXIO says that every check on the way has passed.
        !self.in_container()
            || match self.open_device(&format!("nvidia{}", card.minor)) {
                Ok(_) => true,
                Err(error) => error.raw_os_error() == Some(libc::ENXIO),
            }
    }

    pub fn open_device(&self, name: &str) -> io::Result<File> {
        open_for_writing(&self.devices.join(name))
    }

    pub fn in_container(&self) -> bool {
        self.path.starts_with(CONTAINER_FOLDER)
    }

    pub fn driver_version(&self) -> String {
        String::from_utf8_lossy(&self.state.description.driver_version).trim_end_matches('\0').into()
    }

    pub fn has(&self, quirk: u32) -> bool {
        self.state.description.quirks & quirk != 0
    }

    pub fn driver_branch(&self) -> u32 {
        self.driver_version().split('.').next().and_then(|branch| branch.parse().ok()).unwrap_or(u32::MAX)
    }

    pub(crate) fn reports_host_pids(&self) -> bool {
        self.has(quirk::NVML_HOST_PIDS) || self.driver_branch() < 570
    }

    /// How many of the next requests to open channels will fail.
    pub fn opens_to_fail(&self) -> &'static AtomicU64 {
        &self.state.opens_to_fail
    }

    /// How often work has found memory missing or wrong, or a copy could not be made.
    pub fn faults(&self) -> &'static AtomicU64 {
        &self.state.faults
    }

    pub fn hold(&self) -> &'static Hold {
        &self.state.hold
    }

    pub(crate) fn wall_clock_offset(&self) -> &'static AtomicU64 {
        &self.state.wall_clock_offset
    }

    pub(crate) fn account(&self) -> &'static Account {
        &self.state.account
    }

    pub(crate) fn timelines(&self) -> &'static Timelines {
        &self.state.timelines
    }

    /// Opens the file that holds a slot's lock. It is opened each time: programs close descriptors that are not theirs.
    pub(crate) fn open_locks(&self, slot: usize) -> io::Result<File> {
        open_for_writing(&self.path.with_file_name(lock_file(slot)))
    }
}

fn lock_file(slot: usize) -> String {
    format!("locks.{}", slot / SLOTS_PER_LOCK_FILE)
}

fn open_for_writing(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(path)
}
