//! The policy's bytes, as a [published](crate::published) file.
//!
//! | a buffer's words | hold |
//! |---|---|
//! | 0 to 4 | checksum, log level, flags, number of cards, length of the log path |
//! | from 8 | 8 words a card: UUID (2), NVML index, memory limit, window (2), time slice, neighbours' caps |
//! | from 136 | the log path |
//! | from 200 | a word a card: zero if it never asks the arbiter, else two flags and its reserve |

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use crate::published::{Format, Unreadable, to_bytes};
pub use crate::published::{SEQUENCE_OFFSET, Write, sequence};
use crate::words::word_at;
use crate::{GpuPolicy, GpuUuid, Lending, LogLevel, MAX_GPUS, MAX_LOG_PATH, Policy, Window, Words};

pub const VERSION: u64 = 1;
/// The file's length in bytes.
pub const SIZE: usize = FORMAT.size();

const FORMAT: Format = Format { magic: *b"gsPOLICY", version: VERSION, buffer_words: 256 };
const GPUS: usize = 8;
const GPU_WORDS: usize = 8;
const LOG_PATH: usize = GPUS + MAX_GPUS * GPU_WORDS;
const LENDING: usize = LOG_PATH + MAX_LOG_PATH / 8;
const ASKS: u64 = 1 << 63;
const SWAPS: u64 = 1 << 62;
const NO_LIMIT: u64 = u64::MAX;
const ALLOW_UNKNOWN_REQUESTS: u64 = 1;
const ALLOW_DENIED_CONTROLS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Damaged,
    Version(u64),
    TooManyGpus,
    LogPathTooLong,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Damaged => f.write_str("the policy is damaged"),
            Self::Version(found) => write!(f, "the policy has version {found}, and this build reads {VERSION}"),
            Self::TooManyGpus => write!(f, "a slice has at most {MAX_GPUS} GPUs"),
            Self::LogPathTooLong => write!(f, "the log file's path has at most {MAX_LOG_PATH} bytes"),
        }
    }
}

impl core::error::Error for Error {}

impl From<Unreadable> for Error {
    fn from(why: Unreadable) -> Self {
        match why {
            Unreadable::Damaged => Self::Damaged,
            Unreadable::Version(found) => Self::Version(found),
        }
    }
}

/// The content of a new policy file.
pub fn create(policy: &Policy) -> Result<Vec<u8>, Error> {
    Ok(FORMAT.create(encode(policy)?))
}

/// The writes that publish `policy` in a file that now holds `file`. Make them in order, one writer at a time.
pub fn publish(file: &[u8], policy: &Policy) -> Result<[Write; 2], Error> {
    Ok(FORMAT.publish(file, encode(policy)?)?)
}

/// Reads a copy of the file.
pub fn parse(file: &[u8]) -> Result<Policy, Error> {
    read_with(|index| word_at(file, index)).map(|(_, policy)| policy)
}

/// Reads the live file, and gives the sequence number that the policy belongs to.
pub fn read(file: &impl Words) -> Result<(u64, Policy), Error> {
    read_with(|index| file.load(index))
}

fn read_with(load: impl Fn(usize) -> u64) -> Result<(u64, Policy), Error> {
    let (sequence, buffer) = FORMAT.read(load)?;
    decode(&buffer).map(|policy| (sequence, policy)).ok_or(Error::Damaged)
}

fn encode(policy: &Policy) -> Result<Vec<u64>, Error> {
    let path = policy.log_file.as_deref().unwrap_or_default().as_bytes();
    if policy.gpus.len() > MAX_GPUS {
        return Err(Error::TooManyGpus);
    }
    if path.len() > MAX_LOG_PATH {
        return Err(Error::LogPathTooLong);
    }
    let flags = u64::from(policy.allow_unknown_requests) * ALLOW_UNKNOWN_REQUESTS
        + u64::from(policy.allow_denied_controls) * ALLOW_DENIED_CONTROLS;
    let mut words = vec![0, policy.log_level as u64, flags, policy.gpus.len() as u64, path.len() as u64];
    words.resize(GPUS, 0);
    for gpu in &policy.gpus {
        let (start, length) = gpu.window.map_or((0, 0), |window| (window.start_percent, window.length_percent));
        words.extend([
            word_at(&gpu.uuid.0, 0),
            word_at(&gpu.uuid.0, 1),
            gpu.nvml_index.into(),
            gpu.memory_limit.unwrap_or(NO_LIMIT),
            start.into(),
            length.into(),
            gpu.time_slice_us.unwrap_or(0).into(),
            gpu.neighbours_percent.unwrap_or(0).into(),
        ]);
    }
    words.resize(LOG_PATH, 0);
    let mut path = path.to_vec();
    path.resize(MAX_LOG_PATH, 0);
    words.extend((0..MAX_LOG_PATH / 8).map(|index| word_at(&path, index)));
    let lending = |Lending { reserve, swaps }| ASKS + u64::from(swaps) * SWAPS + reserve.min(SWAPS - 1);
    words.extend(policy.gpus.iter().map(|gpu| gpu.lending.map_or(0, lending)));
    Ok(words)
}

fn decode(buffer: &[u64]) -> Option<Policy> {
    let &[_, level, flags, gpus, path_length] = buffer.first_chunk()?;
    let gpus = buffer[GPUS..LOG_PATH].get(..usize::try_from(gpus).ok()?.checked_mul(GPU_WORDS)?)?;
    let path = to_bytes(&buffer[LOG_PATH..])[..MAX_LOG_PATH].get(..usize::try_from(path_length).ok()?)?.to_vec();
    Some(Policy {
        gpus: gpus.chunks(GPU_WORDS).zip(&buffer[LENDING..]).map(decode_gpu).collect::<Option<_>>()?,
        log_level: *LogLevel::ALL.get(usize::try_from(level).ok()?)?,
        log_file: Some(String::from_utf8(path).ok()?).filter(|path| !path.is_empty()),
        allow_unknown_requests: flags & ALLOW_UNKNOWN_REQUESTS != 0,
        allow_denied_controls: flags & ALLOW_DENIED_CONTROLS != 0,
    })
}

fn decode_gpu((words, &lending): (&[u64], &u64)) -> Option<GpuPolicy> {
    let &[low, high, nvml_index, limit, start, length, time_slice, neighbours] = words.first_chunk()?;
    let window = match (u8::try_from(start).ok()?, u8::try_from(length).ok()?) {
        // A window of the whole period is no cap.
        (_, 0 | 100) => None,
        (start_percent @ 0..100, length_percent @ 1..100) => Some(Window { start_percent, length_percent }),
        _ => return None,
    };
    Some(GpuPolicy {
        uuid: GpuUuid((u128::from(high) << 64 | u128::from(low)).to_le_bytes()),
        nvml_index: nvml_index.try_into().ok()?,
        memory_limit: Some(limit).filter(|&limit| limit != NO_LIMIT),
        window,
        neighbours_percent: Some(neighbours.try_into().ok()?).filter(|&percent| percent != 0),
        time_slice_us: Some(time_slice.try_into().ok()?).filter(|&us| us != 0),
        lending: (lending & ASKS != 0).then_some(Lending { reserve: lending % SWAPS, swaps: lending & SWAPS != 0 }),
    })
}
