//! glibc's `/etc/ld.so.cache`, read and written without `ldconfig`, which would have to run on an image's files.

#![forbid(unsafe_code)]

use std::cmp::Ordering;
use std::ffi::CStr;

pub const PATH: &str = "/etc/ld.so.cache";

/// Every glibc since 2.2 reads this format. Before 2.32, `ldconfig` wrote a table in an older one ahead of it.
const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;
/// An ELF library for libc 6, and this machine's 64-bit ABI.
const NATIVE: u32 = if cfg!(target_arch = "aarch64") { 0x0a03 } else { 0x0303 };
/// Marks a variant under `glibc-hwcaps`, whose name is in a section that is not kept. The plain library remains.
const HWCAPS_VARIANT: u64 = 1 << 62;
/// Bounds on what a crafted cache can make us hold. Real ones have a few thousand entries.
const MOST_ENTRIES: usize = 32_768;
const LONGEST_STRING: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub path: String,
    flags: u32,
    hwcap: u64,
}

impl Entry {
    pub fn native(name: String, path: String) -> Self {
        Self { name, path, flags: NATIVE, hwcap: 0 }
    }

    pub fn is_native(&self) -> bool {
        self.flags == NATIVE
    }
}

/// The entries that can be read. The loader, too, treats a damaged cache as an empty one.
pub fn parse(file: &[u8]) -> Vec<Entry> {
    let start = match word(file, 12) {
        Some(old_entries) if file.starts_with(OLD_MAGIC) => (16 + 12 * old_entries as usize).next_multiple_of(8),
        _ => 0,
    };
    let Some(cache) = file.get(start..).filter(|cache| cache.starts_with(MAGIC)) else { return Vec::new() };
    let string = |offset: u32| {
        let rest = cache.get(offset as usize..)?;
        Some(CStr::from_bytes_until_nul(&rest[..rest.len().min(LONGEST_STRING)]).ok()?.to_str().ok()?.to_owned())
    };
    let entry = |bytes: &[u8]| {
        let hwcap = u64::from_le_bytes(*bytes.last_chunk()?);
        Some(Entry { flags: word(bytes, 0)?, name: string(word(bytes, 4)?)?, path: string(word(bytes, 8)?)?, hwcap })
    };
    let count = (word(cache, MAGIC.len()).unwrap_or(0) as usize).min(MOST_ENTRIES);
    let table = cache.get(HEADER_BYTES..).unwrap_or_default().chunks_exact(ENTRY_BYTES).take(count);
    table.filter_map(entry).filter(|entry| entry.hwcap & HWCAPS_VARIANT == 0).collect()
}

/// A cache in which `ours` come before any of `theirs` with the same name.
pub fn merge(ours: Vec<Entry>, mut theirs: Vec<Entry>) -> Vec<u8> {
    theirs.retain(|entry| !ours.contains(entry));
    let mut entries = ours;
    entries.extend(theirs);
    // The loader bisects a table in descending order, and takes the first entry of a name.
    entries.sort_by(|a, b| compare(b.name.as_bytes(), a.name.as_bytes()));

    let offset = |bytes: usize| u32::try_from(bytes).unwrap_or(u32::MAX).to_le_bytes();
    let strings_start = HEADER_BYTES + entries.len() * ENTRY_BYTES;
    let (mut table, mut strings) = (Vec::new(), Vec::new());
    for entry in &entries {
        table.extend(entry.flags.to_le_bytes());
        for text in [&entry.name, &entry.path] {
            table.extend(offset(strings_start + strings.len()));
            strings.extend_from_slice(text.as_bytes());
            strings.push(0);
        }
        table.extend([0; 4]);
        table.extend(entry.hwcap.to_le_bytes());
    }
    let mut file = [MAGIC, &offset(entries.len()), &offset(strings.len())].concat();
    file.resize(HEADER_BYTES, 0);
    [file, table, strings].concat()
}

/// The loader's order of names: a run of digits is a number, and ranks above any other character.
fn compare(mut a: &[u8], mut b: &[u8]) -> Ordering {
    fn token(name: &mut &[u8]) -> (bool, u64) {
        let digits = name.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let (head, rest) = name.split_at(digits.max(1));
        *name = rest;
        let number = |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0'));
        if digits == 0 { (false, head[0].into()) } else { (true, head.iter().fold(0, number)) }
    }
    while !a.is_empty() && !b.is_empty() {
        match token(&mut a).cmp(&token(&mut b)) {
            Ordering::Equal => {}
            order => return order,
        }
    }
    a.len().cmp(&b.len())
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry(name: &str, folder: &str) -> Entry {
        Entry::native(name.into(), format!("{folder}/{name}"))
    }

    #[test]
    fn the_hosts_own_cache_keeps_the_order_that_ldconfig_gave_it() {
        let entries = parse(&std::fs::read(PATH).unwrap());
        assert!(entries.iter().any(|entry| entry.name == "libc.so.6" && entry.is_native()));
        assert_eq!(parse(&merge(Vec::new(), entries.clone())), entries);
    }

    #[test]
    fn our_library_comes_first_and_only_once() {
        let ours = entry("libcuda.so.1", "/ours");
        let theirs = vec![entry("libz.so.1", "/lib"), entry("libcuda.so.1", "/stale"), ours.clone()];
        let paths: Vec<_> = parse(&merge(vec![ours], theirs)).into_iter().map(|entry| entry.path).collect();
        assert_eq!(paths, ["/lib/libz.so.1", "/ours/libcuda.so.1", "/stale/libcuda.so.1"]);
    }

    #[test]
    fn a_cache_behind_the_old_table_is_read() {
        let entries = vec![entry("liba.so.10", "/lib"), entry("liba.so.9", "/lib")];
        let file = [OLD_MAGIC, &[0], &2u32.to_le_bytes(), &[0; 24], &merge(Vec::new(), entries.clone())].concat();
        assert_eq!(parse(&file), entries);
    }

    proptest! {
        #[test]
        fn any_bytes_can_be_merged(tail in prop::collection::vec(0u8..100, 0..400)) {
            let merged = merge(vec![entry("libcuda.so.1", "/ours")], parse(&[MAGIC, &tail].concat()));
            prop_assert!(parse(&merged).contains(&entry("libcuda.so.1", "/ours")));
        }
    }
}
