//! The part of the CUDA driver API that the workload uses.

use std::ffi::c_char;

pub type Device = i32;
pub type Pointer = u64;

/// A context, module, function, stream, event, graph, array or pool. The default is null.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Handle(usize);

pub const NULL_STREAM: Handle = Handle(0);
pub const ATTRIBUTE_MULTIPROCESSORS: i32 = 16;
pub const ATTRIBUTE_THREADS_PER_MULTIPROCESSOR: i32 = 39;
pub const LIMIT_STACK_SIZE: i32 = 0;
pub const POOL_RELEASE_THRESHOLD: i32 = 4;
pub const HANDLE_NONE: i32 = 0;
pub const HANDLE_DESCRIPTOR: i32 = 1;
pub const ATTACH_GLOBAL: u32 = 1;
pub const IPC_LAZY_PEER_ACCESS: u32 = 1;
pub const EVENT_BLOCKING_SYNC: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const CAPTURE_GLOBAL: i32 = 0;
const ALLOCATION_PINNED: i32 = 1;

/// `CUmemLocation`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    kind: i32,
    id: i32,
}

impl Location {
    pub const HOST_NODE_0: Self = Self { kind: 3, id: 0 };

    pub fn device(id: Device) -> Self {
        Self { kind: 1, id }
    }
}

/// `CUmemAllocationProp`
#[repr(C)]
pub struct AllocationProperties {
    kind: i32,
    handle_types: i32,
    location: Location,
    unused: [u64; 2],
}

impl AllocationProperties {
    pub fn new(location: Location, handle_types: i32) -> Self {
        Self { kind: ALLOCATION_PINNED, handle_types, location, unused: [0; 2] }
    }
}

/// `CUmemPoolProps`
#[repr(C)]
pub struct PoolProperties {
    kind: i32,
    handle_types: i32,
    location: Location,
    unused: [u64; 9],
}

