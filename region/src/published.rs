//! A file that the host changes under running readers.
//!
//! It is mounted into containers, where a rename would not show, so it is changed in place. Words 0 to 2 hold a magic
//! number, a version and a sequence number, and two buffers follow from word 8, each with a checksum first. The host
//! fills the buffer that is not in use and then raises the sequence number, whose lowest bit names the current buffer.
//! A host that dies in between leaves the old content whole.

use alloc::vec::Vec;

use crate::Words;
use crate::words::word_at;

/// The byte offset of the sequence number. Limiters sleep on it as a 32-bit futex: wake them after publishing.
pub const SEQUENCE_OFFSET: usize = SEQUENCE * 8;

const SEQUENCE: usize = 2;
const BUFFERS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub magic: [u8; 8],
    pub version: u64,
    pub buffer_words: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged,
    Version(u64),
}

/// Bytes to `pwrite` at an offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// The live file's sequence number: a cheap way to learn that reading it would give nothing new.
pub fn sequence(file: &impl Words) -> u64 {
    file.load(SEQUENCE)
}

impl Format {
    /// The file's length in bytes.
    pub const fn size(self) -> usize {
        (BUFFERS + 2 * self.buffer_words) * 8
    }

    /// A new file. Here and in `publish`, the buffer's first word is left for the checksum.
    pub fn create(self, buffer: Vec<u64>) -> Vec<u8> {
        let mut file = to_bytes(&[u64::from_le_bytes(self.magic), self.version]);
        file.resize(BUFFERS * 8, 0);
        file.extend(self.sealed(buffer));
        file.resize(self.size(), 0);
        file
    }

    pub fn publish(self, file: &[u8], buffer: Vec<u64>) -> Result<[Write; 2], Unreadable> {
        self.check_header(|index| word_at(file, index))?;
        let next = word_at(file, SEQUENCE).wrapping_add(1);
        Ok([
            Write { offset: self.buffer_of(next) as u64 * 8, bytes: self.sealed(buffer) },
            Write { offset: SEQUENCE_OFFSET as u64, bytes: to_bytes(&[next]) },
        ])
    }

    /// The current buffer, and the sequence number that it belongs to.
    pub fn read(self, load: impl Fn(usize) -> u64) -> Result<(u64, Vec<u64>), Unreadable> {
        self.check_header(&load)?;
        loop {
            let sequence = load(SEQUENCE);
            let buffer: Vec<u64> = (0..self.buffer_words).map(|index| load(self.buffer_of(sequence) + index)).collect();
            // The host only writes this buffer again after it has moved the sequence on.
            if load(SEQUENCE) == sequence {
                return if buffer[0] == checksum(&buffer[1..]) {
                    Ok((sequence, buffer))
                } else {
                    Err(Unreadable::Damaged)
                };
            }
        }
    }

    fn check_header(self, load: impl Fn(usize) -> u64) -> Result<(), Unreadable> {
        match (load(0).to_le_bytes() == self.magic, load(1)) {
            (true, version) if version == self.version => Ok(()),
            (true, version) => Err(Unreadable::Version(version)),
            _ => Err(Unreadable::Damaged),
        }
    }

    fn buffer_of(self, sequence: u64) -> usize {
        BUFFERS + usize::from(sequence & 1 == 1) * self.buffer_words
    }

    fn sealed(self, mut buffer: Vec<u64>) -> Vec<u8> {
        buffer.resize(self.buffer_words, 0);
        buffer[0] = checksum(&buffer[1..]);
        to_bytes(&buffer)
    }
}

/// FNV-1a over words. It detects damage; the read-only mount is what stops forgery.
fn checksum(words: &[u64]) -> u64 {
    words.iter().fold(0xcbf2_9ce4_8422_2325, |sum, word| (sum ^ word).wrapping_mul(0x0100_0000_01b3))
}

pub(crate) fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
