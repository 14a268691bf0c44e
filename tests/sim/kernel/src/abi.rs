//! Request layouts and numbers, written from open-gpu-kernel-modules and on purpose not shared with the limiter.

pub type Handle = u32;
pub type Status = u32;

pub const IOCTL_TYPE: u8 = b'F';

pub mod escape {
    pub const FREE: u8 = 0x29;
    pub const CONTROL: u8 = 0x2a;
    pub const ALLOC: u8 = 0x2b;
    pub const DUP_OBJECT: u8 = 0x34;
    pub const SHARE: u8 = 0x35;
    pub const VID_HEAP_CONTROL: u8 = 0x4a;
}

pub mod status {
    pub const OK: u32 = 0;
    pub const INSERT_DUPLICATE_NAME: u32 = 0x19;
    pub const INSUFFICIENT_RESOURCES: u32 = 0x1a;
    pub const INSUFFICIENT_PERMISSIONS: u32 = 0x1b;
    pub const INVALID_ARGUMENT: u32 = 0x1f;
    pub const INVALID_CLIENT: u32 = 0x23;
    pub const INVALID_OBJECT_PARENT: u32 = 0x36;
    pub const INVALID_PARAM_STRUCT: u32 = 0x3a;
    pub const NO_MEMORY: u32 = 0x51;
    pub const NOT_SUPPORTED: u32 = 0x56;
    pub const OBJECT_NOT_FOUND: u32 = 0x57;
    pub const TIMEOUT: u32 = 0x65;
}

pub mod class {
    pub const ROOT: u32 = 0;
    pub const SYSTEM_MEMORY: u32 = 0x3e;
    pub const VIDEO_MEMORY: u32 = 0x40;
    pub const CLIENT: u32 = 0x41;
    pub const DEVICE: u32 = 0x80;
    pub const SUBDEVICE: u32 = 0x2080;
    pub const CHANNEL_GROUP: u32 = 0xa06c;
    pub const TURING_CHANNEL: u32 = 0xc46f;
    pub const CHANNEL: u32 = 0xc86f;
}

pub mod command {
    pub const GET_EXPORT_INFO: u32 = 0x3d08;
    pub const EXPORT_OBJECTS_TO_FD: u32 = 0x3d0b;
    pub const IMPORT_OBJECTS_FROM_FD: u32 = 0x3d0c;
    pub const GET_UUID: u32 = 0x2080_014a;
    pub const DISABLE_CHANNELS: u32 = 0x2080_110b;
    pub const MEMORY_INFO_V2: u32 = 0x2080_1303;
    pub const UTILIZATION_SAMPLES: u32 = 0x2080_2096;
    pub const SCHEDULE_GROUP: u32 = 0xa06c_0101;
    pub const SET_TIME_SLICE: u32 = 0xa06c_0103;
    pub const CHANNEL_STATE: u32 = 0xb06f_010f;
}

/// Commands that the real driver does not have: there a program does these things through mapped memory.
pub mod touch {
    /// On a channel group, with `Work`.
    pub const WORK: u32 = 0xffff_0001;
    /// On video memory, with `Contents`.
    pub const CONTENTS: u32 = 0xffff_0002;
    /// On a device, with `Migration`.
    pub const MIGRATE: u32 = 0xffff_0003;
    /// On a device, with a new handle: a name for the channel group of an MPS server. A real client duplicates that.
    pub const JOIN_SERVER: u32 = 0xffff_0004;
}

/// Indices of `MemoryFigure`.
pub mod figure {
    pub const RAM_SIZE: u32 = 7;
    pub const TOTAL_RAM_SIZE: u32 = 8;
    pub const HEAP_SIZE: u32 = 9;
    pub const HEAP_FREE: u32 = 0x16;
    pub const USABLE_RAM_SIZE: u32 = 0x20;
}

/// Requests to `/dev/nvidia-uvm`, whose numbers carry no type or size.
pub mod uvm {
    pub const INITIALIZE: u64 = 0x3000_0001;
    pub const DISABLE_READ_DUPLICATION: u64 = 45;
    pub const VALIDATE_RANGE: u64 = 72;
}

pub const ENGINE_COMPUTE: u32 = 1;
pub const ENGINE_COPY: u32 = 9;
pub const HEAP_ALLOCATE: u32 = 2;
pub const FLAG_VIRTUAL: u32 = 0x8_0000;
/// What libcuda asks for in video memory.
pub const ATTR_VIDEO: u32 = 0x1180_0000;
pub const ATTR_LOCATION_MASK: u32 = 3 << 25;
pub const ATTR_LOCATION_HOST: u32 = 1 << 25;
pub const IMPORTED_VIDEO_MEMORY: u8 = 1;
pub const UUID_BINARY: u32 = 2;

/// A request struct: plain integers, for which any bytes are a value.
///
/// # Safety
/// The type must hold nothing else.
pub unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: the trait's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $size:literal { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name { $(pub $field: $type),* }
        // SAFETY: every field below is an integer or an array of them.
        unsafe impl Plain for $name {}
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

