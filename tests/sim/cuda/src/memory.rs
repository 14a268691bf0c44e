//! Blocks that the program knows by address: plain, pitched, managed and pinned ones.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use gpuslice_sim_kernel::{MIB, Out, PAGE, c_api};

use crate::channels::access;
use crate::contexts::current_handle;
use crate::managed::{HostRange, Managed};
use crate::mappings::Mapped;
use crate::physical::{Physical, whole_pages};
use crate::{Result, State, error, put, state};

/// Blocks up to this size share a page.
const SMALL: u64 = MIB;
const ALIGNMENT: u64 = 512;
/// Below the addresses that Linux gives to host mappings.
const FIRST_ADDRESS: u64 = 0x1000_0000_0000;

pub enum Backing {
    Whole(Arc<Mapped>),
    /// A part of a chunk, or of a pool's pieces. It begins at `offset` of the first.
    Part {
        of: Vec<Arc<Mapped>>,
        offset: u64,
    },
    Managed {
        memory: Managed,
        contents: u8,
    },
    Pinned {
        _memory: Physical,
        _range: HostRange,
    },
}

pub struct Block {
    pub size: u64,
    /// The context whose end frees it, or zero.
    pub context: usize,
    pub backing: Backing,
}

/// A page that small blocks are cut from. It lasts as long as one of them does.
pub struct Chunk {
    page: Weak<Mapped>,
    used: u64,
}

#[derive(Default)]
pub struct Blocks {
    pub by_address: BTreeMap<u64, Block>,
    reserved: u64,
    /// The last address freed and its block's size: the next block of that size gets it again.
    last_freed: Option<(u64, u64)>,
}

impl Blocks {
    pub fn reserve(&mut self, size: u64) -> Result<u64> {
        if let Some((address, _)) = self.last_freed.take_if(|(_, freed)| *freed == size) {
            return Ok(address);
        }
        let address = FIRST_ADDRESS + self.reserved;
        self.reserved += Some(whole_pages(size)?).filter(|size| *size < FIRST_ADDRESS).ok_or(error::OUT_OF_MEMORY)?;
        Ok(address)
    }

    pub fn add(&mut self, block: Block) -> Result<u64> {
        let address = match &block.backing {
            Backing::Managed { memory: Managed { range, .. }, .. } | Backing::Pinned { _range: range, .. } => {
                range.address
            }
            _ => self.reserve(block.size)?,
        };
        self.by_address.insert(address, block);
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        let block = self.by_address.remove(&address).ok_or(error::INVALID_VALUE)?;
        if matches!(block.backing, Backing::Whole(_) | Backing::Part { .. }) {
            self.last_freed = Some((address, block.size));
        }
        Ok(())
    }

    pub fn free_all_of(&mut self, context: usize) {
        self.by_address.retain(|_, block| block.context != context);
    }

    pub fn holding(&mut self, address: u64, length: u64) -> Result<&mut Block> {
        let (start, block) = self.by_address.range_mut(..=address).next_back().ok_or(error::INVALID_VALUE)?;
        if (address - start).saturating_add(length) > block.size { Err(error::INVALID_VALUE) } else { Ok(block) }
    }
}

pub fn allocate(state: &mut State, size: u64) -> Result<u64> {
    let context = state.contexts.current()?;
    let backing = if (1..=SMALL).contains(&size) {
        let needed = size.next_multiple_of(ALIGNMENT);
        let open = context.chunk.as_ref().filter(|chunk| chunk.used + needed <= PAGE);
        let (page, used) = match open.and_then(|chunk| Some((chunk.page.upgrade()?, chunk.used))) {
            Some(open) => open,
            None => (Mapped::new(Physical::on_card(context.device, PAGE)?)?, 0),
        };
        context.chunk = Some(Chunk { page: Arc::downgrade(&page), used: used + needed });
        Backing::Part { of: vec![page], offset: used }
    } else {
        Backing::Whole(Mapped::new(Physical::on_card(context.device, size)?)?)
    };
    state.blocks.add(Block { size, context: current_handle(), backing })
}

/// Sets a block's contents if a byte is given, and returns them.
pub fn contents(address: u64, length: u64, byte: Option<u8>) -> Result<u8> {
    let mut state = state()?;
    let context = state.contexts.current()?;
    let (device, channel) = (context.device, context.channels.copy_channel());
    let (place, managed) = match &mut state.blocks.holding(address, length)?.backing {
        Backing::Whole(memory) => (Some(memory.place(0)), None),
        Backing::Part { of, offset } => (of.first().map(|first| first.place(*offset)), None),
        Backing::Pinned { .. } => return Err(error::INVALID_VALUE),
        Backing::Managed { memory, contents } => {
            memory.move_to(Some(device));
            *contents = byte.unwrap_or(*contents);
            (None, Some(*contents))
        }
    };
    // Other threads go on while this one waits for the card.
    drop(state);
    access(channel, place, byte).map(|found| managed.unwrap_or(found))
}

c_api! {
    fn cuMemAlloc_v2(address: Out<u64>, size: u64) {
        put(address, allocate(&mut *state()?, size)?)
    }

    fn cuMemAllocPitch_v2(address: Out<u64>, pitch: Out<u64>, width: u64, height: u64, _element: u32) {
        let row = width.checked_next_multiple_of(ALIGNMENT).ok_or(error::INVALID_VALUE)?;
        put(pitch, row)?;
        put(address, allocate(&mut *state()?, row.saturating_mul(height))?)
    }

    fn cuMemAllocManaged(address: Out<u64>, size: u64, flags: u32) {
        let mut state = state()?;
        state.contexts.current()?;
        if !matches!(flags, 1 | 2) {
            return Err(error::INVALID_VALUE);
        }
        let backing = Backing::Managed { memory: Managed::map(size)?, contents: 0 };
        put(address, state.blocks.add(Block { size, context: current_handle(), backing })?)
    }

    fn cuMemAllocHost_v2 | cuMemHostAlloc (address: Out<u64>, size: u64) {
        let mut state = state()?;
        let memory = Physical::pinned(state.contexts.current()?.device, size)?;
        let backing = Backing::Pinned { _memory: memory, _range: HostRange::new(size)? };
        put(address, state.blocks.add(Block { size, context: current_handle(), backing })?)
    }

    fn cuMemFree_v2 | cuMemFreeHost | cuMemFreeAsync | cuArrayDestroy | cuMipmappedArrayDestroy | cuIpcCloseMemHandle (
        address: u64
    ) {
        let mut state = state()?;
        if address == 0 { Ok(()) } else { state.blocks.free(address) }
    }

    fn cuMemsetD8_v2(address: u64, byte: u8, count: u64) {
        contents(address, count, Some(byte)).map(drop)
    }

    fn cuMemcpyDtoH_v2(host: Out<u8>, address: u64, count: u64) {
        let byte = contents(address, count, None)?;
        host.put_all((0..count).map(|_| byte)).ok_or(error::INVALID_VALUE)
    }
}
