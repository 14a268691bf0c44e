//! Finding cards, and what NVML says of each.

use gpuslice_sim_kernel::abi::figure;
use gpuslice_sim_kernel::machine::{Card, card_quirk};
use gpuslice_sim_kernel::{Out, c_api};

use crate::{error, with_device, with_session};

#[repr(C)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

const MEMORY_V2: u32 = 2 << 24 | 40;

fn card(handle: usize) -> Result<Card, u32> {
    with_device(handle, |_, device| Ok(device.card))
}

/// The total, the reserved and the free bytes, through the control that the limiter rewrites.
fn memory(handle: usize) -> Result<(u64, u64, u64), u32> {
    with_device(handle, |session, device| {
        if device.card.has(card_quirk::NO_MEMORY_FIGURE) {
            return Err(error::NOT_SUPPORTED);
        }
        let indices = [figure::TOTAL_RAM_SIZE, figure::HEAP_SIZE, figure::HEAP_FREE];
        let [total, heap, free] = session.client.memory_figures(device, indices).map_err(|_| error::UNKNOWN)?;
        Ok((total, total.saturating_sub(heap), free))
    })
}

c_api! {
    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2 (count: Out<u32>) {
        let devices = with_session(|session| session.devices.len().try_into().map_err(|_| error::UNKNOWN))?;
        count.put(devices).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2 (index: u32, handle: Out<usize>) {
        card(index as usize + 1)?;
        handle.put(index as usize + 1).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetUUID(handle: usize, text: Out<u8>, capacity: u32) {
        text.put_text(capacity as usize, &card(handle)?.uuid_text()).ok_or(error::INSUFFICIENT_SIZE)
    }

    fn nvmlDeviceGetName(handle: usize, text: Out<u8>, capacity: u32) {
        text.put_text(capacity as usize, &card(handle)?.name()).ok_or(error::INSUFFICIENT_SIZE)
    }

    fn nvmlDeviceGetBrand(handle: usize, brand: Out<u32>) {
        const NVIDIA: u32 = 14;
        card(handle)?;
        brand.put(NVIDIA).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: Out<i32>, minor: Out<i32>) {
        card(handle)?;
        major.put(9).and(minor.put(0)).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetMinorNumber(handle: usize, minor: Out<u32>) {
        minor.put(card(handle)?.minor).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetMigMode(handle: usize, current: Out<u32>, pending: Out<u32>) {
        let mode = card(handle)?.has(card_quirk::MIG).into();
        current.put(mode).and(pending.put(mode)).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetMemoryInfo(handle: usize, info: Out<Memory>) {
        let (total, _, free) = memory(handle)?;
        info.put(Memory { total, free, used: total.saturating_sub(free) }).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: usize, info: Option<&mut MemoryV2>) {
        let info = info.ok_or(error::INVALID_ARGUMENT)?;
        if info.version != MEMORY_V2 {
            return Err(error::ARGUMENT_VERSION_MISMATCH);
        }
        (info.total, info.reserved, info.free) = memory(handle)?;
        info.used = info.total.saturating_sub(info.reserved + info.free);
        Ok(())
    }
}
