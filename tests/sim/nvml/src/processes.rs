//! Who uses a card, and how busy it is.

use std::sync::atomic::Ordering::SeqCst;

use gpuslice_sim_kernel::account::Slot;
use gpuslice_sim_kernel::machine::{Machine, quirk};
use gpuslice_sim_kernel::pids::{self, View};
use gpuslice_sim_kernel::{Out, c_api};

use crate::{error, with_device};

#[repr(C)]
struct ProcessInfo {
    pid: u32,
    used: u64,
    gpu_instance: u32,
    compute_instance: u32,
}

fn reported_pid(machine: &Machine, view: &mut View, slot: &Slot) -> Option<u32> {
    if machine.in_container() && machine.has(quirk::NVML_HOST_PIDS) {
        Some(pids::host_pid(slot))
    } else {
        view.pid(slot)
    }
}

/// NVML's way with lists: `count` comes in as the room and goes out as the length.
fn put_list<T>(items: Vec<T>, count: Option<&mut u32>, list: Out<T>) -> Result<(), u32> {
    let count = count.ok_or(error::INVALID_ARGUMENT)?;
    let room = std::mem::replace(count, items.len().try_into().map_err(|_| error::UNKNOWN)?);
    if room < *count {
        return Err(error::INSUFFICIENT_SIZE);
    }
    list.put_all(items).ok_or(error::INVALID_ARGUMENT)
}

c_api! {
    fn nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3 (
        handle: usize, count: Option<&mut u32>, list: Out<ProcessInfo>
    ) {
        let (machine, card) = with_device(handle, |session, device| Ok((session.machine, device.card)))?;
        machine.reap();
        let mut view = View::of_caller();
        let users = machine.processes().filter(|slot| slot.cards[card.index].contexts.load(SeqCst) > 0);
        let describe = |slot| {
            let (pid, used) = (reported_pid(machine, &mut view, slot)?, machine.used_by(slot, &card));
            Some(ProcessInfo { pid, used, gpu_instance: u32::MAX, compute_instance: u32::MAX })
        };
        put_list(users.filter_map(describe).collect(), count, list)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3 | nvmlDeviceGetMPSComputeRunningProcesses_v3 (
        handle: usize, count: Option<&mut u32>, list: Out<ProcessInfo>
    ) {
        with_device(handle, |_, _| put_list(Vec::new(), count, list))
    }

    fn nvmlDeviceGetUtilizationRates(handle: usize, rates: Out<[u32; 2]>) {
        with_device(handle, |_, _| rates.put([0, 0]).ok_or(error::INVALID_ARGUMENT))
    }

    fn nvmlDeviceGetProcessUtilization(handle: usize) {
        with_device(handle, |_, _| Err(error::NOT_FOUND))
    }
}
