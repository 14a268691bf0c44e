//! Memory objects of the kernel's, each freed with its last user.

use gpuslice_sim_kernel::PAGE;
use gpuslice_sim_kernel::abi::{ATTR_LOCATION_HOST, ATTR_VIDEO, AllocParams, Handle, MemoryParams, Plain, class};
use gpuslice_sim_kernel::client::Device;

use crate::{Result, driver, error, from_status};

pub struct Physical {
    pub device: Device,
    pub handle: Handle,
    pub size: u64,
}

/// An object that is freed with all that is below it, in one request.
pub struct Subtree {
    pub parent: Handle,
    pub handle: Handle,
}

impl Subtree {
    pub fn new<T: AllocParams>(parent: Handle, class: u32, params: &mut T) -> Result<Self> {
        Ok(Self { parent, handle: driver()?.client.alloc(parent, class, params).map_err(from_status)? })
    }
}

impl Drop for Subtree {
    fn drop(&mut self) {
        if let Ok(driver) = driver() {
            driver.client.free(self.parent, self.handle);
        }
    }
}

pub fn whole_pages(size: u64) -> Result<u64> {
    match size {
        0 => Err(error::INVALID_VALUE),
        _ => size.checked_next_multiple_of(PAGE).ok_or(error::OUT_OF_MEMORY),
    }
}

pub fn memory_object(parent: Handle, class: u32, attr: u32, size: u64) -> Result<Handle> {
    let client = &driver()?.client;
    let mut params = MemoryParams { owner: client.handle, attr, size, alignment: PAGE, ..MemoryParams::zeroed() };
    client.alloc(parent, class, &mut params).map_err(from_status)
}

impl Physical {
    /// The size goes to the kernel as it is, and the kernel rounds it up.
    pub fn on_card(device: Device, size: u64) -> Result<Self> {
        let rounded = whole_pages(size)?;
        Ok(Self { device, handle: memory_object(device.device, class::VIDEO_MEMORY, ATTR_VIDEO, size)?, size: rounded })
    }

    /// The same, by the older request.
    pub fn from_heap(device: Device, size: u64) -> Result<Self> {
        let size = whole_pages(size)?;
        Ok(Self {
            device,
            handle: driver()?.client.heap_alloc(device.device, size, ATTR_VIDEO).map_err(from_status)?,
            size,
        })
    }

    pub fn on_host(device: Device, size: u64) -> Result<Self> {
        let size = whole_pages(size)?;
        Ok(Self { device, handle: memory_object(device.device, class::SYSTEM_MEMORY, ATTR_LOCATION_HOST, size)?, size })
    }

    /// Host memory by the older request, which only its attributes tell from the card's.
    pub fn pinned(device: Device, size: u64) -> Result<Self> {
        let size = whole_pages(size)?;
        let handle = driver()?.client.heap_alloc(device.device, size, ATTR_LOCATION_HOST).map_err(from_status)?;
        Ok(Self { device, handle, size })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        if let Ok(driver) = driver() {
            driver.client.free(self.device.device, self.handle);
        }
    }
}