impl PoolProperties {
    pub fn new(device: Device) -> Self {
        Self { kind: ALLOCATION_PINNED, handle_types: HANDLE_NONE, location: Location::device(device), unused: [0; 9] }
    }
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`
#[repr(C)]
pub struct AllocationNode {
    pool: PoolProperties,
    no_peers: [usize; 2],
    size: usize,
    pub pointer: Pointer,
}

impl AllocationNode {
    pub fn new(device: Device, size: usize) -> Self {
        Self { pool: PoolProperties::new(device), no_peers: [0; 2], size, pointer: 0 }
    }
}

/// `CUmemAccessDesc`
#[repr(C)]
pub struct Access {
    location: Location,
    flags: i32,
}

impl Access {
    pub fn read_write(device: Device) -> Self {
        Self { location: Location::device(device), flags: 3 }
    }
}

/// `CUDA_ARRAY3D_DESCRIPTOR`
#[repr(C)]
pub struct ArrayShape {
    width: usize,
    height: usize,
    depth: usize,
    format: i32,
    channels: u32,
    flags: u32,
}

impl ArrayShape {
    /// A plane of `float4`, in rows of 64 KiB.
    pub fn of_size(size: usize) -> Self {
        Self { width: 4096, height: size.div_ceil(4096 * 16), depth: 0, format: 0x20, channels: 4, flags: 0 }
    }
}

/// `CUipcMemHandle`
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

const _: () = {
    assert!(size_of::<AllocationProperties>() == 32);
    assert!(size_of::<PoolProperties>() == 88);
    assert!(size_of::<AllocationNode>() == 120);
    assert!(size_of::<ArrayShape>() == 40);
};

crate::api::library! {
    "libcuda.so.1":
    safe fn cuInit(flags: u32);
    safe fn cuDeviceGetCount(count: &mut i32);
    safe fn cuDeviceGet(device: &mut Device, ordinal: i32);
    safe fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: Device);
    safe fn cuDeviceTotalMem_v2(bytes: &mut usize, device: Device);
    safe fn cuDeviceGetAttribute(value: &mut u32, attribute: i32, device: Device);

    safe fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: Device);
    safe fn cuDevicePrimaryCtxRelease_v2(device: Device);
    safe fn cuCtxCreate_v2(context: &mut Handle, flags: u32, device: Device);
    safe fn cuCtxDestroy_v2(context: Handle);
    safe fn cuCtxSetCurrent(context: Handle);
    safe fn cuCtxGetLimit(value: &mut usize, limit: i32);
    safe fn cuCtxSetLimit(limit: i32, value: usize);
    safe fn cuCtxSynchronize();

    safe fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    safe fn cuMemAlloc_v2(pointer: &mut Pointer, size: usize);
    safe fn cuMemAllocPitch_v2(pointer: &mut Pointer, pitch: &mut usize, width: usize, height: usize, element: u32);
    safe fn cuMemAllocManaged(pointer: &mut Pointer, size: usize, flags: u32);
    safe fn cuMemFree_v2(pointer: Pointer);
    safe fn cuMemAllocHost_v2(address: &mut usize, size: usize);
    safe fn cuMemFreeHost(address: usize);
    safe fn cuMemsetD8_v2(pointer: Pointer, byte: u8, count: usize);
    unsafe fn cuMemcpyDtoH_v2(host: *mut u8, pointer: Pointer, count: usize);

    safe fn cuDeviceGetDefaultMemPool(pool: &mut Handle, device: Device);
    safe fn cuMemPoolCreate(pool: &mut Handle, properties: &PoolProperties);
    safe fn cuMemPoolSetAttribute(pool: Handle, attribute: i32, value: &u64);
    safe fn cuMemPoolTrimTo(pool: Handle, keep: usize);
    safe fn cuMemAllocAsync(pointer: &mut Pointer, size: usize, stream: Handle);
    safe fn cuMemAllocFromPoolAsync(pointer: &mut Pointer, size: usize, pool: Handle, stream: Handle);
    safe fn cuMemFreeAsync(pointer: Pointer, stream: Handle);

    safe fn cuMemCreate(handle: &mut u64, size: usize, properties: &AllocationProperties, flags: u64);
    safe fn cuMemRelease(handle: u64);
    safe fn cuMemAddressReserve(pointer: &mut Pointer, size: usize, alignment: usize, hint: Pointer, flags: u64);
    safe fn cuMemAddressFree(pointer: Pointer, size: usize);
    safe fn cuMemMap(pointer: Pointer, size: usize, offset: usize, handle: u64, flags: u64);
    safe fn cuMemUnmap(pointer: Pointer, size: usize);
    unsafe fn cuMemSetAccess(pointer: Pointer, size: usize, access: *const Access, count: usize);
    safe fn cuMemExportToShareableHandle(descriptor: &mut i32, handle: u64, kind: i32, flags: u64);
    safe fn cuMemImportFromShareableHandle(handle: &mut u64, descriptor: usize, kind: i32);

    safe fn cuIpcGetMemHandle(handle: &mut IpcHandle, pointer: Pointer);
    safe fn cuIpcOpenMemHandle_v2(pointer: &mut Pointer, handle: IpcHandle, flags: u32);
    safe fn cuIpcCloseMemHandle(pointer: Pointer);

    safe fn cuArray3DCreate_v2(array: &mut Handle, shape: &ArrayShape);
    safe fn cuArrayDestroy(array: Handle);
    safe fn cuMipmappedArrayCreate(array: &mut Handle, shape: &ArrayShape, levels: u32);
    safe fn cuMipmappedArrayDestroy(array: Handle);

    safe fn cuGraphCreate(graph: &mut Handle, flags: u32);
    unsafe fn cuGraphAddMemAllocNode(
        node: &mut Handle, graph: Handle, after: *const Handle, after_count: usize, allocation: &mut AllocationNode,
    );
    safe fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64);
    safe fn cuGraphLaunch(executable: Handle, stream: Handle);
    safe fn cuGraphExecDestroy(executable: Handle);
    safe fn cuGraphDestroy(graph: Handle);
    safe fn cuDeviceGraphMemTrim(device: Device);

    unsafe fn cuModuleLoadData(module: &mut Handle, image: *const c_char);
    unsafe fn cuModuleGetGlobal_v2(pointer: &mut Pointer, size: &mut usize, module: Handle, name: *const c_char);
    unsafe fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    safe fn cuModuleUnload(module: Handle);
    unsafe fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, parameters: *const *const u64, extra: *const *const u64,
    );

    safe fn cuStreamCreate(stream: &mut Handle, flags: u32);
    safe fn cuStreamBeginCapture_v2(stream: Handle, mode: i32);
    safe fn cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    safe fn cuEventCreate(event: &mut Handle, flags: u32);
    safe fn cuEventRecord(event: Handle, stream: Handle);
    safe fn cuEventSynchronize(event: Handle);
    safe fn cuEventDestroy_v2(event: Handle);
}
