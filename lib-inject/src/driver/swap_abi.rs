//! The numbers and offsets that only swapping relies on, written as those in [`abi`](super::abi) are.
//!
//! They hold for the branches in `SWAP_BRANCHES`. UVM's requests carry no size, so nothing refuses a wrong layout: a
//! list here has one value for the branches before 590, and one for the rest.

/// `AMPERE_USERMODE_A & 0xff`
pub const CLASS_USERMODE_LOW_BYTE: u32 = 0x61;
/// `AMPERE_DMA_COPY_A & 0xff`
pub const CLASS_COPY_LOW_BYTE: u32 = 0xb5;
/// `NV01_MEMORY_SYSTEM_OS_DESCRIPTOR`
pub const CLASS_PINNED_MEMORY: u32 = 0x71;
/// `NV01_CONTEXT_DMA`
pub const CLASS_CONTEXT_DMA: u32 = 2;
/// `NV_CONTEXT_DMA_ALLOCATION_PARAMS.hMemory`
pub const CONTEXT_DMA_MEMORY: usize = 8;
/// `NV_SEMAPHORE_SURFACE`
pub const CLASS_SEMAPHORE_SURFACE: u32 = 0xda;
/// `NV_SEMAPHORE_SURFACE_ALLOC_PARAMETERS.hMaxSubmittedMem`
pub const SEMAPHORE_SURFACE_LAST_MEMORY: usize = 4;
/// `NV_MEMORY_FABRIC`
pub const CLASS_FABRIC_MEMORY: u32 = 0xf8;
/// `NV00F8_ALLOCATION_PARAMETERS.map.hVidMem`
pub const FABRIC_MEMORY: usize = 40;
/// `sizeof(NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS)`
pub const GROUP_SIZE: usize = 20;
/// `sizeof(NVB0B5_ALLOCATION_PARAMETERS)`
pub const COPY_SIZE: usize = 8;
/// `NV_ESC_REGISTER_FD`
pub const REGISTER_FD: u32 = 201;
/// `NV_ESC_EXPORT_TO_DMABUF_FD`
pub const EXPORT_TO_DMA_BUF: u32 = 217;
/// `NVC361_NOTIFY_CHANNEL_PENDING`
pub const DOORBELL: u64 = 0x90;
/// `Nvc56fControl.GPPut`
pub const PUT: u64 = 0x8c;

pub mod version {
    /// `NV_ESC_CHECK_VERSION_STR`
    pub const NUMBER: u32 = 210;
    /// `sizeof(nv_ioctl_rm_api_version_t)`
    pub const SIZE: usize = 72;
    /// `NV_RM_API_VERSION_CMD_QUERY`
    pub const QUERY: u32 = 0x32;
    /// `nv_ioctl_rm_api_version_t.versionString`
    pub const TEXT: usize = 8;
}

/// More of the parameters of video memory.
pub mod video {
    /// `sizeof(NV_MEMORY_ALLOCATION_PARAMS)`
    pub const SIZE: usize = 128;
    /// `NV_MEMORY_ALLOCATION_PARAMS.owner`
    pub const OWNER: usize = 0;
    /// `NV_MEMORY_ALLOCATION_PARAMS.alignment`
    pub const ALIGNMENT: usize = 72;
    /// `NVOS32_ALLOC_FLAGS_FIXED_ADDRESS_ALLOCATE`
    pub const FIXED_ADDRESS: u32 = 0x10;
    /// `NVOS32_ALLOC_FLAGS_IGNORE_BANK_PLACEMENT | NVOS32_ALLOC_FLAGS_ALIGNMENT_FORCE`
    pub const ALIGNED: u32 = 0x101;
    /// `NVOS32_ALLOC_FLAGS_MEMORY_HANDLE_PROVIDED | NVOS32_ALLOC_FLAGS_MAP_NOT_REQUIRED`
    pub const UNMAPPED: u32 = 0xc000;
    /// `NVOS32_ALLOC_FLAGS_PERSISTENT_VIDMEM`
    pub const PERSISTENT: u32 = 0x1_0000;
    /// `DRF_DEF(OS32, _ATTR, _PHYSICALITY, _ALLOW_NONCONTIGUOUS)`
    pub const ANY_PAGES: u32 = 0x1800_0000;
}

