//! Where the limiter lies.

use core::ffi::{CStr, c_char, c_int, c_void};

use crate::sys;

/// The folder that this library was loaded from, which also holds the policy and the ledger, and its name there.
pub fn own_path() -> Option<(&'static str, &'static str)> {
    type Dladdr = unsafe extern "C" fn(*const c_void, *mut [*const c_char; 4]) -> c_int;
    let mut info = [core::ptr::null(); 4];
    // SAFETY: `dladdr` fills four pointers, of which the first is the path of this library, which is never unloaded.
    let path = unsafe {
        sys::libc::symbol(sys::libc::DEFAULT, c"dladdr")
            .map(|dladdr| core::mem::transmute::<core::ptr::NonNull<c_void>, Dladdr>(dladdr))
            .filter(|dladdr| dladdr(own_path as *const c_void, &raw mut info) != 0 && !info[0].is_null())
            .map(|_| CStr::from_ptr(info[0]))
    };
    path?.to_str().ok()?.rsplit_once('/')
}
