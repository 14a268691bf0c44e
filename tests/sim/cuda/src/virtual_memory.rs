//! `cuMemCreate` and its mappings. Memory lasts until its handle is released and its last mapping is gone.

use std::sync::Arc;

use gpuslice_sim_kernel::{Out, PAGE, c_api};

use crate::devices::device;
use crate::mappings::Mapped;
use crate::memory::{Backing, Block};
use crate::physical::Physical;
use crate::{Table, error, put, state};

pub const HANDLE_DESCRIPTOR: u32 = 1;
const LOCATION_DEVICE: u32 = 1;

/// How `CUmemAllocationProp` and `CUmemPoolProps` both begin.
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    pub location_id: i32,
}

/// How `CUmemAccessDesc` begins. Only the first of a list is read.
#[repr(C)]
struct AccessRight {
    location_kind: u32,
    location_id: i32,
}

pub struct Allocation {
    pub memory: Arc<Physical>,
    pub exportable: bool,
}

pub type Allocations = Table<Allocation>;

c_api! {
    fn cuMemCreate(handle: Out<usize>, size: u64, properties: Option<&Properties>, _flags: u64) {
        let properties = properties.filter(|_| size.is_multiple_of(PAGE)).ok_or(error::INVALID_VALUE)?;
        let memory = Arc::new(match properties.location_kind {
            LOCATION_DEVICE => Physical::on_card(device(properties.location_id)?, size)?,
            _ => Physical::on_host(device(0)?, size)?,
        });
        let exportable = properties.handle_types & HANDLE_DESCRIPTOR != 0;
        put(handle, state()?.allocations.add(Allocation { memory, exportable }))
    }

    fn cuMemRelease(handle: usize) {
        state()?.allocations.take(handle).map(drop).map_err(|_| error::INVALID_VALUE)
    }

    fn cuMemAddressReserve(address: Out<u64>, size: u64) {
        put(address, state()?.blocks.reserve(size)?)
    }

    fn cuMemAddressFree(address: u64, size: u64) {
        let mapped = state()?.blocks.by_address.range(address..address.saturating_add(size)).next().is_some();
        if mapped { Err(error::INVALID_VALUE) } else { Ok(()) }
    }

    fn cuMemMap(address: u64, size: u64, offset: u64, handle: usize, _flags: u64) {
        let mut state = state()?;
        let memory = state.allocations.get(handle).map_err(|_| error::INVALID_VALUE)?.memory.clone();
        if offset != 0 || size > memory.size {
            return Err(error::INVALID_VALUE);
        }
        if state.blocks.holding(address, 1).is_ok() {
            return Err(error::ALREADY_MAPPED);
        }
        let backing = Backing::Whole(Mapped::virtually(memory)?);
        state.blocks.by_address.insert(address, Block { size, context: 0, backing });
        Ok(())
    }

    fn cuMemSetAccess(address: u64, _size: u64, first: Option<&AccessRight>) {
        match (&state()?.blocks.holding(address, 1)?.backing, first) {
            (Backing::Whole(mapped), Some(right)) if right.location_kind == LOCATION_DEVICE => {
                mapped.show_to(device(right.location_id)?)
            }
            _ => Ok(()),
        }
    }

    fn cuMemUnmap(address: u64, size: u64) {
        let blocks = &mut state()?.blocks;
        blocks.holding(address, 1)?;
        blocks.by_address.retain(|start, _| !(address..address.saturating_add(size)).contains(start));
        Ok(())
    }
}
