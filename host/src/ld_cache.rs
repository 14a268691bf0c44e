//! glibc's `/etc/ld.so.cache`, read and written without `ldconfig`, which would have to run on an image's files.

#![forbid(unsafe_code)]

use std::cmp::Ordering;

pub use gpuslice_region::ld_cache::PATH;
use gpuslice_region::ld_cache::{self, ENTRY_BYTES, HEADER_BYTES, MAGIC, NATIVE};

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

pub fn parse(file: &[u8]) -> Vec<Entry> {
    let owned =
        |ld_cache::Entry { name, path, flags, hwcap }| Entry { name: name.into(), path: path.into(), flags, hwcap };
    ld_cache::entries(file).map(owned).collect()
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
        let file =
            [ld_cache::OLD_MAGIC, &[0], &2u32.to_le_bytes(), &[0; 24], &merge(Vec::new(), entries.clone())].concat();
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
