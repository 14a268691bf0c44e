//! What the host allows a slice.

use alloc::string::String;
use alloc::vec::Vec;

use crate::GpuUuid;

/// The most cards in one slice.
pub const MAX_GPUS: usize = 16;
/// The longest path of a log file, in bytes.
pub const MAX_LOG_PATH: usize = 512;
/// What libcuda asks for. Equal slices keep it, and so stay level with programs outside any slice.
pub const DEFAULT_TIME_SLICE_US: u32 = 2048;

/// The limits of one slice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The slice's cards. The ledger counts by position in this list, so an update never reorders it.
    pub gpus: Vec<GpuPolicy>,
    pub log_level: LogLevel,
    /// Where the limiter logs, as a path in the container; stderr if there is none.
    pub log_file: Option<String>,
    /// Pass on a request whose layout the limiter does not know, instead of refusing it.
    pub allow_unknown_requests: bool,
    /// Run uncapped when the driver denies a control that the cap needs, instead of refusing the GPU.
    pub allow_denied_controls: bool,
}

/// The limits on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuPolicy {
    pub uuid: GpuUuid,
    /// The host's number for the card, for messages.
    pub nvml_index: u32,
    /// In bytes.
    pub memory_limit: Option<u64>,
    /// The compute cap, and where in each period it lies.
    pub window: Option<Window>,
    /// The sum of the other slices' caps on this card, if each has a cap and they leave this one's free.
    pub neighbours_percent: Option<u8>,
    /// The slice's turn on the card; `None` leaves the driver's default.
    pub time_slice_us: Option<u32>,
    /// With none, the slice has its whole limit and asks nobody.
    pub lending: Option<Lending>,
}

/// The slice asks the arbiter for what it holds above its reserve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lending {
    /// In bytes.
    pub reserve: u64,
    /// It is a borrower, whose memory may be swapped out. That of a slice with no `memory` never is.
    pub swaps: bool,
}

/// The part of each period in which a slice that is over its budget may run. It may wrap round the period's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// 0 to 99.
    pub start_percent: u8,
    /// The cap, 1 to 99.
    pub length_percent: u8,
}

/// How much the limiter says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogLevel {
    Off,
    /// Why the GPU itself is refused.
    Error,
    /// Refused allocations too.
    #[default]
    Warn,
    /// Limits as they are read, and changes of the gate.
    Info,
    /// Each charge and credit.
    Debug,
}

impl LogLevel {
    /// Every level, quietest first.
    pub const ALL: [Self; 5] = [Self::Off, Self::Error, Self::Warn, Self::Info, Self::Debug];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Error => "error",
            Self::Warn => "warn",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }
}
