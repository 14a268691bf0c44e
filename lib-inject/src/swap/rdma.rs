//! Whether another device may have this process's memory. Its driver takes that inside the kernel, where no request shows.

use linux_raw_sys::general::O_RDONLY;

use crate::sys::{self, File};

/// RDMA's verbs, GDRCopy and GPUDirect Storage. A process that uses one has mapped its node.
const NODES: [&core::ffi::CStr; 3] = [c"/dev/infiniband", c"/dev/gdrdrv", c"/dev/nvidia-fs0"];

/// In doubt, yes.
pub fn may_have_memory() -> bool {
    if NODES.iter().all(|node| sys::identity_of(node).is_err()) {
        return false;
    }
    File::open("/proc/self/maps", O_RDONLY).and_then(|maps| maps.read_to_end()).map_or(true, |maps| {
        let names = NODES.map(|node| node.to_bytes().strip_suffix(b"0").unwrap_or(node.to_bytes()));
        names.iter().any(|name| maps.windows(name.len()).any(|part| part == *name))
    })
}
