//! The little that the limiter takes from the C library.
//!
//! Before glibc 2.34, `dlsym` and threads live in libraries that a program need not have. So `dlsym` is a weak
//! reference, and the rest is looked up through it. Every program that can reach libcuda has both.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{NonNull, null, null_mut};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use linux_raw_sys::general::{O_CLOEXEC, O_RDWR};
use linux_raw_sys::prctl::PR_SET_NAME;

use super::{Fd, File, with_signals_blocked};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
type Open = unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int;
type Start = extern "C" fn(*mut c_void) -> *mut c_void;
type PthreadCreate = unsafe extern "C" fn(*mut usize, *const c_void, Start, *mut c_void) -> c_int;

/// `dlsym`'s handle for the program's whole scope.
pub const DEFAULT: *mut c_void = null_mut();
const RTLD_NOW: c_int = 2;

/// A function of the given type, if the program had it at its start. Unsafe: the type must be the function's.
macro_rules! weak {
    ($name:literal as $type:ty) => {{
        let address: usize;
        // Reads an entry of this library's own offset table, which the loader set to the function or to null.
        core::arch::asm!(
            concat!(".weak ", $name),
            concat!("mov {}, qword ptr [rip + ", $name, "@GOTPCREL]"),
            out(reg) address,
            options(nostack, readonly, preserves_flags),
        );
        core::mem::transmute::<usize, Option<$type>>(address)
    }};
}

/// `dlsym`, if the program has it.
///
/// # Safety
/// `handle` is one that `dlsym` takes.
pub unsafe fn symbol(handle: *mut c_void, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the caller's promise. `black_box` rules out a tail call: RTLD_NEXT goes by the return address.
    NonNull::new(core::hint::black_box(unsafe { weak!("dlsym" as Dlsym)?(handle, name.as_ptr()) }))
}

/// A function of libdl, for a program that started without it: glibc before 2.34 loads it later if one of its own
/// modules (a name service, say) needs it. Those releases export the functions that they load such modules with.
#[cfg(all(feature = "preload", not(test)))]
pub fn of_libdl(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both have these signatures in every glibc that exports them.
    unsafe {
        let libdl = NonNull::new(weak!("__libc_dlopen_mode" as Dlopen)?(c"libdl.so.2".as_ptr(), RTLD_NOW))?;
        NonNull::new(weak!("__libc_dlsym" as Dlsym)?(libdl.as_ptr(), name.as_ptr()))
    }
}

/// Opens one of the driver's nodes as libcuda does, so that whoever stands behind the next `ioctl` sees that too.
pub fn open_device(path: &CStr) -> Option<File> {
    // SAFETY: that is the function's signature, and the descriptor is new.
    unsafe {
        let fd = weak!("open" as Open)?(path.as_ptr(), (O_RDWR | O_CLOEXEC).cast_signed());
        (fd >= 0).then(|| File::from_fd(Fd(fd)))
    }
}

/// Starts a thread that never takes one of the program's signals. Says whether it started.
pub fn spawn<T: Task>(task: &'static T) -> bool {
    extern "C" fn start<T: Task + 'static>(task: *mut c_void) -> *mut c_void {
        // SAFETY: PR_SET_NAME reads a C string; `task` is the reference that `spawn` was given.
        unsafe {
            let _ = syscalls::syscall!(syscalls::Sysno::prctl, PR_SET_NAME, c"gpuslice".as_ptr());
            (*task.cast::<T>()).run()
        }
    }
    let Some(create) = pthread_create() else { return false };
    let mut thread = 0;
    let task = core::ptr::from_ref(task).cast_mut().cast();
    // glibc needs signals 32 and 33 in every thread: `setuid` waits until all have answered.
    // SAFETY: the task is shared safely and lives for ever.
    with_signals_blocked(!(0b11 << 31), || unsafe { create(&raw mut thread, null(), start::<T>, task) } == 0)
}

/// What a thread does for the rest of the process's life.
pub trait Task: Sync {
    fn run(&'static self) -> !;
}

/// Looks up what [`spawn`] needs. That waits for the loader's lock, so a caller does it before it takes its own.
#[cfg(all(feature = "preload", not(test)))]
pub fn find_threads() {
    pthread_create();
}

fn pthread_create() -> Option<PthreadCreate> {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: each symbol is given its C signature, and each handle is DEFAULT or comes from `dlopen`.
    unsafe {
        let found = NonNull::new(FOUND.load(Acquire)).or_else(|| symbol(DEFAULT, c"pthread_create")).or_else(|| {
            let dlopen = core::mem::transmute::<NonNull<c_void>, Dlopen>(symbol(DEFAULT, c"dlopen")?);
            symbol(NonNull::new(dlopen(c"libpthread.so.0".as_ptr(), RTLD_NOW))?.as_ptr(), c"pthread_create")
        })?;
        FOUND.store(found.as_ptr(), Release);
        Some(core::mem::transmute::<NonNull<c_void>, PthreadCreate>(found))
    }
}
