//! Binding the driver's libraries to the limiter where something else comes first.
//!
//! The executable and `LD_PRELOAD` come before `/etc/ld.so.preload`. tcmalloc has an `mmap` there that makes the system
//! call itself, so libcuda's managed memory would go uncharged. The rest of the program keeps what it was bound to.

use core::ffi::{c_int, c_ulong, c_void};
use core::ops::Range;
use core::ptr::{NonNull, null_mut};

use syscalls::Errno;

use super::elf::{self, ElfObject};
use crate::sys::libc;

/// The descriptor and the request of an `ioctl` that only the limiter's lets succeed.
pub const ECHO: (c_int, c_ulong) = (-1, 0x6770);

/// The limiter's own definitions. The exported names would stand for the process's first.
#[derive(Clone, Copy)]
pub struct Wrappers {
    pub ioctl: *const (),
    pub mmap: *const (),
    pub mmap64: *const (),
    pub munmap: *const (),
}

/// Has the chosen objects call the limiter.
///
/// # Safety
/// The loader has finished relocating them, and each wrapper has its namesake's signature.
pub unsafe fn bind(wrappers: Wrappers, chosen: impl Fn(&ElfObject) -> bool) -> Result<(), Errno> {
    let (mut outcome, takes_ioctl) = (Ok(()), ioctl_is_taken());
    // The walk holds the loader's lock, so no two threads change a page's protection at once.
    elf::each(|object| {
        for import in chosen(object).then(|| object.imports()).into_iter().flatten() {
            let ours = match import.name.to_bytes() {
                b"ioctl" if takes_ioctl => wrappers.ioctl,
                b"mmap" => wrappers.mmap,
                b"mmap64" => wrappers.mmap64,
                b"munmap" => wrappers.munmap,
                _ => continue,
            };
            if !own_span().contains(&import.target()) {
                // SAFETY: the caller's promise.
                outcome = outcome.and(unsafe { import.bind(ours as usize) });
            }
        }
    });
    outcome
}

/// Whether a library that is loaded now would get an `ioctl` that never comes to the limiter's. A wrapper that passes
/// calls on, as a tracer does, keeps its place.
pub fn ioctl_is_taken() -> bool {
    type IoctlFn = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;
    // SAFETY: DEFAULT is a handle, and the symbol has that type. To anyone but the limiter, the call has a bad
    // descriptor.
    unsafe {
        let Some(first) = libc::symbol(libc::DEFAULT, c"ioctl") else { return false };
        core::mem::transmute::<NonNull<c_void>, IoctlFn>(first)(ECHO.0, ECHO.1, null_mut()) != 0
    }
}

fn own_span() -> Range<usize> {
    let mut own = 0..0;
    elf::each(|object| {
        if object.span().contains(&(own_span as *const () as usize)) {
            own = object.span();
        }
    });
    own
}
