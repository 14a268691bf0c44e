//! Every way to get memory from CUDA, and to give it back.

use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::str::FromStr;

use crate::api::out;
use crate::command::{Failure, Result};
use crate::cuda::*;
use crate::gpu::{Gpu, load_ptx};

#[derive(Clone, Copy)]
pub enum Route {
    Alloc,
    Pitch,
    DefaultPool,
    Pool,
    /// `cuMemCreate` alone, which needs no context.
    Unmapped,
    Vmm,
    /// Mapped, and the handle released.
    VmmReleased,
    /// Exported to a descriptor, and the handle released.
    Exported,
    Array,
    Mipmap,
    Graph,
    Module,
    Stack,
    /// One more context, whatever the size.
    Context,
    Managed,
    Pinned,
    HostVmm,
}

impl FromStr for Route {
    type Err = ();

    fn from_str(name: &str) -> std::result::Result<Self, ()> {
        Ok(match name {
            "alloc" => Self::Alloc,
            "pitch" => Self::Pitch,
            "default-pool" => Self::DefaultPool,
            "pool" => Self::Pool,
            "unmapped" => Self::Unmapped,
            "vmm" => Self::Vmm,
            "vmm-released" => Self::VmmReleased,
            "exported" => Self::Exported,
            "array" => Self::Array,
            "mipmap" => Self::Mipmap,
            "graph" => Self::Graph,
            "module" => Self::Module,
            "stack" => Self::Stack,
            "context" => Self::Context,
            "managed" => Self::Managed,
            "pinned" => Self::Pinned,
            "host-vmm" => Self::HostVmm,
            _ => return Err(()),
        })
    }
}

pub enum Block {
    Plain(Pointer),
    Pooled(Pointer),
    Unmapped(u64),
    Mapped { pointer: Pointer, size: usize, handle: Option<u64> },
    Descriptor(OwnedFd),
    Ipc(Pointer),
    Array(Handle),
    Mipmap(Handle),
    Graph { pointer: Pointer, graph: Handle, executable: Handle },
    Module(Handle),
    Stack { earlier_limit: usize },
    Context(Handle),
    Pinned(usize),
}

/// The pools in use. They keep what is freed until a trim, as a framework's do.
#[derive(Default)]
pub struct Pools {
    default: Option<Handle>,
    explicit: Option<Handle>,
}

impl Pools {
    pub fn trim(&self) -> Result<()> {
        [self.default, self.explicit].into_iter().flatten().try_for_each(|pool| cuMemPoolTrimTo(pool, 0))
    }
}

fn keeping_pool(slot: &mut Option<Handle>, get: impl FnOnce(&mut Handle) -> Result<()>) -> Result<Handle> {
    if let Some(pool) = *slot {
        return Ok(pool);
    }
    let pool = out(get)?;
    cuMemPoolSetAttribute(pool, POOL_RELEASE_THRESHOLD, &u64::MAX)?;
    Ok(*slot.insert(pool))
}

impl Block {
    pub fn take(route: Route, size: usize, gpu: &Gpu, pools: &mut Pools) -> Result<Self> {
        let here = Location::device(gpu.device);
        let create = |location, handle_types| {
            out(|handle| cuMemCreate(handle, size, &AllocationProperties::new(location, handle_types), 0))
        };
        Ok(match route {
            Route::Alloc => Self::Plain(out(|pointer| cuMemAlloc_v2(pointer, size))?),
            Route::Pitch => {
                // Each row is padded to 1 KiB, so a limiter that counts width times height falls short.
                Self::Plain(out(|pointer| cuMemAllocPitch_v2(pointer, &mut 0, 516, size / 1024, 4))?)
            }
            Route::DefaultPool => {
                keeping_pool(&mut pools.default, |pool| cuDeviceGetDefaultMemPool(pool, gpu.device))?;
                Self::Pooled(out(|pointer| cuMemAllocAsync(pointer, size, NULL_STREAM))?)
            }
            Route::Pool => {
                let properties = PoolProperties::new(gpu.device);
                let pool = keeping_pool(&mut pools.explicit, |pool| cuMemPoolCreate(pool, &properties))?;
                Self::Pooled(out(|pointer| cuMemAllocFromPoolAsync(pointer, size, pool, NULL_STREAM))?)
            }
            Route::Unmapped => Self::Unmapped(create(here, HANDLE_NONE)?),
            Route::HostVmm => Self::Unmapped(create(Location::HOST_NODE_0, HANDLE_NONE)?),
            Route::Vmm => {
                let handle = create(here, HANDLE_NONE)?;
                Self::Mapped { pointer: map(handle, size, gpu)?, size, handle: Some(handle) }
            }
            Route::VmmReleased => Self::map_and_release(create(here, HANDLE_NONE)?, size, gpu)?,
            Route::Exported => export_and_release(create(here, HANDLE_DESCRIPTOR)?)?,
            Route::Array => Self::Array(out(|array| cuArray3DCreate_v2(array, &ArrayShape::of_size(size)))?),
            Route::Mipmap => Self::Mipmap(out(|array| cuMipmappedArrayCreate(array, &ArrayShape::of_size(size), 4))?),
            Route::Graph => graph_allocation(size, gpu)?,
            Route::Module => module_global(size)?,
            Route::Stack => larger_stack(size, gpu)?,
            Route::Context => {
                let context = out(|context| cuCtxCreate_v2(context, 0, gpu.device))?;
                cuCtxSetCurrent(gpu.context)?;
                Self::Context(context)
            }
            Route::Managed => {
                let pointer = out(|pointer| cuMemAllocManaged(pointer, size, ATTACH_GLOBAL))?;
                // Its pages reach the card only when the GPU touches them.
                cuMemsetD8_v2(pointer, 1, size)?;
                cuCtxSynchronize()?;
                Self::Plain(pointer)
            }
            Route::Pinned => Self::Pinned(out(|address| cuMemAllocHost_v2(address, size))?),
        })
    }

