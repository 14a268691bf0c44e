//! Who uses a card, and how busy it is.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use gpuslice_sim_kernel::account::Slot;
use gpuslice_sim_kernel::machine::{Machine, quirk};
use gpuslice_sim_kernel::pids::{self, View};
use gpuslice_sim_kernel::schedule::Sample;
use gpuslice_sim_kernel::{Out, c_api, monotonic_ns};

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

/// The real library fails with a smaller buffer, however few samples it has.
const SAMPLE_BUFFER: u32 = 72;

fn samples(handle: usize) -> Result<(&'static Machine, Vec<Sample>), u32> {
    let (machine, card) = with_device(handle, |session, device| Ok((session.machine, device.card)))?;
    if machine.has(quirk::UTILIZATION_FAILS) {
        return Err(error::NOT_SUPPORTED);
    }
    machine.reap();
    Ok((machine, machine.schedule(&card).samples))
}

/// The offset is read once, so that a sample always has the same stamp.
fn wall_clock_us(monotonic: u64) -> u64 {
    static BOOT: LazyLock<SystemTime> = LazyLock::new(|| SystemTime::now() - Duration::from_nanos(monotonic_ns()));
    let since_epoch = (*BOOT + Duration::from_nanos(monotonic)).duration_since(SystemTime::UNIX_EPOCH);
    since_epoch.unwrap_or_default().as_micros().try_into().unwrap_or(u64::MAX)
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
        let percent = samples(handle)?.1.last().map_or(0, |sample| sample.percent);
        rates.put([percent, 0]).ok_or(error::INVALID_ARGUMENT)
    }

    fn nvmlDeviceGetProcessUtilization(handle: usize, list: Out<ProcessSample>, count: Option<&mut u32>, after_us: u64) {
        let (machine, samples) = samples(handle)?;
        let count = count.ok_or(error::INVALID_ARGUMENT)?;
        if *count < SAMPLE_BUFFER {
            *count = SAMPLE_BUFFER;
            return Err(error::INSUFFICIENT_SIZE);
        }
        let mut view = View::of_caller();
        let describe = |sample: &Sample| {
            let time_us = Some(wall_clock_us(sample.time_ns)).filter(|time_us| *time_us > after_us)?;
            // A holder that the caller's namespace does not know has no PID there.
            let pid = reported_pid(machine, &mut view, machine.process(sample.holder)?).unwrap_or(0);
            Some(ProcessSample { pid, time_us, compute_percent: sample.percent, other_engines: [0; 3] })
        };
        let found: Vec<_> = samples.iter().filter_map(describe).collect();
        if found.is_empty() { Err(error::NOT_FOUND) } else { put_list(found, Some(count), list) }
    }
}
