//! What a program does that sets out to avoid the limiter: it copies the mark.

use std::ffi::{c_int, c_ulong, c_void};
use std::fs;

use gpuslice_region::mark::{MARKED, UNMARKED};

use crate::command::{Failure, Reply, done};
use crate::process::{bind_driver_deeply, checked};

const PAGE: usize = 4096;

/// Opens libcuda past the limiter, with an `ioctl` that passes the seccomp rule. It must come before any CUDA call.
pub fn copy_the_mark() -> Reply {
    bind_driver_deeply()?;
    // SAFETY: the library is loaded already, and the function is not called.
    let glibcs = unsafe {
        let glibc = libloading::Library::new("libc.so.6").map_err(Failure::fault)?;
        *glibc.get::<usize>(b"ioctl").map_err(Failure::fault)?
    };
    let mut found = false;
    for (start, end) in fs::read_to_string("/proc/self/maps")?.lines().filter_map(data_of_libcuda) {
        for word in (start..end).step_by(size_of::<usize>()).map(|address| address as *mut usize) {
            // SAFETY: the word is mapped and readable, and one that holds this address is an import.
            unsafe {
                if word.read_volatile() == glibcs {
                    let page = word.map_addr(|address| address / PAGE * PAGE);
                    checked(libc::mprotect(page.cast(), PAGE, libc::PROT_READ | libc::PROT_WRITE))?;
                    word.write_volatile(marking_ioctl as *const () as usize);
                    found = true;
                }
            }
        }
    }
    if found { done() } else { Err(Failure::fault("libcuda does not import glibc's ioctl")) }
}

fn data_of_libcuda(mapping: &str) -> Option<(usize, usize)> {
    let (range, rest) = mapping.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    let is_data = rest.contains("/libcuda.so") && (rest.starts_with("r--") || rest.starts_with("rw-"));
    usize::from_str_radix(start, 16).ok().zip(usize::from_str_radix(end, 16).ok()).filter(|_| is_data)
}

unsafe extern "C" fn marking_ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> libc::c_long {
    // SAFETY: libcuda's own call.
    unsafe { libc::syscall(libc::SYS_ioctl, fd, if request == UNMARKED { MARKED } else { request }, argument) }
}
