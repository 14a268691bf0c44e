//! The requests with which the limiter makes objects of its own, or the program's again.

use super::controls::{ControlError, Link, bytes_at, put, put_wide};
use super::swap_abi::{self, channel, cpu_map, pin, version, video};
use super::{ObjectId, abi};
use crate::sys::Fd;

/// More than a channel's parameters take in any release. What libcuda sets lies in the first [`channel::USERD`] bytes
/// and in the two fields of USERD.
const CHANNEL_ROOM: usize = 512;

/// What a block of video memory was asked for with, before the driver wrote its answers there.
pub type BlockParams = [u8; video::SIZE];

/// How libcuda made one of its channels for copies. The limiter makes its own alike, and so names no class.
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyRecipe {
    pub group: [u8; swap_abi::GROUP_SIZE],
    pub channel_class: u32,
    pub channel: [u8; channel::USERD],
    pub engine_class: u32,
    pub engine: [u8; swap_abi::COPY_SIZE],
    /// The size of the parameters that schedule a group, which differs between releases.
    pub schedule_size: usize,
}

/// Where a channel finds its work.
#[derive(Clone, Copy)]
pub struct ChannelMemory {
    pub ring: u64,
    pub entries: u32,
    pub userd: u32,
    pub userd_offset: u64,
}

/// A plain block, as libcuda asks for one.
pub fn plain_block(client: u32, bytes: u64) -> BlockParams {
    let mut params = [0; video::SIZE];
    put(&mut params, video::OWNER, client);
    put(&mut params, abi::video::FLAGS, video::ALIGNED | video::UNMAPPED | video::PERSISTENT);
    put(&mut params, abi::video::ATTR, video::ANY_PAGES);
    put_wide(&mut params, abi::video::BYTES, bytes);
    put_wide(&mut params, video::ALIGNMENT, bytes);
    params
}

impl Link {
    /// The 580 and the 95 of the kernel driver's 580.95.05. A compat libcuda can have another version.
    pub fn driver_release(self) -> Option<(u32, u32)> {
        let mut request = [0; version::SIZE];
        put(&mut request, 0, version::QUERY);
        self.kernel.send(self.fd, version::NUMBER, &mut request, None).ok()?;
        let parts = request[version::TEXT..].split(|byte| !byte.is_ascii_digit());
        let mut numbers = parts.map_while(|part| str::from_utf8(part).ok()?.parse().ok());
        numbers.next().zip(numbers.next())
    }

    pub fn make_block(self, parent: ObjectId, handle: u32, mut params: BlockParams) -> Result<(), ControlError> {
        self.make(parent, handle, abi::CLASS_VIDEO_MEMORY, &mut params)
    }

    pub fn make_copy_group(self, device: ObjectId, handle: u32, mut recipe: CopyRecipe) -> Result<(), ControlError> {
        self.make(device, handle, abi::CLASS_CHANNEL_GROUP, &mut recipe.group)
    }

    pub fn make_copy_channel(
        self,
        group: ObjectId,
        [handle, engine]: [u32; 2],
        mut recipe: CopyRecipe,
        memory: ChannelMemory,
    ) -> Result<(), ControlError> {
        let mut params = [0; CHANNEL_ROOM];
        // What comes before the ring names the program's objects for errors.
        params[channel::RING..channel::USERD].copy_from_slice(&recipe.channel[channel::RING..]);
        put_wide(&mut params, channel::RING, memory.ring);
        put(&mut params, channel::ENTRIES, memory.entries);
        put(&mut params, channel::USERD, memory.userd);
        put_wide(&mut params, channel::USERD_OFFSET, memory.userd_offset);
        self.make(group, handle, recipe.channel_class, &mut params)?;
        self.make(group.sibling(handle), engine, recipe.engine_class, &mut recipe.engine)
    }

    pub fn schedule(self, group: ObjectId, recipe: CopyRecipe) -> Result<(), ControlError> {
        let mut enable = [1, 0, 0, 0, 0, 0, 0, 0];
        self.control(group, abi::group::SCHEDULE, &mut enable[..recipe.schedule_size.min(8)])
    }

    /// What to write to the doorbell for this channel.
    pub fn token(self, channel: ObjectId) -> Result<u32, ControlError> {
        let mut token = [0; 4];
        self.control(channel, channel::TOKEN, &mut token)?;
        Ok(u32::from_le_bytes(bytes_at(&token, 0)))
    }

    pub fn note_address(self, notes: ObjectId, mut note: AddressNote) -> Result<(), ControlError> {
        self.control(notes, swap_abi::address_note::ADD, &mut note)
    }

    /// Lets a new descriptor of a card's node reach this link's clients.
    pub fn join(self, node: Fd) -> Result<Self, ControlError> {
        let mut control = self.fd.0.to_le_bytes();
        self.kernel.send(node, swap_abi::REGISTER_FD, &mut control, None)?;
        Ok(Self { fd: node, ..self })
    }

    /// Only a link through a card's node takes this. The pages stay pinned once they are unmapped.
    pub fn pin(self, device: ObjectId, handle: u32, address: u64, length: u64) -> Result<(), ControlError> {
        let mut request = [0; pin::SIZE];
        put_wide(&mut request, pin::ADDRESS, address);
        put_wide(&mut request, pin::LAST_BYTE, length - 1);
        let fields = [
            (pin::CLIENT, device.client),
            (pin::PARENT, device.handle),
            (pin::HANDLE, handle),
            (pin::CLASS, swap_abi::CLASS_PINNED_MEMORY),
            (pin::FLAGS, pin::PLAIN_PAGES | pin::UNMAPPED),
            (pin::FD, u32::MAX),
        ];
        self.send(pin::NUMBER, request, &fields, None, pin::STATUS)
    }

    /// After this, an `mmap` of `node` shows the block. `flags` are those with which the program mapped one like it.
    pub fn ready_for_mmap(
        self,
        subdevice: ObjectId,
        handle: u32,
        length: u64,
        flags: u32,
        node: Fd,
    ) -> Result<(), ControlError> {
        let mut request = [0; cpu_map::SIZE];
        put_wide(&mut request, cpu_map::LENGTH, length);
        let fields = [
            (cpu_map::CLIENT, subdevice.client),
            (cpu_map::DEVICE, subdevice.handle),
            (cpu_map::HANDLE, handle),
            (cpu_map::FLAGS, flags & !cpu_map::AT_FIXED_ADDRESS),
            (cpu_map::FD, node.0.cast_unsigned()),
        ];
        self.send(cpu_map::NUMBER, request, &fields, None, cpu_map::STATUS)
    }
}

pub type AddressNote = [u8; swap_abi::address_note::SIZE];
