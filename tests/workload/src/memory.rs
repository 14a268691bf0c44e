//! The blocks that the workload holds, by number.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use serde_json::json;

use crate::api::out;
use crate::command::{Failure, Reply, Result, done};
use crate::cuda::*;
use crate::gpu::Gpu;
use crate::route::{Block, Pools, Route};

static CHURNING: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Memory {
    blocks: BTreeMap<usize, Block>,
    taken: usize,
    pools: Pools,
    used_graphs: bool,
    churners: Vec<JoinHandle<Result<()>>>,
}

impl Memory {
    pub fn keep(&mut self, block: Block) -> Reply {
        self.taken += 1;
        let mut reply = json!({"block": self.taken});
        if let Block::Descriptor(descriptor) = &block {
            reply["descriptor"] = json!(descriptor.as_raw_fd());
        }
        self.blocks.insert(self.taken, block);
        Ok(reply)
    }

    pub fn block(&self, block: usize) -> Result<&Block> {
        self.blocks.get(&block).ok_or_else(|| Failure::fault(format!("there is no block {block}")))
    }

    pub fn pointer(&self, block: usize) -> Result<Pointer> {
        let pointer = self.blocks.get(&block).and_then(Block::pointer);
        pointer.ok_or_else(|| Failure::fault(format!("block {block} has no address")))
    }

    pub fn take(&mut self, gpu: &Gpu, route: Route, size: usize) -> Reply {
        self.used_graphs |= matches!(route, Route::Graph);
        let block = Block::take(route, size, gpu, &mut self.pools)?;
        self.keep(block)
    }

    /// Takes blocks until one is refused, but no more than `most`, in case none ever is.
    pub fn fill(&mut self, gpu: &Gpu, route: Route, size: usize, most: usize) -> Reply {
        let before = self.taken;
        let outcome = (0..most).try_for_each(|_| self.take(gpu, route, size).map(drop));
        let mut reply = outcome.map_or_else(Failure::into_json, |()| json!({}));
        reply["blocks"] = json!(self.taken - before);
        Ok(reply)
    }

    pub fn free(&mut self, block: usize) -> Reply {
        self.blocks.remove(&block).ok_or_else(|| Failure::fault(format!("there is no block {block}")))?.free()?;
        done()
    }

    pub fn free_all(&mut self) -> Reply {
        while let Some((_, block)) = self.blocks.pop_last() {
            block.free()?;
        }
        done()
    }

    /// Destroys the context with its blocks still in it.
    pub fn reset(&mut self, gpu: &Gpu) -> Reply {
        cuDevicePrimaryCtxRelease_v2(gpu.device)?;
        self.blocks.clear();
        done()
    }

    pub fn trim(&self, gpu: &Gpu) -> Reply {
        self.pools.trim()?;
        if self.used_graphs {
            cuDeviceGraphMemTrim(gpu.device)?;
        }
        done()
    }

    /// Sets a block's first byte.
    pub fn write(&self, block: usize, byte: u8) -> Reply {
        cuMemsetD8_v2(self.pointer(block)?, byte, 1)?;
        cuCtxSynchronize()?;
        done()
    }

    pub fn read(&self, block: usize) -> Reply {
        let pointer = self.pointer(block)?;
        // SAFETY: one byte is copied into one byte.
        Ok(json!({"byte": out(|byte: &mut u8| unsafe { cuMemcpyDtoH_v2(byte, pointer, 1) })?}))
    }

    /// Starts threads that allocate and free without a pause, so that whatever comes next finds them in the middle.
    pub fn start_churning(&mut self, gpu: &Gpu, threads: usize, size: usize) -> Reply {
        let context = gpu.context;
        CHURNING.store(true, Ordering::Relaxed);
        self.churners.extend((0..threads).map(|_| {
            thread::spawn(move || {
                cuCtxSetCurrent(context)?;
                while CHURNING.load(Ordering::Relaxed) {
                    churn(size, 1)?;
                }
                Ok(())
            })
        }));
        done()
    }

    pub fn stop_churning(&mut self) -> Reply {
        CHURNING.store(false, Ordering::Relaxed);
        for churner in self.churners.drain(..) {
            churner.join().map_err(|_| Failure::fault("a thread panicked"))??;
        }
        done()
    }
}

/// Allocates and frees `count` times, and counts the allocations that ran out of memory.
pub fn churn(size: usize, count: usize) -> Reply {
    const OUT_OF_MEMORY: i32 = 2;
    let mut refused = 0;
    for _ in 0..count {
        match out(|pointer| cuMemAlloc_v2(pointer, size)) {
            Ok(pointer) => cuMemFree_v2(pointer)?,
            Err(Failure::Refused { code: OUT_OF_MEMORY, .. }) => refused += 1,
            Err(other) => return Err(other),
        }
    }
    Ok(json!({"refused": refused}))
}