    pub fn map_and_release(handle: u64, size: usize, gpu: &Gpu) -> Result<Self> {
        let pointer = map(handle, size, gpu)?;
        cuMemRelease(handle)?;
        Ok(Self::Mapped { pointer, size, handle: None })
    }

    /// One more address for the same memory.
    pub fn map_again(&self, gpu: &Gpu) -> Result<Self> {
        let Self::Mapped { size, handle: Some(handle), .. } = *self else {
            return Err(Failure::fault("only a block of the route vmm can be mapped again"));
        };
        Ok(Self::Mapped { pointer: map(handle, size, gpu)?, size, handle: None })
    }

    /// Lets another card reach it.
    pub fn show_to(&self, peer: Device) -> Result<()> {
        let Self::Mapped { pointer, size, .. } = *self else {
            return Err(Failure::fault("only a block that was mapped can be shown to a peer"));
        };
        // SAFETY: one descriptor is passed, and it outlives the call.
        unsafe { cuMemSetAccess(pointer, size, &Access::read_write(peer), 1) }
    }

    pub fn pointer(&self) -> Option<Pointer> {
        match *self {
            Self::Plain(pointer) | Self::Pooled(pointer) | Self::Ipc(pointer) => Some(pointer),
            Self::Mapped { pointer, .. } | Self::Graph { pointer, .. } => Some(pointer),
            _ => None,
        }
    }

    pub fn free(self) -> Result<()> {
        match self {
            Self::Plain(pointer) => cuMemFree_v2(pointer),
            Self::Pooled(pointer) => {
                cuMemFreeAsync(pointer, NULL_STREAM)?;
                cuCtxSynchronize()
            }
            Self::Unmapped(handle) => cuMemRelease(handle),
            Self::Mapped { pointer, size, handle } => {
                cuMemUnmap(pointer, size)?;
                cuMemAddressFree(pointer, size)?;
                handle.map_or(Ok(()), cuMemRelease)
            }
            Self::Descriptor(_closed_here) => Ok(()),
            Self::Ipc(pointer) => cuIpcCloseMemHandle(pointer),
            Self::Array(array) => cuArrayDestroy(array),
            Self::Mipmap(array) => cuMipmappedArrayDestroy(array),
            Self::Graph { pointer, graph, executable } => {
                cuMemFree_v2(pointer)?;
                cuGraphExecDestroy(executable)?;
                cuGraphDestroy(graph)
            }
            Self::Module(module) => cuModuleUnload(module),
            Self::Stack { earlier_limit } => cuCtxSetLimit(LIMIT_STACK_SIZE, earlier_limit),
            Self::Context(context) => cuCtxDestroy_v2(context),
            Self::Pinned(address) => cuMemFreeHost(address),
        }
    }
}

fn map(handle: u64, size: usize, gpu: &Gpu) -> Result<Pointer> {
    let pointer = out(|pointer| cuMemAddressReserve(pointer, size, 0, 0, 0))?;
    cuMemMap(pointer, size, 0, handle, 0)?;
    // SAFETY: one descriptor is passed, and it outlives the call.
    unsafe { cuMemSetAccess(pointer, size, &Access::read_write(gpu.device), 1) }?;
    Ok(pointer)
}

fn export_and_release(handle: u64) -> Result<Block> {
    let descriptor = out(|descriptor| cuMemExportToShareableHandle(descriptor, handle, HANDLE_DESCRIPTOR, 0));
    cuMemRelease(handle)?;
    // SAFETY: the driver has just opened it for us.
    Ok(Block::Descriptor(unsafe { OwnedFd::from_raw_fd(descriptor?) }))
}

fn graph_allocation(size: usize, gpu: &Gpu) -> Result<Block> {
    let graph = out(|graph| cuGraphCreate(graph, 0))?;
    let mut allocation = AllocationNode::new(gpu.device, size);
    // SAFETY: the list of nodes to come after is empty.
    out(|node| unsafe { cuGraphAddMemAllocNode(node, graph, ptr::null(), 0, &mut allocation) })?;
    let executable = out(|executable| cuGraphInstantiateWithFlags(executable, graph, 0))?;
    cuGraphLaunch(executable, NULL_STREAM)?;
    cuCtxSynchronize()?;
    Ok(Block::Graph { pointer: allocation.pointer, graph, executable })
}

fn module_global(size: usize) -> Result<Block> {
    let module = load_ptx(&format!(".visible .global .align 8 .b8 blob[{size}];\n"))?;
    // Under lazy loading a module's data reaches the card at its first use.
    // SAFETY: the name is a C string.
    out(|pointer| unsafe { cuModuleGetGlobal_v2(pointer, &mut 0, module, c"blob".as_ptr()) })?;
    Ok(Block::Module(module))
}

/// The driver sets a stack aside for every thread that the card can hold at once.
fn larger_stack(size: usize, gpu: &Gpu) -> Result<Block> {
    let threads = gpu.attribute(ATTRIBUTE_MULTIPROCESSORS)? * gpu.attribute(ATTRIBUTE_THREADS_PER_MULTIPROCESSOR)?;
    let earlier_limit = out(|limit| cuCtxGetLimit(limit, LIMIT_STACK_SIZE))?;
    cuCtxSetLimit(LIMIT_STACK_SIZE, earlier_limit + size.div_ceil(threads as usize).next_multiple_of(16))?;
    Ok(Block::Stack { earlier_limit })
}
