//! The stand-in kernel's entry: an `ioctl` and an `open` that are preloaded after the limiter.
//!
//! It is in every process of a container, so it links no library and does nothing until the simulated libcuda or
//! NVML registers the kernel's code. The Makefile builds it as a cdylib with the `limiter` profile.
#![cfg(panic = "abort")]
#![no_std]

use core::ffi::{c_char, c_int, c_long, c_ulong, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::SeqCst;

/// Answers a request and returns true, or returns false if it is not for the simulated driver.
type Kernel = unsafe extern "C" fn(fd: c_int, request: c_ulong, argument: *mut c_void) -> bool;

const SYS_IOCTL: c_long = if cfg!(target_arch = "x86_64") { 16 } else { 29 };
const SYS_OPENAT: c_long = if cfg!(target_arch = "x86_64") { 257 } else { 56 };
const AT_FDCWD: c_long = -100;
const UVM_INITIALIZE: u32 = 0x3000_0001;
const ENXIO: c_int = 6;
const ENOTTY: c_int = 25;

static KERNEL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn __errno_location() -> *mut c_int;
}

/// Makes `kernel` this process's kernel, unless it has one, and returns the one that it has.
#[unsafe(no_mangle)]
extern "C" fn gpuslice_sim_register(kernel: *mut c_void) -> *mut c_void {
    KERNEL.compare_exchange(null_mut(), kernel, SeqCst, SeqCst).err().unwrap_or(kernel)
}

#[unsafe(no_mangle)]
#[allow(clippy::cast_possible_truncation, reason = "ioctl returns an int")]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: KERNEL holds null or a `Kernel` that is never unloaded, and the arguments are the caller's own.
    unsafe {
        // The container's seccomp filter must see this request. Past the filter, the device behind the node knows none.
        if request as u32 == UVM_INITIALIZE {
            let answer = syscall(SYS_IOCTL, c_long::from(fd), request, argument);
            if answer != -1 || *__errno_location() != ENOTTY {
                return answer as c_int;
            }
        }
        match core::mem::transmute::<*mut c_void, Option<Kernel>>(KERNEL.load(SeqCst)) {
            Some(kernel) if kernel(fd, request, argument) => 0,
            _ => syscall(SYS_IOCTL, c_long::from(fd), request, argument) as c_int,
        }
    }
}

/// A card's node has no driver behind it, and so gives `ENXIO` where it is granted. A process that has the kernel gets
/// `/dev/null` for it, on which the kernel takes a card's requests.
#[unsafe(no_mangle)]
#[allow(clippy::cast_possible_truncation, reason = "open returns an int")]
unsafe extern "C" fn open(path: *const c_char, flags: c_long, mode: c_long) -> c_int {
    // SAFETY: the arguments are the caller's own. After ENXIO the path is a C string, and is not read past its end.
    unsafe {
        let answer = syscall(SYS_OPENAT, AT_FDCWD, path, flags, mode);
        let is_card = || b"/dev/nvidia".iter().enumerate().all(|(at, byte)| *path.add(at).cast::<u8>() == *byte);
        if answer == -1 && *__errno_location() == ENXIO && !KERNEL.load(SeqCst).is_null() && is_card() {
            return syscall(SYS_OPENAT, AT_FDCWD, c"/dev/null".as_ptr(), flags, mode) as c_int;
        }
        answer as c_int
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
