//! Memory that the program and the card both reach. The calls are raw, as interposers do not see a real kernel's.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::atomic::AtomicU32;

use crate::sys;

/// A mapping of the kernel's own, which a forked child does not get.
struct Pages {
    address: u64,
    length: u64,
}

impl Pages {
    fn adopt(address: u64, length: u64) -> Self {
        // SAFETY: the mapping is ours, and a child's kernel starts afresh.
        unsafe { libc::syscall(libc::SYS_madvise, address, length, libc::MADV_DONTFORK) };
        Self { address, length }
    }

    fn word(&self, offset: u64) -> Option<&AtomicU32> {
        let inside = offset.is_multiple_of(4) && offset < self.length & !3;
        // SAFETY: the word is aligned, and mapped for as long as `self` lasts.
        inside.then(|| unsafe { AtomicU32::from_ptr((self.address + offset) as *mut u32) })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows from it any more.
        unsafe { libc::syscall(libc::SYS_munmap, self.address, self.length) };
    }
}

/// Registers, or video memory, as the CPU sees them.
pub(crate) struct Window(Pages);

impl Window {
    /// Puts new pages behind `fd`, where the program's next `mmap` finds them.
    pub fn behind(fd: RawFd, length: u64) -> io::Result<Self> {
        // SAFETY: the name is a C string, and the new descriptor is nobody else's. glibc 2.17 lacks the wrapper.
        let file = unsafe {
            match libc::syscall(libc::SYS_memfd_create, c"gpuslice-sim".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                new => File::from_raw_fd(new.try_into().map_err(io::Error::other)?),
            }
        };
        file.set_len(length)?;
        let pages = Pages::adopt(sys::map(&file, length.try_into().map_err(io::Error::other)?)? as u64, length);
        // SAFETY: the request gives this descriptor over to the mapping.
        match unsafe { libc::dup3(file.as_raw_fd(), fd, libc::O_CLOEXEC) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(Self(pages)),
        }
    }

    pub fn word(&self, offset: u64) -> Option<&AtomicU32> {
        self.0.word(offset)
    }
}

/// The program's pages, which stay in reach whatever it unmaps.
pub(crate) struct Pinned(Pages);

impl Pinned {
    /// Only shared mappings can be pinned here, and they need pages behind them to their end.
    pub fn new(address: u64, length: u64) -> io::Result<Self> {
        // SAFETY: with an old size of zero, this makes one more mapping of the same pages and changes no other.
        let pages = match unsafe { libc::syscall(libc::SYS_mremap, address, 0u64, length, libc::MREMAP_MAYMOVE) } {
            -1 => return Err(io::Error::last_os_error()),
            again => Pages::adopt(again.cast_unsigned(), length),
        };
        let last = pages.address + (length - 1) / 4096 * 4096;
        // SAFETY: it changes no byte.
        match unsafe { libc::syscall(libc::SYS_madvise, last, 4096u64, libc::MADV_POPULATE_WRITE) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(Self(pages)),
        }
    }

    pub fn length(&self) -> u64 {
        self.0.length
    }

    /// Lends some of the bytes to the card.
    pub fn with_bytes<T>(&self, offset: u64, length: usize, work: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let inside = offset.checked_add(length as u64)? <= self.0.length;
        // SAFETY: they are mapped, and the program leaves them alone until the card says that it is done.
        inside.then(|| work(unsafe { std::slice::from_raw_parts_mut((self.0.address + offset) as *mut u8, length) }))
    }

    pub fn word(&self, offset: u64) -> Option<&AtomicU32> {
        self.0.word(offset)
    }
}
