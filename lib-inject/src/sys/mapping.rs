//! Memory that a card reads or writes too.

use linux_raw_sys::general::{
    MADV_DONTFORK, MADV_POPULATE_WRITE, MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE,
    MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE,
};
use syscalls::{Errno, Sysno, syscall};

use super::Fd;

const NO_FILE: Fd = Fd(-1);
const RESERVED: u32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// Mapped memory, seen as 32-bit registers. Outside it, a read gives zero and a write does nothing.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    start: u64,
    length: u64,
}

impl Registers {
    /// # Safety
    /// The memory is mapped for as long as the value is used, and allows each access that is made.
    #[cfg_attr(not(feature = "preload"), allow(dead_code))]
    pub unsafe fn new(start: u64, length: u64) -> Self {
        Self { start, length }
    }

    pub fn address(self) -> u64 {
        self.start
    }

    /// The part that starts at `offset`, if it has so many bytes.
    pub fn part(self, offset: u64, length: u64) -> Option<Self> {
        (offset.checked_add(length)? <= self.length && offset.is_multiple_of(4))
            .then_some(Self { start: self.start + offset, length })
    }

    pub fn read(self, offset: u64) -> u32 {
        // SAFETY: aligned, and inside the mapping.
        self.part(offset, 4).map_or(0, |word| unsafe { (word.start as *const u32).read_volatile() })
    }

    pub fn write(self, offset: u64, value: u32) {
        if let Some(word) = self.part(offset, 4) {
            // SAFETY: as above.
            unsafe { (word.start as *mut u32).write_volatile(value) }
        }
    }
}

/// Lets the card see every write so far before any later one, also those that the CPU would combine.
pub fn write_barrier() {
    // SAFETY: it only orders accesses.
    unsafe { core::arch::x86_64::_mm_mfence() }
}

/// A mapping of the limiter's own, which ends on drop. A forked child does not get it.
pub struct Mapping(Registers);

impl Mapping {
    pub fn of_file(file: Fd, offset: u64, length: u64) -> Result<Self, Errno> {
        Self::new(0, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset)
    }

    /// Zeroed memory that ends below `limit`. It is shared, so that a fork cannot make this process copy pinned pages.
    pub fn below(limit: u64, length: u64) -> Result<Self, Errno> {
        const STEP: u64 = 1 << 30;
        let flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        let at = |step| Self::new(limit - step * STEP, length, PROT_READ | PROT_WRITE, flags, NO_FILE, 0).ok();
        // An old kernel takes the address as a mere hint.
        (1..limit / STEP).filter_map(at).find(|mapping| mapping.address() + length <= limit).ok_or(Errno::ENOMEM)
    }

    /// Maps every page now. Failing that, they are mapped when first used.
    pub fn populate(&self) {
        // SAFETY: it changes no content.
        let _ = unsafe { syscall!(Sysno::madvise, self.0.start, self.0.length, MADV_POPULATE_WRITE) };
    }

    /// Valid for as long as the mapping is.
    pub fn registers(&self) -> Registers {
        self.0
    }

    pub fn address(&self) -> u64 {
        self.0.start
    }

    /// Keeps the addresses, and lets go of the pages and their page tables.
    pub fn into_reservation(self) -> Result<Reservation, Errno> {
        // SAFETY: the addresses are this value's own, and nothing reads them afterwards.
        unsafe {
            syscall!(Sysno::mmap, self.0.start, self.0.length, PROT_NONE, RESERVED | MAP_FIXED, NO_FILE.raw(), 0)
        }?;
        Ok(Reservation { address: self.0.start, _mapping: self })
    }

    fn new(at: u64, length: u64, access: u32, flags: u32, file: Fd, offset: u64) -> Result<Self, Errno> {
        // SAFETY: no flag that is given here replaces a mapping.
        unsafe {
            let start = syscall!(Sysno::mmap, at, length, access, flags, file.raw(), offset)? as u64;
            let mapping = Self(Registers { start, length });
            syscall!(Sysno::madvise, start, length, MADV_DONTFORK)?;
            Ok(mapping)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are this value's own.
        let _ = unsafe { syscall!(Sysno::munmap, self.0.start, self.0.length) };
    }
}

/// Addresses that nothing else in the process gets, so that the card can have them.
pub struct Reservation {
    pub address: u64,
    _mapping: Mapping,
}

impl Reservation {
    /// `alignment` is a power of two.
    pub fn new(length: u64, alignment: u64) -> Result<Self, Errno> {
        let mapping = Mapping::new(0, length + alignment, PROT_NONE, RESERVED, NO_FILE, 0)?;
        Ok(Self { address: mapping.address().next_multiple_of(alignment), _mapping: mapping })
    }
}
