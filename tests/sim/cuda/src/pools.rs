//! Stream-ordered pools, which reserve memory in pieces and keep it until they are trimmed.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuslice_sim_kernel::client::Device;
use gpuslice_sim_kernel::{MIB, Out, c_api};

use crate::devices::device;
use crate::mappings::Mapped;
use crate::memory::{Backing, Block};
use crate::physical::Physical;
use crate::virtual_memory::Properties;
use crate::{Result, State, Table, error, put, state};

const PIECE: u64 = 32 * MIB;
const RELEASE_THRESHOLD: u32 = 4;

pub struct Pool {
    device: Device,
    /// Each with the bytes handed out since it was last idle. A piece is idle when only the pool refers to it.
    pieces: Vec<(Arc<Mapped>, u64)>,
    /// What the pool keeps at a synchronisation.
    threshold: u64,
}

impl Pool {
    fn new(device: Device, threshold: u64) -> Self {
        Self { device, pieces: Vec::new(), threshold }
    }

    pub fn allocate(&mut self, size: u64) -> Result<Block> {
        if size == 0 {
            return Err(error::INVALID_VALUE);
        }
        for (_, used) in self.pieces.iter_mut().filter(|(piece, _)| Arc::strong_count(piece) == 1) {
            *used = 0;
        }
        let room: u64 = self.pieces.iter().map(|(piece, used)| piece.memory.size - used).sum();
        if size > room {
            let growth = (size - room).checked_next_multiple_of(PIECE).ok_or(error::OUT_OF_MEMORY)?;
            self.pieces.push((Mapped::new(Physical::on_card(self.device, growth)?)?, 0));
        }
        let (mut needed, mut parts, mut offset) = (size, Vec::new(), None);
        for (piece, used) in &mut self.pieces {
            let taken = needed.min(piece.memory.size - *used);
            if taken > 0 {
                offset.get_or_insert(*used);
                (*used, needed) = (*used + taken, needed - taken);
                parts.push(piece.clone());
            }
        }
        Ok(Block { size, context: 0, backing: Backing::Part { of: parts, offset: offset.unwrap_or(0) } })
    }

    pub fn trim_to(&mut self, keep: u64) {
        let mut reserved: u64 = self.pieces.iter().map(|(piece, _)| piece.memory.size).sum();
        self.pieces.retain(|(piece, _)| {
            let goes = reserved > keep && Arc::strong_count(piece) == 1;
            reserved -= if goes { piece.memory.size } else { 0 };
            !goes
        });
    }
}

#[derive(Default)]
pub struct Pools {
    all: Table<Pool>,
    /// By ordinal.
    default: BTreeMap<i32, usize>,
    for_graphs: BTreeMap<i32, Pool>,
}

impl Pools {
    fn default_of(&mut self, ordinal: i32) -> Result<usize> {
        let device = device(ordinal)?;
        Ok(*self.default.entry(ordinal).or_insert_with(|| self.all.add(Pool::new(device, 0))))
    }

    pub fn for_graphs(&mut self, ordinal: i32) -> Result<&mut Pool> {
        Ok(self.for_graphs.entry(ordinal).or_insert(Pool::new(device(ordinal)?, u64::MAX)))
    }

    pub fn synchronized(&mut self) {
        self.all.0.values_mut().for_each(|pool| pool.trim_to(pool.threshold));
    }
}

fn allocate(state: &mut State, pool: usize, size: u64) -> Result<u64> {
    state.blocks.add(state.pools.all.get(pool)?.allocate(size)?)
}

c_api! {
    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool (pool: Out<usize>, ordinal: i32) {
        put(pool, state()?.pools.default_of(ordinal)?)
    }

    fn cuMemPoolCreate(pool: Out<usize>, properties: Option<&Properties>) {
        let device = device(properties.ok_or(error::INVALID_VALUE)?.location_id)?;
        put(pool, state()?.pools.all.add(Pool::new(device, 0)))
    }

    fn cuMemPoolSetAttribute(pool: usize, attribute: u32, value: Option<&u64>) {
        let threshold = value.filter(|_| attribute == RELEASE_THRESHOLD).ok_or(error::INVALID_VALUE)?;
        state()?.pools.all.get(pool)?.threshold = *threshold;
        Ok(())
    }

    fn cuMemPoolTrimTo(pool: usize, keep: u64) {
        state()?.pools.all.get(pool)?.trim_to(keep);
        Ok(())
    }

    fn cuMemAllocAsync(address: Out<u64>, size: u64, _stream: usize) {
        let mut state = state()?;
        let ordinal = state.contexts.current()?.ordinal;
        let pool = state.pools.default_of(ordinal)?;
        put(address, allocate(&mut state, pool, size)?)
    }

    fn cuMemAllocFromPoolAsync(address: Out<u64>, size: u64, pool: usize, _stream: usize) {
        put(address, allocate(&mut *state()?, pool, size)?)
    }
}
