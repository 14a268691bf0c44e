//! Which cards CUDA shows, in what order, and what it says of each.

use std::env;

use gpuslice_sim_kernel::abi::{Plain, UUID_BINARY, UuidParams, command, figure};
use gpuslice_sim_kernel::client::Device;
use gpuslice_sim_kernel::machine::Card;
use gpuslice_sim_kernel::{Out, c_api};

use crate::{Result, driver, error, from_status, put, state};

pub const MULTIPROCESSORS: u32 = 132;
pub const THREADS_PER_MULTIPROCESSOR: u32 = 2048;

/// The cards by ordinal, given those that the process may open.
pub fn visible(mut cards: Vec<Card>) -> Result<Vec<Card>> {
    if !env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID") {
        cards.sort_by_key(|card| card.slowness);
    }
    if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
        cards = list.split(',').map_while(|item| named(&cards, item.trim())).collect();
    }
    if cards.iter().enumerate().any(|(at, card)| cards[..at].iter().any(|earlier| earlier.index == card.index)) {
        return Err(error::INVALID_DEVICE);
    }
    if cards.is_empty() { Err(error::NO_DEVICE) } else { Ok(cards) }
}

fn named(cards: &[Card], item: &str) -> Option<Card> {
    if !item.starts_with("GPU-") {
        return cards.get(item.parse::<usize>().ok()?).copied();
    }
    let mut matches = cards.iter().filter(|card| card.uuid_text().starts_with(item));
    matches.next().copied().filter(|_| matches.next().is_none())
}

pub fn device(ordinal: i32) -> Result<Device> {
    let devices = &driver()?.devices;
    usize::try_from(ordinal).ok().and_then(|at| devices.get(at)).copied().ok_or(error::INVALID_DEVICE)
}

fn free_and_total(device: &Device) -> Result<[u64; 2]> {
    driver()?.client.memory_figures(device, [figure::HEAP_FREE, figure::HEAP_SIZE]).map_err(from_status)
}

c_api! {
    fn cuDriverGetVersion(version: Out<i32>) {
        put(version, 13000)
    }

    fn cuDeviceGetName(name: Out<u8>, capacity: u32, ordinal: i32) {
        name.put_text(capacity as usize, &device(ordinal)?.card.name()).ok_or(error::INVALID_VALUE)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        put(count, driver()?.devices.len().try_into().map_err(|_| error::UNKNOWN)?)
    }

    fn cuDeviceGet(handle: Out<i32>, ordinal: i32) {
        device(ordinal)?;
        put(handle, ordinal)
    }

    fn cuDeviceGetUuid | cuDeviceGetUuid_v2 (uuid: Out<[u8; 16]>, ordinal: i32) {
        let mut params = UuidParams { flags: UUID_BINARY, ..UuidParams::zeroed() };
        driver()?.client.control(device(ordinal)?.subdevice, command::GET_UUID, &mut params).map_err(from_status)?;
        put(uuid, std::array::from_fn(|at| params.data[at]))
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, ordinal: i32) {
        const MULTIPROCESSOR_COUNT: u32 = 16;
        const PCI_BUS_ID: u32 = 33;
        const MAX_THREADS_PER_MULTIPROCESSOR: u32 = 39;
        const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
        let card = device(ordinal)?.card;
        let answer = match attribute {
            MULTIPROCESSOR_COUNT => MULTIPROCESSORS,
            PCI_BUS_ID => card.pci_bus(),
            MAX_THREADS_PER_MULTIPROCESSOR => THREADS_PER_MULTIPROCESSOR,
            COMPUTE_CAPABILITY_MAJOR => 9,
            _ => 0,
        };
        put(value, answer)
    }

    fn cuDeviceTotalMem_v2(total: Out<u64>, ordinal: i32) {
        put(total, free_and_total(&device(ordinal)?)?[1])
    }

    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let [free_bytes, total_bytes] = free_and_total(&state()?.contexts.current()?.device)?;
        put(free, free_bytes).and(put(total, total_bytes))
    }
}
