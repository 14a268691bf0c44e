//! What the driver says of one card. Every call of the guard's into NVML is here.

use std::collections::BTreeMap;

use gpuslice_host::driver::Nvml;
use gpuslice_host::process;
use gpuslice_model::cards::{Card, driver_branch};
use gpuslice_model::units::{Bytes, HostPid, Uuid};
use gpuslice_model::{Context, Error, Result};

/// The inode of the machine's first PID namespace: the kernel's `PROC_PID_INIT_INO`.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// From this branch on, the driver gives PIDs as the caller's namespace knows them.
const TRANSLATES_PIDS: u32 = 570;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reading {
    pub card: Uuid,
    /// The card's total before the processes were listed, and after.
    pub used: [Bytes; 2],
    pub processes: BTreeMap<HostPid, Bytes>,
}

impl Reading {
    /// The lists of processes cost the driver far more than the total. While that is as in `steady`, they are not asked for.
    pub fn take(nvml: &Nvml, card: &Card, steady: &[Self]) -> Result<Self> {
        let index = card.nvml_index;
        let describe = || format!("NVML does not list the processes on GPU {index}");
        let device = nvml.device(index).context(describe)?;
        let used = || device.memory_info().map(|memory| Bytes(memory.used)).context(describe);
        let before = used()?;
        if let Some(same) = steady.iter().find(|reading| reading.card == card.uuid && reading.used == [before; 2]) {
            return Ok(same.clone());
        }
        // A slice must not be judged by its limit on one card and its use of another.
        if Uuid::try_from(device.uuid().context(describe)?).ok() != Some(card.uuid) {
            return Err(
                Error::host(format!("GPU {index} has become another card")).with_cure("start gpuslice serve again")
            );
        }
        let compute = device.running_compute_processes().context(describe)?;
        // A process that is on both lists has one figure.
        let listed = compute.into_iter().chain(device.running_graphics_processes().unwrap_or_default());
        Ok(Self { card: card.uuid, processes: Nvml::memory_figures(listed).collect(), used: [before, used()?] })
    }
}

/// Refuses a driver whose lists of processes this process cannot go by.
pub fn check_driver(nvml: &Nvml) -> Result<()> {
    nvml.check_process_list()?;
    let version = nvml.driver_version()?;
    let branch = driver_branch(&version);
    if branch.is_none_or(|branch| branch < TRANSLATES_PIDS) && process::own_pid_namespace() != FIRST_PID_NAMESPACE {
        return Err(Error::host(format!(
            "driver {version} lists processes by the PIDs of the machine's first PID namespace, which \
                 here would name other processes"
        ))
        .with_cure(format!("install {TRANSLATES_PIDS} or later, or set guard = \"off\" in the config file")));
    }
    Ok(())
}
