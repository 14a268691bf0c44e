//! The next definition of each function that the limiter wraps, and the C convention for errors.

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use core::mem::transmute;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use syscalls::{Errno, Sysno, syscall};

use crate::sys;

type IoctlFn = unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int;
type Mmap = unsafe extern "C" fn(usize, usize, c_int, c_int, c_int, i64) -> u64;
type Munmap = unsafe extern "C" fn(usize, usize) -> c_int;
type Mount = unsafe extern "C" fn(*const c_char, *const c_char, *const c_char, c_ulong, *const c_void) -> c_int;

const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;

/// `mmap` or `mmap64`: another interposer may wrap only one of them.
#[derive(Clone, Copy)]
pub enum Mapping {
    Plain,
    Large,
}

struct Next(&'static CStr, AtomicPtr<c_void>);

static IOCTL: Next = Next(c"ioctl", AtomicPtr::new(null_mut()));
static MMAP: [Next; 2] = [Next(c"mmap", AtomicPtr::new(null_mut())), Next(c"mmap64", AtomicPtr::new(null_mut()))];
static MUNMAP: Next = Next(c"munmap", AtomicPtr::new(null_mut()));
static MOUNT: Next = Next(c"mount", AtomicPtr::new(null_mut()));
static DLOPEN: Next = Next(c"dlopen", AtomicPtr::new(null_mut()));
static FOUND: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

/// Looks the functions up. Never from `mmap`: `dlsym` may allocate, and an allocator may be the caller. Until this has
/// run, and in a program that has no `dlsym` and so no other interposer, calls go straight to the kernel.
pub fn find() {
    if !FOUND.load(Acquire) {
        for Next(name, address) in [&IOCTL, &MMAP[0], &MMAP[1], &MUNMAP, &MOUNT] {
            // SAFETY: RTLD_NEXT is a handle.
            address.store(
                unsafe { sys::libc::symbol(RTLD_NEXT, name) }.map_or(null_mut(), |found| found.as_ptr()),
                Relaxed,
            );
        }
        FOUND.store(true, Release);
    }
}

/// The next `dlopen`. It is looked up at its first use, since most programs never call it.
pub fn dlopen() -> Option<NonNull<c_void>> {
    let found = NonNull::new(DLOPEN.1.load(Relaxed))
        // SAFETY: RTLD_NEXT is a handle.
        .or_else(|| unsafe { sys::libc::symbol(RTLD_NEXT, DLOPEN.0) })
        .or_else(|| sys::libc::of_libdl(DLOPEN.0))?;
    DLOPEN.1.store(found.as_ptr(), Relaxed);
    Some(found)
}

/// Gives a result to C: `failed` and `errno` on an error, and otherwise `errno` as the program left it.
pub fn returning<T>(failed: T, call: impl FnOnce() -> Result<T, Errno>) -> T {
    let before = errno();
    let outcome = call();
    // SAFETY: this thread's own errno.
    unsafe { __errno_location().write(outcome.as_ref().err().unwrap_or(&before).into_raw()) };
    outcome.unwrap_or(failed)
}

fn errno() -> Errno {
    // SAFETY: this thread's own errno.
    Errno::new(unsafe { __errno_location().read() })
}

fn checked<T: PartialEq>(result: T, failed: T) -> Result<T, Errno> {
    if result == failed { Err(errno()) } else { Ok(result) }
}

/// # Safety
/// As for `ioctl`.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, clippy::cast_possible_wrap, reason = "registers")]
pub unsafe fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> Result<c_int, Errno> {
    // Another library's constructor may use the GPU before the limiter's has run.
    find();
    // SAFETY: the symbol has this signature; the rest is the caller's promise.
    unsafe {
        match transmute::<*mut c_void, Option<IoctlFn>>(IOCTL.1.load(Relaxed)) {
            Some(next) => checked(next(fd, request, argument), -1),
            None => syscall!(Sysno::ioctl, fd, request, argument).map(|result| result as c_int),
        }
    }
}

/// # Safety
/// As for `mmap`.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "registers")]
pub unsafe fn mmap(
    which: Mapping,
    at: usize,
    length: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> Result<u64, Errno> {
    // SAFETY: the symbol has this signature; the rest is the caller's promise.
    unsafe {
        match transmute::<*mut c_void, Option<Mmap>>(MMAP[which as usize].1.load(Relaxed)) {
            Some(next) => checked(next(at, length, access, flags, fd, offset), u64::MAX),
            None => syscall!(Sysno::mmap, at, length, access, flags, fd, offset).map(|start| start as u64),
        }
    }
}

/// # Safety
/// As for `munmap`.
pub unsafe fn munmap(at: usize, length: usize) -> Result<c_int, Errno> {
    // SAFETY: the symbol has this signature; the rest is the caller's promise.
    unsafe {
        match transmute::<*mut c_void, Option<Munmap>>(MUNMAP.1.load(Relaxed)) {
            Some(next) => checked(next(at, length), -1),
            None => syscall!(Sysno::munmap, at, length).map(|_| 0),
        }
    }
}

/// # Safety
/// As for `mount`.
#[allow(clippy::cast_possible_truncation, reason = "registers")]
pub unsafe fn mount(
    source: *const c_char,
    target: *const c_char,
    kind: *const c_char,
    flags: c_ulong,
    data: *const c_void,
) -> Result<c_int, Errno> {
    // SAFETY: the symbol has this signature; the rest is the caller's promise.
    unsafe {
        match transmute::<*mut c_void, Option<Mount>>(MOUNT.1.load(Relaxed)) {
            Some(next) => checked(next(source, target, kind, flags, data), -1),
            None => syscall!(Sysno::mount, source, target, kind, flags, data).map(|_| 0),
        }
    }
}