pub mod channel {
    /// `NV_CHANNEL_ALLOC_PARAMS.gpFifoOffset`
    pub const RING: usize = 8;
    /// `NV_CHANNEL_ALLOC_PARAMS.gpFifoEntries`
    pub const ENTRIES: usize = 16;
    /// `NV_CHANNEL_ALLOC_PARAMS.hUserdMemory`
    pub const USERD: usize = 32;
    /// `NV_CHANNEL_ALLOC_PARAMS.userdOffset`
    pub const USERD_OFFSET: usize = 64;
    /// `NVA06F_CTRL_CMD_GPFIFO_SCHEDULE`
    pub const SCHEDULE: u32 = 0xa06f_0103;
    /// `NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN`
    pub const TOKEN: u32 = 0xc36f_0108;
}

/// Pins the process's memory, and makes an object of it.
pub mod pin {
    /// `NV_ESC_RM_ALLOC_MEMORY`
    pub const NUMBER: u32 = 0x27;
    /// `sizeof(nv_ioctl_nvos02_parameters_with_fd)`
    pub const SIZE: usize = 56;
    /// `NVOS02_PARAMETERS.hRoot`
    pub const CLIENT: usize = 0;
    /// `NVOS02_PARAMETERS.hObjectParent`
    pub const PARENT: usize = 4;
    /// `NVOS02_PARAMETERS.hObjectNew`
    pub const HANDLE: usize = 8;
    /// `NVOS02_PARAMETERS.hClass`
    pub const CLASS: usize = 12;
    /// `NVOS02_PARAMETERS.flags`
    pub const FLAGS: usize = 16;
    /// `DRF_DEF(OS02, _FLAGS, _PHYSICALITY, _NONCONTIGUOUS) | DRF_DEF(OS02, _FLAGS, _COHERENCY, _CACHED)`
    pub const PLAIN_PAGES: u32 = 0x1010;
    /// `DRF_DEF(OS02, _FLAGS, _MAPPING, _NO_MAP)`
    pub const UNMAPPED: u32 = 0x4000_0000;
    /// `NVOS02_PARAMETERS.pMemory`
    pub const ADDRESS: usize = 24;
    /// `NVOS02_PARAMETERS.limit`
    pub const LAST_BYTE: usize = 32;
    /// `NVOS02_PARAMETERS.status`
    pub const STATUS: usize = 40;
    /// `nv_ioctl_nvos02_parameters_with_fd.fd`
    pub const FD: usize = 48;
}

/// Readies a descriptor, so that an `mmap` of it shows an object to the CPU.
pub mod cpu_map {
    /// `NV_ESC_RM_MAP_MEMORY`
    pub const NUMBER: u32 = 0x4e;
    /// `sizeof(nv_ioctl_nvos33_parameters_with_fd)`
    pub const SIZE: usize = 56;
    /// `NVOS33_PARAMETERS.hClient`
    pub const CLIENT: usize = 0;
    /// `NVOS33_PARAMETERS.hDevice`
    pub const DEVICE: usize = 4;
    /// `NVOS33_PARAMETERS.hMemory`
    pub const HANDLE: usize = 8;
    /// `NVOS33_PARAMETERS.offset`
    pub const OFFSET: usize = 16;
    /// `NVOS33_PARAMETERS.length`
    pub const LENGTH: usize = 24;
    /// `NVOS33_PARAMETERS.status`
    pub const STATUS: usize = 40;
    /// `NVOS33_PARAMETERS.flags`
    pub const FLAGS: usize = 44;
    /// `DRF_DEF(OS33, _FLAGS, _MAP_FIXED, _ENABLE) | DRF_DEF(OS33, _FLAGS, _RESERVE_ON_UNMAP, _ENABLE)`
    pub const AT_FIXED_ADDRESS: u32 = 0xc_0000;
    /// `nv_ioctl_nvos33_parameters_with_fd.fd`
    pub const FD: usize = 48;
}

