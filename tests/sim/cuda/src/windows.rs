//! The card's objects that the CPU maps: the doorbell, and the block with the channels' put counters.

use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use gpuslice_sim_kernel::PAGE;
use gpuslice_sim_kernel::abi::{Handle, class};
use gpuslice_sim_kernel::client::{Client, Device};
use gpuslice_sim_kernel::machine::{Machine, quirk};

use crate::mappings::Mapped;
use crate::physical::Physical;
use crate::{Result, driver, error, from_status};

const USERMODE_SIZE: u64 = 64 << 10;

/// Goes through the process's `mmap`, so that the limiter sees it.
fn map(machine: &Machine, client: &Client, device: &Device, object: Handle, length: u64) -> Result<u64> {
    let node = machine.open_device("nvidiactl").map_err(|_| error::OPERATING_SYSTEM)?;
    client.map_memory(device.subdevice, object, length, &node).map_err(from_status)?;
    let (length, access) = (length.try_into().map_err(|_| error::UNKNOWN)?, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    match unsafe { libc::mmap(null_mut(), length, access, libc::MAP_SHARED, node.as_raw_fd(), 0) } {
        libc::MAP_FAILED => Err(error::OPERATING_SYSTEM),
        address => Ok(address as u64),
    }
}

/// It stays mapped for the life of the process.
pub fn map_doorbell(machine: &Machine, client: &Client, device: &Device) -> Result<()> {
    let class = if machine.has(quirk::TURING) { class::TURING_USERMODE } else { class::USERMODE };
    let usermode = client.alloc_bare(device.subdevice, class).map_err(from_status)?;
    map(machine, client, device, usermode, USERMODE_SIZE).map(drop)
}

pub struct Userd {
    pub block: Arc<Mapped>,
    on_cpu: u64,
}

impl Userd {
    pub fn new(device: Device) -> Result<Self> {
        let (driver, memory) = (driver()?, Physical::on_card(device, PAGE)?);
        let on_cpu = map(driver.machine, &driver.client, &device, memory.handle, PAGE)?;
        Ok(Self { block: Mapped::new(memory).inspect_err(|_| unmap(on_cpu))?, on_cpu })
    }
}

fn unmap(address: u64) {
    // SAFETY: the mapping is ours, and this library never reads it.
    unsafe { libc::munmap(address as *mut c_void, PAGE.try_into().unwrap_or(0)) };
}

impl Drop for Userd {
    fn drop(&mut self) {
        if let Ok(driver) = driver() {
            driver.client.unmap_memory(self.block.memory.device.subdevice, self.block.memory.handle);
        }
        unmap(self.on_cpu);
    }
}
