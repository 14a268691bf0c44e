//! Keeping the ledger and the swap file writable in a sandbox.
//!
//! `bwrap --ro-bind / /` remounts each mount below as read-only, the ledger too, and no process inside could then be
//! charged. The sandbox's maker has the limiter loaded like any program, so those mounts are left as they were.

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};

use gpuslice_region::{LEDGER_FILE, SWAP_FILE};
use linux_raw_sys::general::{MS_BIND, MS_RDONLY, MS_REMOUNT};

use super::next::{self, returning};
use super::own_path::own_path;

/// # Safety
/// As for the C library's `mount`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mount(
    source: *const c_char,
    target: *const c_char,
    kind: *const c_char,
    mut flags: c_ulong,
    data: *const c_void,
) -> c_int {
    let seals = c_ulong::from(MS_BIND | MS_REMOUNT | MS_RDONLY);
    returning(-1, || {
        // SAFETY: the caller's promise.
        unsafe {
            if flags & seals == seals && !target.is_null() && must_stay_writable(CStr::from_ptr(target)) {
                flags &= !c_ulong::from(MS_RDONLY);
            }
            next::mount(source, target, kind, flags, data)
        }
    })
}

/// By its path under the sandbox's root, which is not yet the process's own.
fn must_stay_writable(target: &CStr) -> bool {
    let folder = [LEDGER_FILE, SWAP_FILE]
        .iter()
        .find_map(|name| target.to_bytes().strip_suffix(name.as_bytes()))
        .and_then(|path| path.strip_suffix(b"/"));
    folder.is_some_and(|folder| own_path().is_some_and(|(own, _)| folder.ends_with(own.as_bytes())))
}
