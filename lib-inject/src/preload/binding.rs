//! Binding the driver's libraries to the limiter where something else comes first.
//!
//! The executable and `LD_PRELOAD` come before `/etc/ld.so.preload`. tcmalloc has an `mmap` there that makes the system
//! call itself, so libcuda's managed memory would go uncharged. The rest of the program keeps what it was bound to.

use core::ops::Range;

use syscalls::Errno;

use super::objects::{self, Object};
use crate::sys::libc;

/// Has the chosen objects call the limiter.
///
/// # Safety
/// The loader has finished relocating them.
pub unsafe fn bind(chosen: impl Fn(&Object) -> bool) -> Result<(), Errno> {
    let mut outcome = Ok(());
    // The walk holds the loader's lock, so no two threads change a page's protection at once.
    objects::each(|object| {
        for import in chosen(object).then(|| object.imports()).into_iter().flatten() {
            let ours = match import.name.to_bytes() {
                b"ioctl" => super::serve_ioctl as *const (),
                b"mmap" => super::serve_mmap as *const (),
                b"mmap64" => super::serve_mmap64 as *const (),
                b"munmap" => super::serve_munmap as *const (),
                _ => continue,
            };
            if !own_span().contains(&import.target()) {
                // SAFETY: each has its namesake's signature; the rest is the caller's promise.
                outcome = outcome.and(unsafe { import.bind(ours as usize) });
            }
        }
    });
    outcome
}

/// Whether a library that is loaded now would get another `ioctl` than the limiter's.
pub fn ioctl_is_taken() -> bool {
    // SAFETY: DEFAULT is a handle.
    let first = unsafe { libc::symbol(libc::DEFAULT, c"ioctl") };
    first.is_some_and(|first| !own_span().contains(&first.addr().get()))
}

fn own_span() -> Range<usize> {
    let mut own = 0..0;
    objects::each(|object| {
        if object.span().contains(&(own_span as *const () as usize)) {
            own = object.span();
        }
    });
    own
}
