//! The limiter's `ioctl`, `mmap` and `munmap`.
//!
//! Every process of the container calls these, so each first decides, with no lock and no allocation, whether the
//! call is the driver's business. If not, it goes straight on to the next interposer. A call of which that cannot
//! be told is refused.

use alloc::format;
use core::ffi::{CStr, c_int, c_ulong, c_void};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_FIXED, MAP_SHARED};
use syscalls::Errno;

use super::binding::{self, Wrappers};
use super::next::{self, Mapping, returning};
use super::own_path::own_path;
use super::per_process::PerProcess;
use crate::driver::{CONTROL_NODE, UvmCall};
use crate::sys::{self, Fd, Mutex, Registers};
use crate::{Ioctl, Kernel, Limiter, OpenError};

const UVM_NODE: &CStr = c"/dev/nvidia-uvm";
const USUAL_FOLDER: &str = "/etc/.gpuslice";
const NVIDIA_MAJOR: u64 = 195;
const KERNEL: Kernel = Kernel(next::ioctl);
/// Managed memory comes and goes in steps of this size. A smaller unmap is not looked at, and so credits nothing.
const MANAGED_STEP: usize = 2 << 20;
pub fn wrappers() -> Wrappers {
    Wrappers {
        ioctl: serve_ioctl as *const (),
        mmap: serve_mmap as *const (),
        mmap64: serve_mmap64 as *const (),
        munmap: serve_munmap as *const (),
    }
}

pub static LIMITER: PerProcess<Limiter> = PerProcess::new();
/// Held while the limiter is opened. Finding it takes no lock, which a signal handler could meet taken.
static OPENING: PerProcess<Mutex<()>> = PerProcess::new();
static COMPLAINED: AtomicBool = AtomicBool::new(false);
/// The major number of the driver's nodes, or zero before it is known.
static MAJOR: AtomicU64 = AtomicU64::new(0);
/// The UVM device's number, or zero before the program has initialised it.
static UVM: AtomicU64 = AtomicU64::new(0);
/// The descriptor that it was initialised on, which spares each of libcuda's mappings a system call.
static UVM_FD: AtomicI32 = AtomicI32::new(-1);

/// Exports a function under the C library's name, and keeps a name of its own for it. The exported name stands for
/// the process's first definition, also in here.
macro_rules! export {
    ($name:ident = fn $own:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller's promise.
            unsafe { $own($($argument),*) }
        }

        // Or the compiler would merge the two.
        #[inline(never)]
        unsafe extern "C" fn $own($($argument: $type),*) -> $result $body
    };
}

// The C library's is variadic, but a third argument travels in the same register either way.
export!(ioctl = fn serve_ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    if (fd, request) == binding::ECHO {
        return 0;
    }
    // SAFETY: the caller's promise.
    let call = unsafe { Ioctl::new(fd, request, argument) };
    returning(-1, || {
        let for_driver = call.has_nvidias_letter() && is_driver_node(Fd(fd))?
            || call.initialises_uvm() && start_uvm(Fd(fd))?
            || UvmCall::may_be(&call) && is_uvm(Fd(fd))?
            || call.is_for_rdma() && LIMITER.existing().is_some();
        if for_driver { limiter().ok_or(Errno::EPERM)?.ioctl(&call) } else { call.send(KERNEL) }
    })
});

