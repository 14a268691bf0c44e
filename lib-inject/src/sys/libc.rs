//! The little that the limiter takes from the C library.
//!
//! Before glibc 2.34, `dlsym` and threads live in libraries that a program need not have. So `dlsym` is a weak
//! reference, and the rest is looked up through it. Every program that can reach libcuda has both.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{NonNull, null, null_mut};

use super::with_signals_blocked;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
type Start = extern "C" fn(*mut c_void) -> *mut c_void;
type PthreadCreate = unsafe extern "C" fn(*mut usize, *const c_void, Start, *mut c_void) -> c_int;

/// `dlsym`'s handle for the program's whole scope.
pub const DEFAULT: *mut c_void = null_mut();
const RTLD_NOW: c_int = 2;

/// `dlsym`, if the program has it.
///
/// # Safety
/// `handle` is one that `dlsym` takes.
pub unsafe fn symbol(handle: *mut c_void, name: &CStr) -> Option<NonNull<c_void>> {
    let dlsym: Option<Dlsym>;
    // SAFETY: reads an entry of this library's own offset table, which the loader set to `dlsym` or to null.
    unsafe {
        let address: usize;
        core::arch::asm!(
            ".weak dlsym",
            "mov {}, qword ptr [rip + dlsym@GOTPCREL]",
            out(reg) address,
            options(nostack, readonly, preserves_flags),
        );
        dlsym = core::mem::transmute::<usize, Option<Dlsym>>(address);
    }
    // SAFETY: the caller's promise. `black_box` rules out a tail call: RTLD_NEXT goes by the return address.
    NonNull::new(core::hint::black_box(unsafe { dlsym?(handle, name.as_ptr()) }))
}

/// Starts a thread that never takes one of the program's signals. Says whether it started.
pub fn spawn<T: Task>(task: &'static T) -> bool {
    extern "C" fn start<T: Task>(task: *mut c_void) -> *mut c_void {
        // SAFETY: PR_SET_NAME reads a C string; `task` is the reference that `spawn` was given.
        unsafe {
            let _ = syscalls::syscall!(syscalls::Sysno::prctl, 15, c"gpuslice".as_ptr());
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
    fn run(&self) -> !;
}

fn pthread_create() -> Option<PthreadCreate> {
    // SAFETY: each symbol is given its C signature, and each handle is DEFAULT or comes from `dlopen`.
    unsafe {
        let found = symbol(DEFAULT, c"pthread_create").or_else(|| {
            let dlopen = core::mem::transmute::<NonNull<c_void>, Dlopen>(symbol(DEFAULT, c"dlopen")?);
            symbol(NonNull::new(dlopen(c"libpthread.so.0".as_ptr(), RTLD_NOW))?.as_ptr(), c"pthread_create")
        });
        found.map(|found| core::mem::transmute::<NonNull<c_void>, PthreadCreate>(found))
    }
}
