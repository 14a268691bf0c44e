//! Objects and addresses that the limiter has made in the program's client. Each is undone when it is dropped.

use alloc::format;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use gpuslice_region::GpuUuid;
use syscalls::Errno;

use super::blocks::PAGE;
use crate::driver::{Access, ControlError, GpuMapping, Link, ObjectId, Uvm, plain_block};
use crate::sys::{self, File, Mapping, Reservation};

/// Far from the ranges that NVIDIA's libraries use.
static NEXT_HANDLE: AtomicU32 = AtomicU32::new(0x6774_0000);
const MINORS: core::ops::Range<u32> = 0..255;

pub fn new_handle() -> u32 {
    NEXT_HANDLE.fetch_add(1, Relaxed)
}

/// One card, as the program's client has it.
#[derive(Clone, Copy)]
pub struct Site {
    pub uvm: Uvm,
    pub card: GpuUuid,
    pub device: ObjectId,
    pub subdevice: ObjectId,
    /// The device number of the card's node.
    pub node: Option<u64>,
}

pub struct Object {
    link: Link,
    parent: ObjectId,
    pub handle: u32,
}

/// Addresses of the card, at which an object is mapped.
pub struct Range {
    uvm: Uvm,
    pub address: u64,
    length: u64,
}

/// Host memory that the card can reach, at the same address. The fields drop in the order in which they must.
pub struct Pinned {
    pub range: Range,
    _object: Object,
}

/// A block at addresses of the limiter's own.
pub struct View {
    pub range: Range,
    _addresses: Reservation,
}

impl Site {
    pub fn link(self) -> Link {
        self.uvm.link
    }

    /// Has `make` make an object of the device, under the handle that it is given.
    pub fn object(self, make: impl FnOnce(u32) -> Result<(), ControlError>) -> Result<Object, ControlError> {
        let handle = new_handle();
        make(handle).map(|()| Object { link: self.link(), parent: self.device, handle })
    }

    pub fn page(self) -> Result<Object, ControlError> {
        self.object(|handle| self.link().make_block(self.device, handle, plain_block(self.device.client, PAGE)))
    }

    pub fn pin(self, mapping: &Mapping, length: u64) -> Result<Pinned, ControlError> {
        let (_node, link) = self.open_node()?;
        let object = self.object(|handle| link.pin(self.device, handle, mapping.address(), length))?;
        Ok(Pinned { range: self.map(object.handle, mapping.address(), length)?, _object: object })
    }

    pub fn view(self, handle: u32, length: u64) -> Result<View, ControlError> {
        let addresses = Reservation::new(length, PAGE)?;
        Ok(View { range: self.map(handle, addresses.address, length)?, _addresses: addresses })
    }

    /// A new descriptor of the card's node, or failing that of another card's, and the link through it.
    pub fn open_node(self) -> Result<(File, Link), ControlError> {
        let paths = MINORS.map(|minor| format!("/dev/nvidia{minor}\0"));
        let mut found = None;
        for path in paths {
            let Ok(name) = core::ffi::CStr::from_bytes_with_nul(path.as_bytes()) else { continue };
            let Ok(node) = sys::identity_of(name) else { continue };
            let is_the_cards = node.device == self.node;
            if is_the_cards || found.is_none() {
                found = sys::libc::open_device(name).or(found);
            }
            if is_the_cards && found.is_some() {
                break;
            }
        }
        let node = found.ok_or(Errno::ENODEV)?;
        let link = self.link().join(*node)?;
        Ok((node, link))
    }

    fn map(self, handle: u32, address: u64, length: u64) -> Result<Range, ControlError> {
        self.uvm.create_range(address, length)?;
        let range = Range { uvm: self.uvm, address, length };
        self.uvm.map(handle, range.mapping(self.card)).map(|()| range)
    }
}

impl Range {
    pub fn mapping(&self, card: GpuUuid) -> GpuMapping {
        GpuMapping { address: self.address, length: self.length, offset: 0, access: Access::full(card) }
    }
}

// Whatever the driver will not undo here ends with the process.
impl Drop for Object {
    fn drop(&mut self) {
        let _ = self.link.free(self.parent, self.handle);
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        let _ = self.uvm.free_range(self.address, self.length);
    }
}
