//! Spares NVML most of its page faults.
//!
//! NVML of driver 580 has 14 MiB of `.bss`, and `nvmlInit` writes to all of it. In pages of 4 KiB that takes longer than
//! all else that it does, and a container's start waits for it.

use std::ops::Range;
use std::path::Path;
use std::ptr::{NonNull, without_provenance_mut};

use libloading::Library;
use nix::sys::mman::{MmapAdvise, madvise};

/// Loads a library, and asks for huge pages for its `.bss`. That holds until the library is dropped.
///
/// It is only advice, so nothing is an error: whoever loads the library next reports what is wrong with it.
pub fn load(path: &Path) -> Option<Library> {
    // SAFETY: the library is the host's driver.
    let library = unsafe { Library::new(path) }.ok()?;
    let bss = bss(&std::fs::read_to_string("/proc/self/maps").ok()?, path)?;
    // SAFETY: this advice changes the content of no page.
    unsafe { madvise(NonNull::new(without_provenance_mut(bss.start))?, bss.len(), MmapAdvise::MADV_HUGEPAGE) }.ok()?;
    Some(library)
}

/// The mapping with no name that begins where the library's last one ends.
fn bss(maps: &str, library: &Path) -> Option<Range<usize>> {
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let (before, after) = maps.rsplit_once(&format!(" {}\n", library.display()))?;
    let data = range(before.lines().next_back()?)?;
    let nameless = after.lines().next().filter(|line| line.split_ascii_whitespace().count() == 5)?;
    range(nameless).filter(|bss| bss.start == data.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_nameless_mapping_that_adjoins_the_library_is_its_bss() {
        let library =
            "1000-2000 r-xp 00000000 fe:00 7     /lib/ml.so\n2000-3000 rw-p 00001000 fe:00 7     /lib/ml.so\n";
        let before = |next: &str| bss(&format!("{library}{next}"), "/lib/ml.so".as_ref());
        assert_eq!(before("3000-9000 rw-p 00000000 00:00 0 \n"), Some(0x3000..0x9000));
        assert_eq!(before("4000-9000 rw-p 00000000 00:00 0 \n"), None);
        assert_eq!(before("3000-9000 r--p 00000000 fe:00 8     /lib/other.so\n"), None);
        assert_eq!(before(""), None);
    }
}
