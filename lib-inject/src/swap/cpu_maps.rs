//! Where the program has mapped the driver's objects for the CPU. Swapping reads the channels' counters there, and rings
//! the program's doorbell.

use alloc::collections::BTreeMap;

use crate::driver::{CpuMap, ObjectId};
use crate::sys::{Fd, Registers};

#[derive(Clone, Copy)]
pub struct CpuMapping {
    pub request: CpuMap,
    /// The device number of the node that it was mapped through.
    pub node: Option<u64>,
    pub registers: Registers,
}

/// An entry is valid until its object is freed.
#[derive(Default)]
pub struct CpuMaps {
    awaited: BTreeMap<i32, CpuMap>,
    mapped: BTreeMap<ObjectId, CpuMapping>,
}

impl CpuMaps {
    pub fn await_mmap(&mut self, request: CpuMap) {
        self.awaited.insert(request.fd.0, request);
    }

    /// Any shared mapping of a file may come here.
    pub fn mapped(&mut self, fd: Fd, registers: Registers) {
        if let Some(request) = self.awaited.remove(&fd.0) {
            let node = fd.identity().ok().and_then(|node| node.device);
            self.mapped.insert(request.object, CpuMapping { request, node, registers });
        }
    }

    pub fn get(&self, id: ObjectId) -> Option<CpuMapping> {
        self.mapped.get(&id).copied()
    }

    /// Says whether the object itself was mapped.
    pub fn forget(&mut self, id: ObjectId) -> bool {
        if id.is_client() {
            self.mapped.retain(|object, _| object.client != id.client);
        }
        self.mapped.remove(&id).is_some()
    }
}