/// Maps memory for the card without UVM, as graphics and video do.
pub mod dma_map {
    /// `NV_ESC_RM_MAP_MEMORY_DMA`
    pub const NUMBER: u32 = 0x57;
    /// `NVOS46_PARAMETERS.hClient`
    pub const CLIENT: usize = 0;
    /// `NVOS46_PARAMETERS.hMemory`
    pub const HANDLE: usize = 12;
}

/// libcuda notes each block's address, so that other devices' drivers can find it. Both start with the block's handle.
pub mod address_note {
    /// `NV503C_CTRL_CMD_REGISTER_VIDMEM`
    pub const ADD: u32 = 0x503c_0104;
    /// `sizeof(NV503C_CTRL_REGISTER_VIDMEM_PARAMS)`
    pub const SIZE: usize = 32;
    /// `NV503C_CTRL_CMD_UNREGISTER_VIDMEM`
    pub const REMOVE: u32 = 0x503c_0105;
}

/// A channel's commands, and the copy engine's.
pub mod push {
    /// `DRF_DEF(C56F, _DMA, _SEC_OP, _INC_METHOD)`
    pub const METHODS: u32 = 0x2000_0000;
    /// `0 ? NVC56F_DMA_METHOD_COUNT`
    pub const COUNT_SHIFT: u32 = 16;
    /// `DRF_NUM(C56F, _DMA, _METHOD_SUBCHANNEL, NVA06F_SUBCHANNEL_COPY_ENGINE)`
    pub const FOR_COPY_ENGINE: u32 = 0x8000;
    /// `0 ? NVC56F_GP_ENTRY1_LENGTH`
    pub const ENTRY_LENGTH_SHIFT: u32 = 10;
    /// `DRF_DEF(C56F, _GP_ENTRY1, _LEVEL, _SUBROUTINE)`
    pub const ENTRY_LEVEL: u32 = 0x200;
    /// `NVC56F_SET_OBJECT`
    pub const SET_OBJECT: u32 = 0;
    /// `NVC6B5_SET_SEMAPHORE_A`
    pub const SEMAPHORE: u32 = 0x240;
    /// `NVC6B5_LAUNCH_DMA`
    pub const LAUNCH: u32 = 0x300;
    /// `NVC6B5_OFFSET_IN_UPPER`
    pub const ADDRESSES: u32 = 0x400;
    /// `NVC6B5_LINE_LENGTH_IN`
    pub const LENGTH: u32 = 0x418;
    /// `DRF_DEF(C6B5, _LAUNCH_DMA, _DATA_TRANSFER_TYPE, _NON_PIPELINED)`
    pub const COPY: u32 = 2;
    /// `DRF_DEF(C6B5, _LAUNCH_DMA, _SRC_MEMORY_LAYOUT, _PITCH) | DRF_DEF(C6B5, _LAUNCH_DMA, _DST_MEMORY_LAYOUT, _PITCH)`
    pub const LINEAR: u32 = 0x180;
    /// `DRF_DEF(C6B5, _LAUNCH_DMA, _FLUSH_ENABLE, _TRUE)`
    pub const FLUSH: u32 = 4;
    /// `DRF_DEF(C6B5, _LAUNCH_DMA, _SEMAPHORE_TYPE, _RELEASE_ONE_WORD_SEMAPHORE)`
    pub const RELEASE: u32 = 8;
}

