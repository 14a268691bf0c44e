//! UVM's requests, through which CUDA shows memory to a card: reading the program's, and sending the limiter's own.

use alloc::vec;
use alloc::vec::Vec;

use gpuslice_region::{GpuUuid, SWAP_BRANCHES};

use super::ObjectId;
use super::controls::{ControlError, Link, bytes_at, outcome, put, put_wide};
use super::raw::{Field, Ioctl};
use super::swap_abi::{map, range, register, unregister};
use crate::sys::Fd;

/// An earlier beta of that branch maps for fewer cards.
const FIRST_KNOWN: (u32, u32) = (550, 54);
const FIRST_OF_SECOND_LAYOUT: u32 = 590;

/// Which of each pair of values in `swap_abi` this driver has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UvmLayout(usize);

impl UvmLayout {
    /// `None` for a release whose layouts are not known.
    pub fn of(release @ (branch, _): (u32, u32)) -> Option<Self> {
        (SWAP_BRANCHES.contains(&branch) && release >= FIRST_KNOWN)
            .then_some(Self(usize::from(branch >= FIRST_OF_SECOND_LAYOUT)))
    }
}

/// For which card memory is mapped, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access([u8; map::CARD_SIZE]);

impl Access {
    pub fn full(card: GpuUuid) -> Self {
        let mut access = [0; map::CARD_SIZE];
        access[..16].copy_from_slice(&card.0);
        put(&mut access, map::ACCESS, map::FULL_ACCESS);
        Self(access)
    }

    pub fn card(self) -> GpuUuid {
        GpuUuid(bytes_at(&self.0, 0))
    }
}

/// A part of a block at an address of the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuMapping {
    pub address: u64,
    pub length: u64,
    pub offset: u64,
    pub access: Access,
}

pub enum UvmCall {
    /// A client's first context on a card begins.
    RegisterSpace {
        card: GpuUuid,
        control: Fd,
        client: u32,
    },
    /// Its last one has ended, and its channels and mappings end too.
    UnregisterSpace(GpuUuid),
    RegisterChannel {
        client: u32,
    },
    CreateRange {
        address: u64,
        length: u64,
    },
    /// Unmaps the whole range that starts here.
    FreeRange(u64),
    /// One mapping for each card. Each replaces what lay there.
    Map {
        object: ObjectId,
        mappings: Vec<GpuMapping>,
    },
    Unmap {
        card: GpuUuid,
        address: u64,
        length: u64,
    },
}

impl UvmCall {
    /// Whether [`read`](Self::read) may make something of it. Any device can have such a number.
    pub fn may_be(ioctl: &Ioctl) -> bool {
        status_of(ioctl, Some(UvmLayout(0))).is_some()
    }

    /// The request, and where its status goes. With no layout, only the request that comes before all others is read.
    pub fn read<'a>(ioctl: &Ioctl<'a>, layout: Option<UvmLayout>) -> Option<(Self, Field<'a, u32>)> {
        let status = status_of(ioctl, layout)?;
        let args = ioctl.uvm_params(status + 4)?;
        let card = |offset| args.bytes(offset).map(GpuUuid);
        let (address, length) = (args.get(0)?, || args.get(range::LENGTH));
        let call = match ioctl.code() {
            register::SPACE => Self::RegisterSpace {
                card: card(0)?,
                control: Fd(args.get(register::CONTROL_FD)?),
                client: args.get(register::CLIENT)?,
            },
            register::CHANNEL => Self::RegisterChannel { client: args.get(register::CLIENT)? },
            unregister::SPACE | unregister::CARD => Self::UnregisterSpace(card(0)?),
            range::CREATE => Self::CreateRange { address, length: length()? },
            range::FREE => Self::FreeRange(address),
            map::NUMBER => {
                let count = usize::try_from(args.get::<u64>(map::COUNT)?).ok()?.min(map::MAX_CARDS);
                let mapping = |index| {
                    let access = Access(args.bytes(map::CARDS + index * map::CARD_SIZE)?);
                    Some(GpuMapping { address, length: length()?, offset: args.get(map::OFFSET)?, access })
                };
                let object = ObjectId { client: args.get(map::CLIENT)?, handle: args.get(map::HANDLE)? };
                Self::Map { object, mappings: (0..count).map(mapping).collect::<Option<_>>()? }
            }
            _ => Self::Unmap { card: card(range::UNMAP_CARD)?, address, length: length()? },
        };
        Some((call, args.field(status)?))
    }
}

