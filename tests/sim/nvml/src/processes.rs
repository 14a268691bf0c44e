//! Who uses a card, and how busy it is.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use gpuslice_sim_kernel::machine::{Machine, quirk};
use gpuslice_sim_kernel::pids::View;
use gpuslice_sim_kernel::samples::RING_LENGTH;
use gpuslice_sim_kernel::schedule::Sample;
use gpuslice_sim_kernel::{Out, c_api};

use crate::{error, with_device};

#[repr(C)]
struct ProcessInfo {
    pid: u32,
    used: u64,
    gpu_instance: u32,
    compute_instance: u32,
}

#[repr(C)]
struct ProcessSample {
    pid: u32,
    time_us: u64,
    compute_percent: u32,
    other_engines: [u32; 3],
}

fn samples(handle: usize) -> Result<(&'static Machine, Vec<Sample>), u32> {
    let (machine, card) = with_device(handle, |session, device| Ok((session.machine, device.card)))?;
    if machine.has(quirk::UTILIZATION_FAILS) {
        return Err(error::NOT_SUPPORTED);
    }
    machine.reap();
    Ok((machine, machine.schedule(&card).samples))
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
            let (pid, used) = (view.reported_pid(machine, slot)?, machine.used_by(slot, &card));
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
        let percent = samples(handle)?.1.last().map_or(0, |sample| (sample.busy + 50) / 100);
        rates.put([percent, 0]).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetProcessUtilization(handle: usize, list: Out<ProcessSample>, count: Option<&mut u32>, after_us: u64) {
        let (machine, mut samples) = samples(handle)?;
        let count = count.ok_or(error::INVALID_ARGUMENT)?;
        // The real library fails with a smaller buffer, however few processes it has.
        if (*count as usize) < RING_LENGTH {
            *count = RING_LENGTH.try_into().map_err(|_| error::UNKNOWN)?;
            return Err(error::INSUFFICIENT_SIZE);
        }
        let time_us = |sample: &Sample| machine.wall_clock_ns(sample.time_ns) / 1000;
        samples.retain(|sample| time_us(sample) > after_us);
        // Each process gets one entry, with its mean over all the time that was asked for.
        let (mut view, mut sums) = (View::of_caller(), BTreeMap::new());
        for sample in &samples {
            if let Some(pid) = machine.process(sample.holder).and_then(|slot| view.reported_pid(machine, slot)) {
                *sums.entry(pid).or_insert(0) += sample.busy;
            }
        }
        let time_us = samples.last().filter(|_| !sums.is_empty()).map(time_us).ok_or(error::NOT_FOUND)?;
        let whole = 100 * u32::try_from(samples.len()).map_err(|_| error::UNKNOWN)?;
        let describe = |(pid, sum)| ProcessSample { pid, time_us, compute_percent: sum / whole, other_engines: [0; 3] };
        put_list(sums.into_iter().map(describe).collect(), Some(count), list)
    }
}
