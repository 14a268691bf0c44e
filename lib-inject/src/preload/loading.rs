//! Keeping the driver's libraries in front of the limiter when the program loads them.
//!
//! A library that is loaded with `RTLD_DEEPBIND` takes `ioctl` straight from the C library, past every preloaded one.
//! Julia loads libraries so by default. So the flag is dropped for the driver's libraries, and for no others.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{NonNull, null_mut};

use super::next;

const RTLD_DEEPBIND: c_int = 8;
const DRIVER_LIBRARIES: [&[u8]; 2] = [b"libcuda.so", b"libnvidia-"];

/// Returned in `rax` and `rdx`.
#[repr(C)]
struct Onward {
    next: *mut c_void,
    flags: c_int,
}

/// The next `dlopen` finds `$ORIGIN` and the search path by its return address, so this jumps to it and does not call.
///
/// # Safety
/// As for the C library's `dlopen`.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    core::arch::naked_asm!(
        "push rdi",
        "call {onward}",
        "pop rdi",
        "mov esi, edx",
        "test rax, rax",
        "jz 2f",
        "jmp rax",
        "2: ret",
        onward = sym onward,
    )
}

/// # Safety
/// `path` is null or a C string.
unsafe extern "C" fn onward(path: *const c_char, mut flags: c_int) -> Onward {
    // SAFETY: the caller's promise.
    if flags & RTLD_DEEPBIND != 0 && !path.is_null() && is_the_drivers(unsafe { CStr::from_ptr(path) }) {
        flags &= !RTLD_DEEPBIND;
    }
    Onward { next: next::dlopen().map_or(null_mut(), NonNull::as_ptr), flags }
}

fn is_the_drivers(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    DRIVER_LIBRARIES.iter().any(|library| name.starts_with(library))
}