fn status_of(ioctl: &Ioctl, layout: Option<UvmLayout>) -> Option<usize> {
    Some(match (ioctl.code(), layout) {
        (register::SPACE, _) => register::SPACE_STATUS,
        (register::CHANNEL, Some(_)) => register::CHANNEL_STATUS,
        (unregister::SPACE | unregister::CARD, Some(_)) => unregister::SPACE_STATUS,
        (range::CREATE, Some(_)) => range::CREATE_STATUS,
        (range::FREE, Some(layout)) => range::FREE_STATUS[layout.0],
        (range::UNMAP | range::MAP_NOTHING, Some(_)) => range::UNMAP_STATUS,
        (map::NUMBER, Some(_)) => map::STATUS,
        _ => return None,
    })
}

/// The way to the addresses that one client has on its cards.
#[derive(Clone, Copy)]
pub struct Uvm {
    pub link: Link,
    pub client: u32,
    pub fd: Fd,
    pub layout: UvmLayout,
}

impl Uvm {
    pub fn create_range(self, address: u64, length: u64) -> Result<(), ControlError> {
        self.send(range::CREATE, range::CREATE_STATUS, |request| span(request, address, length))
    }

    pub fn free_range(self, address: u64, length: u64) -> Result<(), ControlError> {
        self.send(range::FREE, range::FREE_STATUS[self.layout.0], |request| span(request, address, length))
    }

    pub fn map(self, handle: u32, mapping: GpuMapping) -> Result<(), ControlError> {
        self.send(map::NUMBER, map::STATUS, |request| {
            span(request, mapping.address, mapping.length);
            put_wide(request, map::OFFSET, mapping.offset);
            request[map::CARDS..][..map::CARD_SIZE].copy_from_slice(&mapping.access.0);
            put_wide(request, map::COUNT, 1);
            put(request, map::CONTROL_FD, self.link.fd.0.cast_unsigned());
            put(request, map::CLIENT, self.client);
            put(request, map::HANDLE, handle);
        })
    }

    pub fn unmap(self, mapping: GpuMapping) -> Result<(), ControlError> {
        self.send(range::UNMAP, range::UNMAP_STATUS, |request| {
            span(request, mapping.address, mapping.length);
            request[range::UNMAP_CARD..][..16].copy_from_slice(&mapping.access.card().0);
        })
    }

    pub fn register_channel(self, card: GpuUuid, handle: u32) -> Result<(), ControlError> {
        self.send(register::CHANNEL, register::CHANNEL_STATUS, |request| {
            request[..16].copy_from_slice(&card.0);
            put(request, register::CONTROL_FD, self.link.fd.0.cast_unsigned());
            put(request, register::CLIENT, self.client);
            put(request, register::HANDLE, handle);
        })
    }

    pub fn unregister_channel(self, handle: u32) -> Result<(), ControlError> {
        self.send(unregister::CHANNEL, unregister::CHANNEL_STATUS[self.layout.0], |request| {
            put(request, unregister::CLIENT[self.layout.0], self.client);
            put(request, unregister::HANDLE[self.layout.0], handle);
        })
    }

    fn send(self, number: u32, status: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), ControlError> {
        // The status is each struct's last field, but for padding.
        let mut request = vec![0; status + 8];
        fill(&mut request);
        self.link.kernel.send_to_uvm(self.fd, number, &mut request)?;
        outcome(&request, status)
    }
}

fn span(request: &mut [u8], address: u64, length: u64) {
    put_wide(request, 0, address);
    put_wide(request, range::LENGTH, length);
}
