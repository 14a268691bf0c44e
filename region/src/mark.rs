//! How the kernel tells a process that has the limiter from one that has not.
//!
//! CUDA cannot start without the request `UVM_INITIALIZE`, nor Vulkan and OpenGL without `RM_VID_HEAP_CONTROL`; NVML
//! can do without both. The shim's seccomp rule denies them, and the limiter sends them with a mark in the upper 32
//! bits, which seccomp sees and the driver never gets. It stops accidents, and is no secret.

/// `UVM_INITIALIZE`, as libcuda sends it.
pub const UNMARKED: u64 = 0x3000_0001;
/// The same, as the limiter sends it.
pub const MARKED: u64 = marked(UNMARKED);
/// `RM_VID_HEAP_CONTROL`, by which the graphics libraries take all their memory. Its size is part of the number.
pub const HEAP_CONTROL: u64 = 0xc0b8_464a;
/// The requests that pass only with the mark.
pub const DENIED: [u64; 2] = [UNMARKED, HEAP_CONTROL];

/// The mark spells `gpsl`.
pub const fn marked(request: u64) -> u64 {
    0x6770_736c << 32 | request
}

/// In this variable the shim tells the hook which request its rule lets pass, as a decimal number.
pub const MARK_VARIABLE: &str = "GPUSLICE_MARK";
