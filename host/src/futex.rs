//! Wakes the limiters that sleep on a policy or a loan.

use std::fs::File;
use std::num::NonZeroUsize;

use gpuslice_region::published::SEQUENCE_OFFSET;
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// A futex in a file is the same one in every mapping of it, so this reaches the limiters in the container.
pub fn wake_limiters(file: &File) -> nix::Result<()> {
    const LENGTH: NonZeroUsize = NonZeroUsize::new(SEQUENCE_OFFSET + 8).unwrap();
    // SAFETY: the mapping is new and is ours alone until it is unmapped here. Only the kernel uses the address in it.
    unsafe {
        let start = mmap(None, LENGTH, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, file, 0)?;
        let sequence = start.byte_add(SEQUENCE_OFFSET).as_ptr();
        libc::syscall(libc::SYS_futex, sequence, libc::FUTEX_WAKE, libc::c_int::MAX);
        munmap(start, LENGTH.get())
    }
}
