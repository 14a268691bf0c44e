//! What the hook reads of an image's 64-bit little-endian ELF files, which may hold anything.

use std::fs::File;
use std::os::unix::fs::FileExt;

const MAGIC: &[u8] = b"\x7fELF\x02\x01";
const PT_INTERP: u64 = 3;
const SHT_NOTE: u64 = 7;
const MAX_HEADERS: usize = 128;
const LARGEST_NOTE: u64 = 4096;

/// The loader that the file names, if it names one; `None` for a file of another kind.
pub fn interpreter(file: &File) -> Option<Option<String>> {
    let table = table(file, 32, 56, 56)?;
    let Some(segment) = table.chunks_exact(56).find(|segment| number(segment, 0, 4) == Some(PT_INTERP)) else {
        return Some(None);
    };
    let path = read(file, number(segment, 8, 8)?, 256)?;
    Some(Some(String::from_utf8_lossy(path.split(|&byte| byte == 0).next()?).into()))
}

/// The content of each section of notes.
pub fn notes(file: &File) -> Vec<Vec<u8>> {
    let table = table(file, 40, 60, 64).unwrap_or_default();
    let content = |section: &[u8]| {
        read(file, number(section, 24, 8)?, number(section, 32, 8)?.min(LARGEST_NOTE).try_into().ok()?)
    };
    table.chunks_exact(64).filter(|section| number(section, 4, 4) == Some(SHT_NOTE)).filter_map(content).collect()
}

/// A table of headers, by where the file's own header has its offset and its count.
fn table(file: &File, offset_at: usize, count_at: usize, entry_bytes: usize) -> Option<Vec<u8>> {
    let head = read(file, 0, 64).filter(|head| head.starts_with(MAGIC))?;
    let count = usize::try_from(number(&head, count_at, 2)?).ok()?.min(MAX_HEADERS);
    read(file, number(&head, offset_at, 8)?, entry_bytes * count)
}

fn number(bytes: &[u8], at: usize, length: usize) -> Option<u64> {
    Some(bytes.get(at..at + length)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

pub fn read(file: &File, offset: u64, most: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; most];
    let length = file.read_at(&mut bytes, offset).ok()?;
    bytes.truncate(length);
    Some(bytes)
}
