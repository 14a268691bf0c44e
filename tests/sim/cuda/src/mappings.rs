//! Mapping memory for the cards, through UVM.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use gpuslice_sim_kernel::abi::*;
use gpuslice_sim_kernel::client::{self, Device};

use crate::physical::{Physical, Subtree};
use crate::{Result, driver, from_status};

/// Below the addresses that Linux gives to host mappings, and above the program's.
const FIRST_ADDRESS: u64 = 0x3000_0000_0000;
const READ_WRITE_ATOMIC: u32 = 1;

#[derive(Default)]
pub struct Addresses {
    /// By the card's index.
    spaces: BTreeMap<usize, Weak<AddressSpace>>,
    reserved: u64,
    /// By length.
    freed: BTreeMap<u64, Vec<u64>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each caller pairs a number with the layout that the machine's driver has for it.
pub fn send_uvm<T: Plain>(number: u64, request: &mut T, status: fn(&T) -> Status) -> Result<()> {
    // SAFETY: the request has its number's layout, and none of those holds a pointer.
    unsafe { client::ioctl(&driver()?.uvm, number, request) }.map_err(from_status)?;
    if status(request) == status::OK { Ok(()) } else { Err(from_status(status(request))) }
}

/// A card's address space, which is registered for as long as anything is mapped in it.
pub struct AddressSpace {
    pub device: Device,
    object: Subtree,
    notes: Subtree,
}

impl AddressSpace {
    pub fn of(device: Device) -> Result<Arc<Self>> {
        let (client, mut addresses) = (&driver()?.client, lock(&driver()?.addresses));
        if let Some(space) = addresses.spaces.get(&device.card.index).and_then(Weak::upgrade) {
            return Ok(space);
        }
        let handle = client.alloc_bare(device.device, class::ADDRESS_SPACE).map_err(from_status)?;
        let object = Subtree { parent: device.device, handle };
        let notes = client.alloc_bare(device.subdevice, class::ADDRESS_NOTES).map_err(from_status)?;
        let notes = Subtree { parent: device.subdevice, handle: notes };
        let (uuid, fd) = (device.card.uuid, client.fd());
        let mut request = UvmAddressSpace { uuid, fd, client: client.handle, handle, status: 0 };
        send_uvm(uvm::REGISTER_ADDRESS_SPACE, &mut request, |it| it.status)?;
        let space = Arc::new(Self { device, object, notes });
        addresses.spaces.insert(device.card.index, Arc::downgrade(&space));
        Ok(space)
    }

    pub fn handle(&self) -> Handle {
        self.object.handle
    }

    /// Tells the simulated card what the program's work may touch.
    fn need(&self, address: u64, length: u64) -> Result<()> {
        driver()?.client.touch(self.device.device, touch::NEED, &mut Need { address, length }).map_err(from_status)
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        let mut request = UvmCard { uuid: self.device.card.uuid, status: 0 };
        let _ = send_uvm(uvm::UNREGISTER_ADDRESS_SPACE, &mut request, |it| it.status);
    }
}

/// All of one object at one address, for its own card and any peers.
pub struct Mapping {
    address: u64,
    length: u64,
    object: Handle,
    spaces: Mutex<Vec<Arc<AddressSpace>>>,
    /// Whether it is unmapped from each card before its range is freed, which would do that too.
    unmaps_first: bool,
}

impl Mapping {
    pub fn new(device: Device, object: Handle, length: u64) -> Result<Self> {
        let address = {
            let Addresses { reserved, freed, .. } = &mut *lock(&driver()?.addresses);
            freed.get_mut(&length).and_then(Vec::pop).unwrap_or_else(|| {
                *reserved += length;
                FIRST_ADDRESS + *reserved - length
            })
        };
        send_uvm(uvm::CREATE_RANGE, &mut UvmRange { base: address, length, status: 0 }, |it| it.status)?;
        let mapping = Self { address, length, object, spaces: Mutex::default(), unmaps_first: false };
        mapping.show_to(device)?;
        Ok(mapping)
    }

