//! Reading glibc's `/etc/ld.so.cache`, in which the hook lists the driver and the limiter looks it up.

use core::ffi::CStr;

pub const PATH: &str = "/etc/ld.so.cache";
/// A link to the limiter, beside it. A loader that never reads the cache, as Nix's, is given this name to preload, and
/// by it the limiter knows to look the driver up.
pub const LIMITER_FOR_OTHER_LOADERS: &str = "libgpuslice-nix.so";

/// Every glibc since 2.2 reads this format. Before 2.32, `ldconfig` wrote a table in an older one ahead of it.
pub const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
pub const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
pub const HEADER_BYTES: usize = 48;
pub const ENTRY_BYTES: usize = 24;
/// An ELF library for libc 6, and this machine's 64-bit ABI.
pub const NATIVE: u32 = if cfg!(target_arch = "aarch64") { 0x0a03 } else { 0x0303 };
/// Marks a variant under `glibc-hwcaps`, whose name is in a section that is not kept. The plain library remains.
const HWCAPS_VARIANT: u64 = 1 << 62;
/// Bounds on what a crafted cache can make us hold. Real ones have a few thousand entries.
const MAX_ENTRIES: usize = 32_768;
const MAX_STRING: usize = 1024;

pub struct Entry<'a> {
    pub name: &'a str,
    pub path: &'a str,
    pub flags: u32,
    pub hwcap: u64,
}

/// The entries that can be read, in the loader's order. The loader, too, treats a damaged cache as an empty one.
pub fn entries(file: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let start = match word(file, 12) {
        Some(old_entries) if file.starts_with(OLD_MAGIC) => (16 + 12 * old_entries as usize).next_multiple_of(8),
        _ => 0,
    };
    let cache = file.get(start..).filter(|cache| cache.starts_with(MAGIC)).unwrap_or_default();
    let string = move |offset: u32| {
        let rest = cache.get(offset as usize..)?;
        CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_STRING)]).ok()?.to_str().ok()
    };
    let entry = move |bytes: &[u8]| {
        let hwcap = u64::from_le_bytes(*bytes.last_chunk()?);
        Some(Entry { flags: word(bytes, 0)?, name: string(word(bytes, 4)?)?, path: string(word(bytes, 8)?)?, hwcap })
    };
    let count = (word(cache, MAGIC.len()).unwrap_or(0) as usize).min(MAX_ENTRIES);
    let table = cache.get(HEADER_BYTES..).unwrap_or_default().chunks_exact(ENTRY_BYTES).take(count);
    table.filter_map(entry).filter(|entry| entry.hwcap & HWCAPS_VARIANT == 0)
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}
