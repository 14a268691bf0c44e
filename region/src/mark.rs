//! How the kernel tells a process that has the limiter from one that has not.
//!
//! CUDA cannot start without the request `UVM_INITIALIZE`. The shim's seccomp rule denies it, and the limiter sends it
//! with a mark in the upper 32 bits, which seccomp sees and the driver never gets. It stops accidents, and is no
//! secret.

/// `UVM_INITIALIZE`, as libcuda sends it.
pub const UNMARKED: u64 = 0x3000_0001;
/// The same, as the limiter sends it. The mark spells `gpsl`.
pub const MARKED: u64 = 0x6770_736c << 32 | UNMARKED;

/// In this variable the shim tells the hook which request its rule lets pass, as a decimal number.
pub const MARK_VARIABLE: &str = "GPUSLICE_MARK";