layouts! {
    /// `NVOS00_PARAMETERS`
    Free = 16 { client: Handle, parent: Handle, handle: Handle, status: Status }
    /// `NVOS54_PARAMETERS`
    Control = 32 { client: Handle, object: Handle, command: u32, flags: u32, params: u64, size: u32, status: Status }
    /// `NVOS64_PARAMETERS`
    Alloc = 48 {
        client: Handle, parent: Handle, handle: Handle, class: u32, params: u64, rights: u64,
        size: u32, flags: u32, status: Status,
    }
    /// `NVOS55_PARAMETERS`
    Duplicate = 28 {
        client: Handle, parent: Handle, handle: Handle, source_client: Handle, source: Handle,
        flags: u32, status: Status,
    }
    /// `NVOS32_PARAMETERS`, with the `AllocSize` member of its union.
    Heap = 184 {
        client: Handle, parent: Handle, function: u32, address_space: Handle, heap: u32, status: Status,
        total: u64, free: u64, owner: u32, handle: Handle, kind: u32, flags: u32, attr: u32, shape: [u32; 6],
        size: u64, rest: [u64; 11],
    }
    /// `NV_MEMORY_ALLOCATION_PARAMS`
    MemoryParams = 128 {
        owner: u32, kind: u32, flags: u32, shape: [u32; 3], attr: u32, attr2: u32, format: [u32; 3],
        range: [u64; 2], size: u64, alignment: u64, rest: [u64; 6],
    }
    /// `NV0080_ALLOC_PARAMETERS`
    DeviceParams = 56 { instance: u32, rest: [u32; 13] }
    /// `NV2080_ALLOC_PARAMETERS`
    SubdeviceParams = 4 { instance: u32 }
    /// `NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS`
    GroupParams = 20 { error: Handle, ecc_error: Handle, address_space: Handle, engine: u32, plugin: u32 }
    /// `NV_CHANNEL_ALLOC_PARAMS`
    ChannelParams = 368 { head: [u64; 16], engine: u32, rest: [u32; 59] }
    /// `NV2080_CTRL_GPU_GET_GID_INFO_PARAMS`
    UuidParams = 268 { index: u32, flags: u32, length: u32, data: [u8; 256] }
    /// `NV2080_CTRL_FB_INFO`
    MemoryFigure = 8 { index: u32, kib: u32 }
    /// `NV2080_CTRL_FB_GET_INFO_V2_PARAMS`
    MemoryInfoV2 = 1028 { count: u32, list: [MemoryFigure; 128] }
    /// `NV2080_CTRL_FIFO_DISABLE_CHANNELS_PARAMS`
    DisableChannels = 536 {
        disable: u8, count: u32, only_scheduling: u8, rewind: u8, event: u64,
        clients: [Handle; 64], channels: [Handle; 64],
    }
    /// `NVA06C_CTRL_TIMESLICE_PARAMS`
    TimeSlice = 8 { microseconds: u64 }
    /// `NVB06F_CTRL_GET_CHANNEL_HW_STATE_PARAMS`, and a handle for `JOIN_SERVER`
    Word = 4 { value: u32 }
    /// `NVOS57_PARAMETERS`
    Share = 24 { client: Handle, object: Handle, policy: [u32; 3], status: Status }
    /// `NVA06C_CTRL_GPFIFO_SCHEDULE_PARAMS`
    ScheduleGroup = 3 { enable: u8, rest: [u8; 2] }
    /// `NV0000_CTRL_OS_UNIX_GET_EXPORT_OBJECT_INFO_PARAMS`
    ExportInfo = 80 { fd: i32, instance: u32, gpu_instance: u32, max_objects: u16, metadata: [u8; 64] }
    /// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS`
    ExportObjects = 2128 {
        fd: i32, device: Handle, max_objects: u16, metadata: [u8; 64], objects: [Handle; 512], count: u16, index: u16,
    }
    /// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS`
    ImportObjects = 652 { fd: i32, parent: Handle, objects: [Handle; 128], kinds: [u8; 128], count: u16, index: u16 }
    /// Queues `add_ns` of work, and answers with what is still to do.
    Work = 24 { add_ns: u64, remaining_ns: u64, closed: u8 }
    /// An allocation's contents are one byte, of which all of it is taken to be made.
    Contents = 2 { write: u8, byte: u8 }
    /// Managed pages that come to the card, or leave it.
    Migration = 16 { arriving: u64, leaving: u64 }
    /// `UVM_INITIALIZE_PARAMS`
    UvmInitialize = 16 { flags: u64, status: Status }
    /// `UVM_VALIDATE_VA_RANGE_PARAMS` and `UVM_DISABLE_READ_DUPLICATION_PARAMS`
    UvmRange = 24 { base: u64, length: u64, status: Status }
}

/// The parameters of an allocation, whose layout the kernel takes from the class alone.
pub trait AllocParams: Plain {
    const CLASSES: &[u32];
}

macro_rules! classes {
    ($($params:ty: $($class:ident),+;)*) => {$(
        impl AllocParams for $params {
            const CLASSES: &[u32] = &[$(class::$class),+];
        }
    )*};
}

classes! {
    DeviceParams: DEVICE;
    SubdeviceParams: SUBDEVICE;
    GroupParams: CHANNEL_GROUP;
    ChannelParams: CHANNEL, TURING_CHANNEL;
    MemoryParams: VIDEO_MEMORY, SYSTEM_MEMORY;
}

/// The `_IOWR` number of an escape whose argument is a `T`.
pub const fn request_number<T>(escape: u8) -> u64 {
    3 << 30 | (size_of::<T>() as u64) << 16 | (IOCTL_TYPE as u64) << 8 | escape as u64
}