export!(mmap = fn serve_mmap(at: usize, length: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> u64 {
    // SAFETY: the caller's promise.
    map(at, length, flags, fd, offset, || unsafe { next::mmap(Mapping::Plain, at, length, access, flags, fd, offset) })
});

export!(mmap64 = fn serve_mmap64(at: usize, length: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> u64 {
    // SAFETY: the caller's promise.
    map(at, length, flags, fd, offset, || unsafe { next::mmap(Mapping::Large, at, length, access, flags, fd, offset) })
});

export!(munmap = fn serve_munmap(at: usize, length: usize) -> c_int {
    // SAFETY: the caller's promise.
    returning(-1, || unmap(at, length, || unsafe { next::munmap(at, length) }))
});

fn map(
    at: usize,
    length: usize,
    flags: c_int,
    fd: c_int,
    offset: i64,
    call: impl FnOnce() -> Result<u64, Errno>,
) -> u64 {
    let (flags, uvm) = (flags.cast_unsigned(), UVM.load(Relaxed));
    let is_managed = || match Fd(fd).identity() {
        Ok(file) => Ok(file.device == Some(uvm)),
        // UVM takes only a shared mapping whose offset is its address, so the program keeps its other files.
        Err(_) if flags & MAP_SHARED == 0 || offset == 0 || offset.cast_unsigned() != at as u64 => Ok(false),
        Err(errno) => Err(failed("fstat", errno)),
    };
    returning(u64::MAX, || {
        if uvm != 0 && flags & MAP_ANONYMOUS == 0 && is_managed()? {
            return limiter().ok_or(Errno::EPERM)?.map_managed(length as u64, call);
        }
        let start = if flags & MAP_FIXED != 0 { unmap(at, length, call) } else { call() }?;
        let may_be_the_drivers = uvm != 0 && flags & (MAP_SHARED | MAP_ANONYMOUS) == MAP_SHARED && offset == 0;
        if let Some(limiter) = may_be_the_drivers.then(|| LIMITER.existing()).flatten() {
            // SAFETY: the limiter keeps it only if it shows an object of the driver, and only until that is freed.
            limiter.mapped(Fd(fd), unsafe { Registers::new(start, length as u64) });
        }
        Ok(start)
    })
}

fn unmap<T>(at: usize, length: usize, call: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    let may_be_managed = length >= MANAGED_STEP && UVM.load(Relaxed) != 0;
    match may_be_managed.then(|| LIMITER.existing()).flatten() {
        Some(limiter) => limiter.unmap(at as u64, length as u64, call),
        None => call(),
    }
}

fn device_of(fd: Fd) -> Result<Option<u64>, Errno> {
    fd.identity().map(|file| file.device).map_err(|errno| failed("fstat", errno))
}

/// `None` where a sandbox does not show the node.
fn device_at(path: &CStr) -> Result<Option<u64>, Errno> {
    match sys::identity_of(path) {
        Ok(node) => Ok(node.device),
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => Ok(None),
        Err(errno) => Err(failed("newfstatat", errno)),
    }
}

fn is_driver_node(fd: Fd) -> Result<bool, Errno> {
    let major = |device: u64| device >> 8 & 0xfff;
    let Some(found) = device_of(fd)?.map(major) else { return Ok(false) };
    if found != NVIDIA_MAJOR && MAJOR.load(Relaxed) == 0 {
        MAJOR.store(device_at(CONTROL_NODE)?.map_or(0, major), Relaxed);
    }
    Ok(found == NVIDIA_MAJOR || found == MAJOR.load(Relaxed))
}

fn is_uvm(fd: Fd) -> Result<bool, Errno> {
    let uvm = UVM.load(Relaxed);
    Ok(uvm != 0 && (UVM_FD.load(Relaxed) == fd.0 && LIMITER.of_this_memory().is_some() || device_of(fd)? == Some(uvm)))
}

/// Gets ready for managed memory, if the descriptor is UVM's.
///
/// UVM's major number is not fixed. Where its node cannot be seen, any device that gets its first request counts.
fn start_uvm(fd: Fd) -> Result<bool, Errno> {
    let node = device_at(UVM_NODE)?;
    let Some(device) = device_of(fd)?.filter(|&device| node.is_none_or(|node| node == device)) else {
        return Ok(false);
    };
    // SAFETY: libcuda is the caller, so it is relocated.
    unsafe {
        binding::bind(wrappers(), |object| {
            object.soname().is_some_and(|name| name.to_bytes().starts_with(b"libcuda.so"))
        })
    }
    .map_err(|errno| failed("mprotect", errno))?;
    UVM.store(device, Relaxed);
    UVM_FD.store(fd.0, Relaxed);
    Ok(true)
}

/// One of the limiter's own calls has failed, and so does the program's. A bad descriptor is the program's own fault.
fn failed(call: &'static str, errno: Errno) -> Errno {
    if errno == Errno::EBADF {
        return errno;
    }
    complain(&OpenError::Syscall(call, errno));
    Errno::EPERM
}

/// This process's limiter. If the slice cannot be opened, there is none, and no GPU either.
fn limiter() -> Option<&'static Limiter> {
    LIMITER.of_this_memory().or_else(|| {
        // Outside every lock: these wait for the loader's, whose holder may be a constructor that uses the GPU.
        let folder = own_path().map_or(USUAL_FOLDER, |(folder, _)| folder);
        sys::libc::find_threads();
        let _opening = OPENING.get(Mutex::default)?.lock();
        LIMITER.existing().or_else(|| {
            let opened = Limiter::open(folder, KERNEL).inspect_err(complain).ok()?;
            LIMITER.get(|| opened)
        })
    })
}

fn complain(error: &OpenError) {
    if !COMPLAINED.swap(true, Relaxed) {
        sys::write_line(Fd::STDERR, &format!("gpuslice: refused the GPU: {error}\n"));
    }
}
