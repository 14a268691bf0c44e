//! The limiter, preloaded into every process of a container.
//!
//! It stands where libcuda meets the kernel, and wraps no CUDA call: `driver` reads the requests, `memory` charges
//! them to the slice's `account`, `gate` shares out the card's time, and `swap` moves a borrower off the card and
//! back. `docs/internals/driver.md` has the facts behind it.
//!
//! As an rlib, this is plain logic for tests. With the feature `preload` it also exports `ioctl`, `mmap`, `munmap`,
//! `dlopen` and `mount`, and brings its own heap; `hook/build.rs` builds it so.

#![no_std]
#![deny(unsafe_code)]

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!(
    "gpuslice builds for x86_64 Linux only. On NVIDIA's Arm hosts the GPU can take system memory without any request \
     that the limiter sees, so a memory limit would not hold."
);

extern crate alloc;
#[cfg(test)]
extern crate std;

mod account;
mod driver;
mod gate;
mod limiter;
mod log;
mod memory;
#[cfg(all(feature = "preload", not(test)))]
#[allow(unsafe_code)]
mod preload;
mod region;
mod swap;
#[allow(unsafe_code)]
mod sys;

pub use driver::{Ioctl, Kernel};
pub use limiter::Limiter;
pub use region::OpenError;
pub use syscalls::Errno;
