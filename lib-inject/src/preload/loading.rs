//! Keeping the driver's libraries in front of the limiter when the program loads them.
//!
//! A library that is loaded with `RTLD_DEEPBIND` takes `ioctl` straight from the C library, past every preloaded one.
//! Julia loads libraries so by default. So the flag is dropped for the driver's libraries, and for no others.
//!
//! In two rare cases the limiter loads such a library itself: where the loader would not find it, and where it would
//! get another `ioctl`.

use alloc::ffi::CString;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{NonNull, null_mut};

use gpuslice_region::ld_cache::{self, LIMITER_FOR_OTHER_LOADERS};
use linux_raw_sys::general::O_RDONLY;

use super::own_path::own_path;
use super::wrappers::wrappers;
use super::{binding, next};
use crate::sys::File;

type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

const RTLD_DEEPBIND: c_int = 8;
const DRIVER_LIBRARIES: [&[u8]; 10] = [
    b"libcuda.so",
    b"libnvidia-",
    b"libnvcuvid.so",
    b"libcudadebugger.so",
    b"libnvoptix.so",
    b"libvdpau_nvidia.so",
    b"libGLX_nvidia.so",
    b"libEGL_nvidia.so",
    b"libGLESv2_nvidia.so",
    b"libGLESv1_CM_nvidia.so",
];

/// Returned in `rax` and `rdx`.
#[repr(C)]
struct Onward {
    /// Null if `dlopen` is to return at once.
    next: *mut c_void,
    /// The flags for the next `dlopen`, or else what to return.
    flags_or_handle: usize,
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
        "2: mov rax, rdx",
        "ret",
        onward = sym onward,
    )
}

/// # Safety
/// `path` is null or a C string.
unsafe extern "C" fn onward(path: *const c_char, mut flags: c_int) -> Onward {
    let Some(next) = next::dlopen() else { return Onward { next: null_mut(), flags_or_handle: 0 } };
    // SAFETY: the caller's promise.
    if let Some(path) = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }).filter(|path| is_the_drivers(path)) {
        flags &= !RTLD_DEEPBIND;
        // SAFETY: that is the type of `dlopen`.
        if let Some(handle) = unsafe { load(core::mem::transmute::<NonNull<c_void>, Dlopen>(next), path, flags) } {
            return Onward { next: null_mut(), flags_or_handle: handle.addr().get() };
        }
    }
    Onward { next: next.as_ptr(), flags_or_handle: flags.cast_unsigned() as usize }
}

/// Loads one of the driver's libraries, if that cannot be left to the program's own call.
///
/// # Safety
/// `dlopen` is the next one.
unsafe fn load(dlopen: Dlopen, path: &CStr, flags: c_int) -> Option<NonNull<c_void>> {
    let ignores_cache = own_path().is_some_and(|(_, name)| name == LIMITER_FOR_OTHER_LOADERS);
    if !ignores_cache && !binding::ioctl_is_taken() {
        return None;
    }
    // SAFETY: the program asked for this library. glibc's handle is a `link_map`, which starts with the base address,
    // and the library is relocated by the time that `dlopen` returns.
    unsafe {
        let open = |path: &CStr| NonNull::new(dlopen(path.as_ptr(), flags));
        let handle = open(path).or_else(|| open(&in_cache(path)?))?;
        let base = handle.cast::<usize>().read();
        // Should this fail, CUDA is refused when it starts.
        let _ = binding::bind(wrappers(), |object| object.base == base);
        Some(handle)
    }
}

fn in_cache(name: &CStr) -> Option<CString> {
    let cache = File::open(ld_cache::PATH, O_RDONLY).ok()?.read_to_end().ok()?;
    let mut native = ld_cache::entries(&cache).filter(|entry| entry.flags == ld_cache::NATIVE);
    CString::new(native.find(|entry| entry.name.as_bytes() == name.to_bytes())?.path).ok()
}

pub fn is_the_drivers(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    DRIVER_LIBRARIES.iter().any(|library| name.starts_with(library))
}