    fn show_to(&self, device: Device) -> Result<()> {
        let (space, mut spaces) = (AddressSpace::of(device)?, lock(&self.spaces));
        if spaces.iter().any(|shown| Arc::ptr_eq(shown, &space)) {
            return Ok(());
        }
        // First, because the block may be swapped out as soon as it is mapped.
        space.need(self.address, self.length)?;
        match driver()?.machine.driver_branch() {
            ..uvm::MORE_CARDS_SINCE => self.map::<32>(&device),
            _ => self.map::<256>(&device),
        }
        .inspect_err(|_| _ = space.need(self.address, 0))?;
        spaces.push(space);
        Ok(())
    }

    fn map<const CARDS: usize>(&self, device: &Device) -> Result<()> {
        let client = &driver()?.client;
        let tail = UvmMapTail { card_count: 1, fd: client.fd(), client: client.handle, memory: self.object, status: 0 };
        let mut request = UvmMap::<CARDS> { base: self.address, length: self.length, tail, ..Plain::zeroed() };
        request.cards[0] = UvmMapCard { uuid: device.card.uuid, access: READ_WRITE_ATOMIC, rest: [0; 4] };
        send_uvm(uvm::MAP, &mut request, |it| it.tail.status)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (Ok(driver), base, length) = (driver(), self.address, self.length) else { return };
        for space in lock(&self.spaces).iter() {
            let _ = space.need(base, 0);
            if self.unmaps_first {
                let mut request = UvmUnmap { base, length, uuid: space.device.card.uuid, status: 0 };
                let _ = send_uvm(uvm::UNMAP, &mut request, |it| it.status);
            }
        }
        let freed = match driver.machine.driver_branch() {
            ..uvm::SHORTER_SINCE => send_uvm(uvm::FREE, &mut UvmRange { base, length, status: 0 }, |it| it.status),
            _ => send_uvm(uvm::FREE, &mut UvmBase { base, status: 0 }, |it| it.status),
        };
        if freed.is_ok() {
            lock(&driver.addresses).freed.entry(length).or_default().push(base);
        }
    }
}

/// Where a card finds a byte.
#[derive(Default)]
pub struct Place {
    pub card: u8,
    pub address: u64,
}

/// Memory with its mapping, which goes first.
pub struct Mapped {
    /// Where its address is noted for other devices, if it is.
    noted_in: Option<Arc<AddressSpace>>,
    mapping: Mapping,
    pub memory: Arc<Physical>,
}

impl Mapped {
    pub fn new(memory: Physical) -> Result<Arc<Self>> {
        let mapping = Mapping::new(memory.device, memory.handle, memory.size)?;
        let (space, address, size) = (AddressSpace::of(memory.device)?, mapping.address, memory.size);
        let mut note = AddressNote { memory: memory.handle, address, size, offset: 0 };
        driver()?.client.control(space.notes.handle, command::NOTE_ADDRESS, &mut note).map_err(from_status)?;
        Ok(Arc::new(Self { noted_in: Some(space), mapping, memory: Arc::new(memory) }))
    }

    /// For `cuMemMap`, whose memory may have other mappings and outlast them.
    pub fn virtually(memory: Arc<Physical>) -> Result<Arc<Self>> {
        let mut mapping = Mapping::new(memory.device, memory.handle, memory.size)?;
        mapping.unmaps_first = true;
        Ok(Arc::new(Self { noted_in: None, mapping, memory }))
    }

    pub fn show_to(&self, device: Device) -> Result<()> {
        self.mapping.show_to(device)
    }

    pub fn place(&self, offset: u64) -> Place {
        Place { card: self.memory.device.card.index.try_into().unwrap_or(0), address: self.mapping.address + offset }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if let (Ok(driver), Some(space)) = (driver(), &self.noted_in) {
            let mut memory = Word { value: self.memory.handle };
            let _ = driver.client.control(space.notes.handle, command::FORGET_ADDRESS, &mut memory);
        }
    }
}
