//! Finding cards, and what NVML says of each.

use std::ffi::{CStr, c_char};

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

#[repr(C)]
struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_id: u32,
    subsystem_id: u32,
    bus_id: [u8; 32],
}

fn card(handle: usize) -> Result<Card, u32> {
    with_device(handle, |_, device| Ok(device.card))
}

fn find(name: *const c_char, handle: Out<usize>, matches: impl Fn(&Card, &str) -> bool) -> Result<(), u32> {
    if name.is_null() {
        return Err(error::INVALID_ARGUMENT);
    }
    // SAFETY: NVML's callers pass a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = with_session(|session| Ok(session.devices.iter().position(|device| matches(&device.card, &name))))?;
    handle.put(found.ok_or(error::NOT_FOUND)? + 1).ok_or(error::INVALID_ARGUMENT)
}

fn bus_id(card: &Card) -> String {
    format!("0000:{:02X}:00.0", card.pci_bus())
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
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

    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: Out<usize>) {
        find(uuid, handle, |card, uuid| card.uuid_text() == uuid)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(id: *const c_char, handle: Out<usize>) {
        find(id, handle, |card, id| id.to_uppercase().ends_with(&bus_id(card)))
    }

    fn nvmlDeviceGetIndex(handle: usize, index: Out<u32>) {
        card(handle)?;
        index.put((handle - 1).try_into().map_err(|_| error::UNKNOWN)?).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetUUID(handle: usize, text: Out<u8>, capacity: u32) {
        text.put_text(capacity as usize, &card(handle)?.uuid_text()).ok_or(error::INSUFFICIENT_SIZE)
    }

    fn nvmlDeviceGetName(handle: usize, text: Out<u8>, capacity: u32) {
        text.put_text(capacity as usize, &card(handle)?.name()).ok_or(error::INSUFFICIENT_SIZE)
    }

    fn nvmlDeviceGetMinorNumber(handle: usize, minor: Out<u32>) {
        minor.put(card(handle)?.minor).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: Out<PciInfo>) {
        let card = card(handle)?;
        let (legacy_bus_id, bus_id) = (padded(&bus_id(&card)), padded(&format!("0000{}", bus_id(&card))));
        let bus = card.pci_bus();
        info.put(PciInfo { legacy_bus_id, domain: 0, bus, device: 0, device_id: 0x10de, subsystem_id: 0, bus_id })
            .ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetMigMode(handle: usize, current: Out<u32>, pending: Out<u32>) {
        let mode = card(handle)?.has(card_quirk::MIG).into();
        current.put(mode).and(pending.put(mode)).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetComputeMode(handle: usize, mode: Out<u32>) {
        card(handle)?;
        mode.put(0).ok_or(error::INVALID_ARGUMENT)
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