/// Both start with the card's UUID, and so do those that undo the first.
pub mod register {
    /// `UVM_REGISTER_GPU_VASPACE`
    pub const SPACE: u32 = 25;
    /// `UVM_REGISTER_CHANNEL`
    pub const CHANNEL: u32 = 27;
    /// `UVM_REGISTER_CHANNEL_PARAMS.rmCtrlFd`
    pub const CONTROL_FD: usize = 16;
    /// `UVM_REGISTER_GPU_VASPACE_PARAMS.hClient`
    pub const CLIENT: usize = 20;
    /// `UVM_REGISTER_CHANNEL_PARAMS.hChannel`
    pub const HANDLE: usize = 24;
    /// `UVM_REGISTER_GPU_VASPACE_PARAMS.rmStatus`
    pub const SPACE_STATUS: usize = 28;
    /// `UVM_REGISTER_CHANNEL_PARAMS.rmStatus`
    pub const CHANNEL_STATUS: usize = 48;
}

pub mod unregister {
    /// `UVM_UNREGISTER_GPU_VASPACE`
    pub const SPACE: u32 = 26;
    /// `UVM_UNREGISTER_GPU`
    pub const CARD: u32 = 38;
    /// `UVM_UNREGISTER_GPU_VASPACE_PARAMS.rmStatus`
    pub const SPACE_STATUS: usize = 16;
    /// `UVM_UNREGISTER_CHANNEL`
    pub const CHANNEL: u32 = 28;
    /// `UVM_UNREGISTER_CHANNEL_PARAMS.hClient`
    pub const CLIENT: [usize; 2] = [16, 0];
    /// `UVM_UNREGISTER_CHANNEL_PARAMS.hChannel`
    pub const HANDLE: [usize; 2] = [20, 4];
    /// `UVM_UNREGISTER_CHANNEL_PARAMS.rmStatus`
    pub const CHANNEL_STATUS: [usize; 2] = [24, 8];
}

/// Addresses at which memory can be mapped. These requests, and those of `map`, start with an address and a length.
pub mod range {
    /// `UVM_CREATE_EXTERNAL_RANGE`
    pub const CREATE: u32 = 73;
    /// `UVM_CREATE_EXTERNAL_RANGE_PARAMS.length`
    pub const LENGTH: usize = 8;
    /// `UVM_CREATE_EXTERNAL_RANGE_PARAMS.rmStatus`
    pub const CREATE_STATUS: usize = 16;
    /// `UVM_FREE`
    pub const FREE: u32 = 34;
    /// `UVM_FREE_PARAMS.rmStatus`
    pub const FREE_STATUS: [usize; 2] = [16, 8];
    /// `UVM_UNMAP_EXTERNAL`
    pub const UNMAP: u32 = 66;
    /// `UVM_MAP_EXTERNAL_SPARSE`
    pub const MAP_NOTHING: u32 = 74;
    /// `UVM_UNMAP_EXTERNAL_PARAMS.gpuUuid`
    pub const UNMAP_CARD: usize = 16;
    /// `UVM_UNMAP_EXTERNAL_PARAMS.rmStatus`
    pub const UNMAP_STATUS: usize = 32;
}

pub mod map {
    /// `UVM_MAP_EXTERNAL_ALLOCATION`
    pub const NUMBER: u32 = 33;
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS.offset`
    pub const OFFSET: usize = 16;
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS.perGpuAttributes`
    pub const CARDS: usize = 24;
    /// `sizeof(((UVM_MAP_EXTERNAL_ALLOCATION_PARAMS *)0)->perGpuAttributes) / sizeof(UvmGpuMappingAttributes)`
    pub const MAX_CARDS: usize = 256;
    /// `sizeof(UvmGpuMappingAttributes)`
    pub const CARD_SIZE: usize = 36;
    /// `UvmGpuMappingAttributes.gpuMappingType`
    pub const ACCESS: usize = 16;
    /// `UvmGpuMappingTypeReadWriteAtomic`
    pub const FULL_ACCESS: u32 = 1;
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS.gpuAttributesCount`
    pub const COUNT: usize = 9240;
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS.rmCtrlFd`
    pub const CONTROL_FD: usize = 9248;
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS.hClient`
    pub const CLIENT: usize = 9252;
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS.hMemory`
    pub const HANDLE: usize = 9256;
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS.rmStatus`
    pub const STATUS: usize = 9260;
}
