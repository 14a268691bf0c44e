//! Contexts, and the memory that they take before the program has asked for any.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use gpuslice_sim_kernel::abi::*;
use gpuslice_sim_kernel::client::Device;
use gpuslice_sim_kernel::machine::quirk;
use gpuslice_sim_kernel::{MIB, Out, PAGE, c_api};

use crate::channels::Channels;
use crate::devices::{MULTIPROCESSORS, THREADS_PER_MULTIPROCESSOR, device};
use crate::managed::Managed;
use crate::mappings::{AddressSpace, Mapped, Mapping};
use crate::memory::Chunk;
use crate::physical::{Physical, Subtree, memory_object};
use crate::{Result, State, Table, driver, error, put, state};

/// With its USERD block and the 264 MiB of this stack, a context takes 500 MiB.
const SIZES: ([u64; 4], u64) = ([2, 56, 86, 90], 1024);
/// And with 6 MiB of stack, 16.
const SMALL_SIZES: ([u64; 4], u64) = ([2; 4], 16);
const LIMIT_STACK_SIZE: u32 = 0;
const TIME_SLICE_US: u64 = 2048;

thread_local!(static CURRENT: Cell<usize> = const { Cell::new(0) });

/// The fields are dropped in their order: channels before their memory, and mappings before their objects.
pub struct Context {
    pub ordinal: i32,
    pub device: Device,
    pub channels: Channels,
    /// All the work that was ever queued.
    pub submitted_ns: u64,
    /// Where the next small block goes.
    pub chunk: Option<Chunk>,
    stack_limit: u64,
    stack: Option<Arc<Mapped>>,
    _semaphores: Managed,
    _buffer_mappings: Vec<Mapping>,
    _buffers: Subtree,
}

/// The sizes of a context's buffers in MiB, and its default stack limit.
fn sizes() -> Result<([u64; 4], u64)> {
    Ok(if driver()?.machine.has(quirk::SMALL_CONTEXTS) { SMALL_SIZES } else { SIZES })
}

fn stack(device: Device, limit: u64) -> Result<Arc<Mapped>> {
    let size = limit.max(1).saturating_mul((MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR).into());
    Mapped::new(if limit == sizes()?.1 { Physical::on_card(device, size)? } else { Physical::from_heap(device, size)? })
}

impl Context {
    fn new(ordinal: i32) -> Result<Self> {
        let (device, (buffer_sizes, stack_limit)) = (device(ordinal)?, sizes()?);
        let space = AddressSpace::of(device)?;
        // The buffers get a parent of their own, so that their end is seen only as the parent's.
        let buffers = Subtree::new(device.device, class::SUBDEVICE, &mut SubdeviceParams::zeroed())?;
        let buffer = |mib| {
            Mapping::new(device, memory_object(buffers.handle, class::VIDEO_MEMORY, ATTR_VIDEO, mib * MIB)?, mib * MIB)
        };
        // As on a card, little comes before the channels.
        let [first, rest @ ..] = buffer_sizes;
        let (first, channels) = (buffer(first)?, Channels::new(&space)?);
        let buffer_mappings = [Ok(first)].into_iter().chain(rest.into_iter().map(buffer)).collect::<Result<_>>()?;
        let context = Self {
            ordinal,
            device,
            channels,
            submitted_ns: 0,
            chunk: None,
            stack_limit,
            _semaphores: Managed::map(PAGE)?,
            stack: Some(stack(device, stack_limit)?),
            _buffer_mappings: buffer_mappings,
            _buffers: buffers,
        };
        // A context works where this control is denied.
        let mut slice = TimeSlice { microseconds: TIME_SLICE_US };
        let _ = driver()?.client.control(context.channels.compute_group(), command::SET_TIME_SLICE, &mut slice);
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

    fn cuCtxCreate_v3(context: Out<usize>, _affinities: usize, _count: i32, _flags: u32, ordinal: i32) {
        CURRENT.set(state()?.contexts.all.add(Context::new(ordinal)?));
        put(context, CURRENT.get())
    }

    fn cuCtxDestroy | cuCtxDestroy_v2 (context: usize) {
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
