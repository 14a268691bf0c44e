//! A context's channels: a group for kernels, and three for copies.

use std::path::Path;
use std::thread;
use std::time::Duration;

use gpuslice_sim_kernel::abi::*;
use gpuslice_sim_kernel::machine::quirk;

use crate::mappings::{AddressSpace, Place, send_uvm};
use crate::physical::Subtree;
use crate::windows::Userd;
use crate::{Result, driver, from_status};

const RING_ENTRIES: u32 = 1024;
/// What each channel has of the USERD block. It is less than on a card, so that the host gives fewer pages.
const USERD_STRIDE: u64 = 0x200;
/// The pause between looks at a closed channel doubles from one to the other.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);

struct Channel(Subtree);

impl Drop for Channel {
    fn drop(&mut self) {
        let Ok(driver) = driver() else { return };
        let mut name = UvmChannelName { client: driver.client.handle, handle: self.0.handle, status: 0 };
        let _ = match driver.machine.driver_branch() {
            ..uvm::SHORTER_SINCE => {
                send_uvm(uvm::UNREGISTER_CHANNEL, &mut UvmCardChannel { uuid: [0; 16], name }, |it| it.name.status)
            }
            _ => send_uvm(uvm::UNREGISTER_CHANNEL, &mut name, |it| it.status),
        };
    }
}

/// The channels are freed one by one, and then the group.
struct Group {
    channels: Vec<Channel>,
    group: Subtree,
}

struct Maker<'a> {
    space: &'a AddressSpace,
    userd: &'a Userd,
    made: u64,
}

impl Maker<'_> {
    fn compute_group(&mut self) -> Result<Group> {
        let (driver, device) = (driver()?, self.space.device.device);
        let reaches_server = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_none_or(|path| Path::new(&path).is_dir());
        if !(driver.machine.has(quirk::MPS) && reaches_server) {
            return self.group(if driver.machine.has(quirk::TURING) { 0 } else { ENGINE_COMPUTE }, 8);
        }
        let join = |value| driver.client.touch(device, touch::JOIN_SERVER, &mut Word { value });
        let handle = driver.client.with_new_handle(join).map_err(from_status)?;
        self.fill(Subtree { parent: device, handle }, ENGINE_COMPUTE, 2)
    }

    fn group(&mut self, engine: u32, channels: usize) -> Result<Group> {
        let address_space = if engine < ENGINE_COPY { 0 } else { self.space.handle() };
        let mut params = GroupParams { engine, address_space, ..GroupParams::zeroed() };
        self.fill(Subtree::new(self.space.device.device, class::CHANNEL_GROUP, &mut params)?, engine, channels)
    }

    fn fill(&mut self, group: Subtree, engine: u32, channels: usize) -> Result<Group> {
        let channels = (0..channels).map(|_| self.channel(group.handle, engine)).collect::<Result<_>>()?;
        let group = Group { channels, group };
        let mut params = ScheduleGroup { enable: 1, ..ScheduleGroup::zeroed() };
        driver()?.client.control(group.group.handle, command::SCHEDULE_GROUP, &mut params).map_err(from_status)?;
        Ok(group)
    }

    fn channel(&mut self, group: Handle, engine: u32) -> Result<Channel> {
        let (client, userd) = (&driver()?.client, &self.userd.block);
        let (class, copy_class) = match driver()?.machine.has(quirk::TURING) {
            true => (class::TURING_CHANNEL, class::TURING_COPY),
            false => (class::CHANNEL, class::COPY),
        };
        self.made += 1;
        let (buffer, ring) = (userd.memory.handle, userd.place(0).address);
        let mut params = ChannelParams { buffer, ring, entries: RING_ENTRIES, ..Plain::zeroed() };
        (params.userd[0], params.userd_offsets[0]) = (buffer, self.made * USERD_STRIDE);
        let channel = Subtree::new(group, class, &mut params)?;
        // Compute channels have a copy object too. It names its engine by its number among those for copies.
        let mut params = CopyParams { version: 0, engine: (engine + 2).saturating_sub(ENGINE_COPY).max(1) };
        client.alloc(channel.handle, copy_class, &mut params).map_err(from_status)?;
        let (uuid, fd, handle) = (self.space.device.card.uuid, client.fd(), channel.handle);
        let mut request = UvmChannel { uuid, fd, client: client.handle, handle, ..Plain::zeroed() };
        send_uvm(uvm::REGISTER_CHANNEL, &mut request, |it| it.status)?;
        Ok(Channel(channel))
    }
}

pub struct Channels {
    compute: Group,
    copy: Vec<Group>,
    _userd: Userd,
}

impl Channels {
    pub fn new(space: &AddressSpace) -> Result<Self> {
        let userd = Userd::new(space.device)?;
        let mut maker = Maker { space, userd: &userd, made: 0 };
        let compute = maker.compute_group()?;
        let copy = (0..3).map(|number| maker.group(ENGINE_COPY + number, 4)).collect::<Result<_>>()?;
        Ok(Self { compute, copy, _userd: userd })
    }

    pub fn compute_group(&self) -> Handle {
        self.compute.group.handle
    }

    pub fn copy_channel(&self) -> Handle {
        self.copy[1].channels[1].0.handle
    }
}

/// Has the card set a byte if one is given, and returns it. With no place it only waits for its turn.
pub fn access(channel: Handle, place: Option<Place>, byte: Option<u8>) -> Result<u8> {
    let Place { card, address } = place.unwrap_or_default();
    let mut access = Access { address, card, write: byte.is_some().into(), byte: byte.unwrap_or(0), waits: 0 };
    let mut pause = SHORTEST_PAUSE;
    loop {
        driver()?.client.touch(channel, touch::ACCESS, &mut access).map_err(from_status)?;
        if access.waits == 0 {
            return Ok(access.byte);
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
