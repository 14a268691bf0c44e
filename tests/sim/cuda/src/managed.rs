//! Managed memory: a mapping of the UVM device, whose pages come to a card when the card touches them.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use gpuslice_sim_kernel::PAGE;
use gpuslice_sim_kernel::abi::{Migration, UvmRange, touch, uvm};
use gpuslice_sim_kernel::client::{self, Device};

use crate::physical::whole_pages;
use crate::{Result, driver, error};

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// A range of the process's addresses, on a page of the card's size.
pub struct HostRange {
    reserved: u64,
    pub address: u64,
    pub size: u64,
}

impl HostRange {
    pub fn new(size: u64) -> Result<Self> {
        let size = whole_pages(size)?;
        let length = size.saturating_add(PAGE).try_into().map_err(|_| error::OUT_OF_MEMORY)?;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        match unsafe { libc::mmap(null_mut(), length, READ_WRITE, ANONYMOUS, -1, 0) } {
            libc::MAP_FAILED => Err(error::OUT_OF_MEMORY),
            at => Ok(Self { reserved: at as u64, address: (at as u64).next_multiple_of(PAGE), size }),
        }
    }

    /// Maps something else over the range, through the process's `mmap`, so that the limiter sees it.
    fn replace(&self, protection: c_int, flags: c_int, fd: c_int, offset: u64) -> io::Result<()> {
        let (at, length) = (self.address as *mut c_void, self.size.try_into().map_err(io::Error::other)?);
        // SAFETY: the range is ours.
        match unsafe { libc::mmap(at, length, protection, flags | libc::MAP_FIXED, fd, offset.cast_signed()) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

impl Drop for HostRange {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and the program has given it back.
        unsafe { libc::munmap(self.reserved as *mut c_void, (self.size + PAGE).try_into().unwrap_or(0)) };
    }
}

pub struct Managed {
    pub range: HostRange,
    resident_on: Option<Device>,
}

impl Managed {
    pub fn map(size: u64) -> Result<Self> {
        let (uvm, range) = (&driver()?.uvm, HostRange::new(size)?);
        let flags = libc::MAP_SHARED | libc::MAP_NORESERVE;
        range.replace(READ_WRITE, flags, uvm.as_raw_fd(), range.address).map_err(|error| {
            // No errno makes the real library say that it is out of memory.
            if error.raw_os_error() == Some(libc::EPERM) { error::NOT_PERMITTED } else { error::UNKNOWN }
        })?;
        // The device behind the node has no pages at this offset, so ordinary ones take their place, unseen.
        let (flags, protection) = (i64::from(ANONYMOUS | libc::MAP_FIXED), i64::from(READ_WRITE));
        // SAFETY: the range is ours.
        unsafe { libc::syscall(libc::SYS_mmap, range.address, range.size, protection, flags, -1i64, 0i64) };
        let send = |number| {
            let mut request = UvmRange { base: range.address, length: range.size, status: 0 };
            // SAFETY: both requests have this layout, which holds no pointer.
            unsafe { client::ioctl(uvm, number, &mut request) }.is_ok() && request.status == 0
        };
        // The real library ignores a refusal of the first, and has this code for one of the second.
        send(uvm::VALIDATE_RANGE);
        if !send(uvm::DISABLE_READ_DUPLICATION) {
            return Err(error::ALREADY_MAPPED);
        }
        Ok(Self { range, resident_on: None })
    }

    /// Brings all the pages to a card. If it is full they stay on the host, where it can still reach them.
    pub fn move_to(&mut self, device: Option<Device>) {
        if self.resident_on.map(|old| old.device) == device.map(|new| new.device) {
            return;
        }
        let migrate = |device: &Device, arriving, leaving| {
            let mut migration = Migration { arriving, leaving };
            driver().is_ok_and(|driver| driver.client.touch(device.device, touch::MIGRATE, &mut migration).is_ok())
        };
        if let Some(old) = &self.resident_on {
            migrate(old, 0, self.range.size);
        }
        self.resident_on = device.filter(|new| migrate(new, self.range.size, 0));
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        self.move_to(None);
        let _ = self.range.replace(libc::PROT_NONE, ANONYMOUS, -1, 0);
    }
}
