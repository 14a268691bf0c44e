//! The policy's bytes, and how a new policy is published under running readers.
//!
//! The file is mounted into containers, where a rename would not show, so it is changed in place. It has a header and
//! two buffers. The host fills the buffer that is not in use and then raises the sequence number, whose lowest bit
//! names the current buffer. A host that dies in between leaves the old policy whole.
//!
//! | words | hold |
//! |---|---|
//! | 0, 1, 2 | magic, version, sequence number |
//! | 8 and 264 | a buffer each: checksum, log level, flags, number of cards, length of the log path |
//! | a buffer + 8 | 8 words a card: UUID (2), NVML index, memory limit, window (2), time slice, neighbours' caps |
//! | a buffer + 136 | the log path |

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use crate::words::word_at;
use crate::{GpuPolicy, GpuUuid, LogLevel, MAX_GPUS, MAX_LOG_PATH, Policy, Window, Words};

pub const VERSION: u64 = 1;
/// The file's length in bytes.
pub const SIZE: usize = (BUFFERS + 2 * BUFFER_WORDS) * 8;
/// The byte offset of the sequence number. Limiters sleep on it as a 32-bit futex: wake them after publishing.
pub const SEQUENCE_OFFSET: usize = SEQUENCE * 8;

const MAGIC: u64 = u64::from_le_bytes(*b"gsPOLICY");
const SEQUENCE: usize = 2;
const BUFFERS: usize = 8;
const BUFFER_WORDS: usize = 256;
const GPUS: usize = 8;
const GPU_WORDS: usize = 8;
const LOG_PATH: usize = GPUS + MAX_GPUS * GPU_WORDS;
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

/// Bytes to `pwrite` at an offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// The content of a new policy file.
pub fn create(policy: &Policy) -> Result<Vec<u8>, Error> {
    let mut file = to_bytes(&[MAGIC, VERSION]);
    file.resize(BUFFERS * 8, 0);
    file.extend(encode(policy)?);
    file.resize(SIZE, 0);
    Ok(file)
}

/// The writes that publish `policy` in a file that now holds `file`. Make them in order, one writer at a time.
pub fn publish(file: &[u8], policy: &Policy) -> Result<[Write; 2], Error> {
    check_header(|index| word_at(file, index))?;
    let next = word_at(file, SEQUENCE).wrapping_add(1);
    Ok([
        Write { offset: buffer_of(next) as u64 * 8, bytes: encode(policy)? },
        Write { offset: SEQUENCE_OFFSET as u64, bytes: to_bytes(&[next]) },
    ])
}

/// Reads a copy of the file.
pub fn parse(file: &[u8]) -> Result<Policy, Error> {
    read_with(|index| word_at(file, index)).map(|(_, policy)| policy)
}

/// Reads the live file, and gives the sequence number that the policy belongs to.
pub fn read(file: &impl Words) -> Result<(u64, Policy), Error> {
    read_with(|index| file.load(index))
}

/// The live file's sequence number: a cheap way to learn that [`read`] would give nothing new.
pub fn sequence(file: &impl Words) -> u64 {
    file.load(SEQUENCE)
}

fn read_with(load: impl Fn(usize) -> u64) -> Result<(u64, Policy), Error> {
    check_header(&load)?;
    loop {
        let sequence = load(SEQUENCE);
        let buffer: Vec<u64> = (0..BUFFER_WORDS).map(|index| load(buffer_of(sequence) + index)).collect();
        // The host only writes this buffer again after it has moved the sequence on.
        if load(SEQUENCE) == sequence {
            return decode(&buffer).map(|policy| (sequence, policy)).ok_or(Error::Damaged);
        }
    }
}

fn check_header(load: impl Fn(usize) -> u64) -> Result<(), Error> {
    match (load(0), load(1)) {
        (MAGIC, VERSION) => Ok(()),
        (MAGIC, version) => Err(Error::Version(version)),
        _ => Err(Error::Damaged),
    }
}

fn buffer_of(sequence: u64) -> usize {
    BUFFERS + usize::from(sequence & 1 == 1) * BUFFER_WORDS
}

fn encode(policy: &Policy) -> Result<Vec<u8>, Error> {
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
    let mut bytes = to_bytes(&words);
    bytes.extend(path);
    bytes.resize(BUFFER_WORDS * 8, 0);
    let sum = checksum((1..BUFFER_WORDS).map(|index| word_at(&bytes, index)));
    bytes[..8].copy_from_slice(&sum.to_le_bytes());
    Ok(bytes)
}

fn decode(buffer: &[u64]) -> Option<Policy> {
    let &[sum, level, flags, gpus, path_length] = buffer.first_chunk()?;
    if sum != checksum(buffer[1..].iter().copied()) {
        return None;
    }
    let gpus = buffer[GPUS..LOG_PATH].get(..usize::try_from(gpus).ok()?.checked_mul(GPU_WORDS)?)?;
    let path = to_bytes(&buffer[LOG_PATH..])[..MAX_LOG_PATH].get(..usize::try_from(path_length).ok()?)?.to_vec();
    Some(Policy {
        gpus: gpus.chunks(GPU_WORDS).map(decode_gpu).collect::<Option<_>>()?,
        log_level: *LogLevel::ALL.get(usize::try_from(level).ok()?)?,
        log_file: Some(String::from_utf8(path).ok()?).filter(|path| !path.is_empty()),
        allow_unknown_requests: flags & ALLOW_UNKNOWN_REQUESTS != 0,
        allow_denied_controls: flags & ALLOW_DENIED_CONTROLS != 0,
    })
}

fn decode_gpu(words: &[u64]) -> Option<GpuPolicy> {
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
    })
}

/// FNV-1a over words. It detects damage; the read-only mount is what stops forgery.
fn checksum(words: impl Iterator<Item = u64>) -> u64 {
    words.fold(0xcbf2_9ce4_8422_2325, |sum, word| (sum ^ word).wrapping_mul(0x0100_0000_01b3))
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
