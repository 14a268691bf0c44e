//! Contexts: their channels, and the memory that they take before the program has asked for any.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

use gpuslice_sim_kernel::abi::*;
use gpuslice_sim_kernel::client::Device;
use gpuslice_sim_kernel::machine::quirk;
use gpuslice_sim_kernel::{MIB, Out, PAGE, c_api};

use crate::devices::{MULTIPROCESSORS, THREADS_PER_MULTIPROCESSOR, device};
use crate::managed::Managed;
use crate::memory::Chunk;
use crate::physical::{Physical, memory_object};
use crate::{Result, State, Table, driver, error, from_status, put, state};

/// With the 264 MiB of the default stack, a context takes 500 MiB.
const BUFFERS_MIB: [u64; 5] = [2, 56, 86, 90, 2];
const DEFAULT_STACK: u64 = 1024;
const LIMIT_STACK_SIZE: u32 = 0;
const TIME_SLICE_US: u64 = 2048;

thread_local!(static CURRENT: Cell<usize> = const { Cell::new(0) });

/// An object that is freed with all that is below it, in one request.
struct Subtree {
    parent: Handle,
    handle: Handle,
}

impl Subtree {
    fn new<T: AllocParams>(parent: Handle, class: u32, params: &mut T) -> Result<Self> {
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

/// The channels are freed one by one, and then the group.
pub struct ChannelGroup {
    _channels: Vec<Subtree>,
    group: Subtree,
}

impl ChannelGroup {
    fn new(device: &Device, engine: u32, channels: usize) -> Result<Self> {
        let mut params = GroupParams { engine, ..GroupParams::zeroed() };
        Self::under(Subtree::new(device.device, class::CHANNEL_GROUP, &mut params)?, engine, channels)
    }

    fn for_compute(device: &Device) -> Result<Self> {
        let driver = driver()?;
        let reaches_server = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_none_or(|path| Path::new(&path).is_dir());
        if !(driver.machine.has(quirk::MPS) && reaches_server) {
            return Self::new(device, if driver.machine.has(quirk::TURING) { 0 } else { ENGINE_COMPUTE }, 8);
        }
        let join = |value| driver.client.touch(device.device, touch::JOIN_SERVER, &mut Word { value });
        let handle = driver.client.with_new_handle(join).map_err(from_status)?;
        Self::under(Subtree { parent: device.device, handle }, ENGINE_COMPUTE, 2)
    }

    fn under(group: Subtree, engine: u32, channels: usize) -> Result<Self> {
        let class = if driver()?.machine.has(quirk::TURING) { class::TURING_CHANNEL } else { class::CHANNEL };
        let channel = |_| Subtree::new(group.handle, class, &mut ChannelParams { engine, ..Plain::zeroed() });
        let channels = (0..channels).map(channel).collect::<Result<_>>()?;
        let mut params = ScheduleGroup { enable: 1, ..ScheduleGroup::zeroed() };
        driver()?.client.control(group.handle, command::SCHEDULE_GROUP, &mut params).map_err(from_status)?;
        Ok(Self { _channels: channels, group })
    }

    pub fn handle(&self) -> Handle {
        self.group.handle
    }
}

pub struct Context {
    pub ordinal: i32,
    pub device: Device,
    pub compute: ChannelGroup,
    /// All the work that was ever queued.
    pub submitted_ns: u64,
    /// Where the next small block goes.
    pub chunk: Option<Chunk>,
    stack_limit: u64,
    stack: Option<Physical>,
    _copy: Vec<ChannelGroup>,
    _semaphores: Managed,
    _buffers: Subtree,
}

fn stack(device: Device, limit: u64) -> Result<Physical> {
    Physical::from_heap(device, limit.max(1).saturating_mul((MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR).into()))
}

impl Context {
    fn new(ordinal: i32) -> Result<Self> {
        let device = device(ordinal)?;
        // The buffers get a parent of their own, so that their end is seen only as the parent's.
        let buffers = Subtree::new(device.device, class::SUBDEVICE, &mut SubdeviceParams::zeroed())?;
        for mib in BUFFERS_MIB {
            memory_object(buffers.handle, class::VIDEO_MEMORY, ATTR_VIDEO, mib * MIB)?;
        }
        let context = Self {
            ordinal,
            device,
            compute: ChannelGroup::for_compute(&device)?,
            submitted_ns: 0,
            chunk: None,
            stack_limit: DEFAULT_STACK,
            _copy: (0..3).map(|number| ChannelGroup::new(&device, ENGINE_COPY + number, 4)).collect::<Result<_>>()?,
            _semaphores: Managed::map(PAGE)?,
            stack: Some(stack(device, DEFAULT_STACK)?),
            _buffers: buffers,
        };
        // A context works where this control is denied.
        let mut slice = TimeSlice { microseconds: TIME_SLICE_US };
        let _ = driver()?.client.control(context.compute.handle(), command::SET_TIME_SLICE, &mut slice);
        Ok(context)
    }
}

#[derive(Default)]
pub struct Contexts {
    pub all: Table<Context>,
    /// By ordinal: the context, and how often it is retained.
    primary: BTreeMap<i32, (usize, u32)>,
}

impl Contexts {
    pub fn current(&mut self) -> Result<&mut Context> {
        self.all.get(current_handle()).map_err(|_| error::INVALID_CONTEXT)
    }
}

pub fn current_handle() -> usize {
    CURRENT.get()
}

fn destroy(state: &mut State, context: usize) -> Result<()> {
    state.blocks.free_all_of(context);
    state.modules.0.retain(|_, module| module.context != context);
    state.contexts.primary.retain(|_, (primary, _)| *primary != context);
    if CURRENT.get() == context {
        CURRENT.set(0);
    }
    state.contexts.all.take(context).map(drop).map_err(|_| error::INVALID_CONTEXT)
}

c_api! {
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: i32) {
        let contexts = &mut state()?.contexts;
        let (handle, users) = match contexts.primary.get(&ordinal) {
            Some(primary) => *primary,
            None => (contexts.all.add(Context::new(ordinal)?), 0),
        };
        contexts.primary.insert(ordinal, (handle, users + 1));
        put(context, handle)
    }

    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2 (ordinal: i32) {
        let mut state = state()?;
        let (handle, users) = state.contexts.primary.get_mut(&ordinal).ok_or(error::INVALID_CONTEXT)?;
        *users -= 1;
        match (*handle, *users) {
            (handle, 0) => destroy(&mut state, handle),
            _ => Ok(()),
        }
    }

    fn cuCtxCreate_v2(context: Out<usize>, _flags: u32, ordinal: i32) {
        CURRENT.set(state()?.contexts.all.add(Context::new(ordinal)?));
        put(context, CURRENT.get())
    }

    fn cuCtxDestroy_v2(context: usize) {
        destroy(&mut *state()?, context)
    }

    fn cuCtxSetCurrent(context: usize) {
        if state()?.contexts.all.get(context).is_err() && context != 0 {
            return Err(error::INVALID_CONTEXT);
        }
        CURRENT.set(context);
        Ok(())
    }

    fn cuCtxGetLimit(value: Out<u64>, limit: u32) {
        let stack_limit = state()?.contexts.current()?.stack_limit;
        put(value, if limit == LIMIT_STACK_SIZE { stack_limit } else { 0 })
    }

    fn cuCtxSetLimit(limit: u32, value: u64) {
        let mut state = state()?;
        let context = state.contexts.current()?;
        if limit != LIMIT_STACK_SIZE {
            return Ok(());
        }
        // The old stack goes first, or a slice that is full could never shrink it.
        context.stack = None;
        match stack(context.device, value) {
            Ok(new) => (context.stack, context.stack_limit) = (Some(new), value),
            Err(code) => {
                context.stack = stack(context.device, context.stack_limit).ok();
                return Err(code);
            }
        }
        Ok(())
    }
}
