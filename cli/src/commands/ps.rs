//! `gpuslice ps`: the slices, and what they use.

use std::process::ExitCode;

use gpuslice_host::config::Config;
use gpuslice_host::status::{self, GpuStatus, Observer, SliceStatus};
use gpuslice_host::store::Store;
use gpuslice_model::slice::display_name;

use crate::output::{self, or_dash};
use crate::utilisation;

/// How many processes a row names.
const MAX_PIDS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = Config::load()?;
    let observer = Observer::new(Store::new(&config.state_dir));
    let mut slices: Vec<_> =
        Store::new(&config.state_dir).slices()?.iter().map(|slice| observer.status(slice)).collect();
    add_utilisation(&config, &mut slices);
    if args.json {
        output::json(&slices)?;
    } else {
        let header =
            ["SLICE", "GPU", "USED", "LIMIT", "PEAK", "REFUSED", "BUSY", "CAP", "HELD", "PID:HOST PID", "NOTE"];
        output::table(header, slices.iter().flat_map(|slice| slice.gpus.iter().map(move |gpu| row(slice, gpu))))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The slices are still worth showing when the driver does not answer.
pub(super) fn add_utilisation(config: &Config, slices: &mut [SliceStatus]) {
    if status::lacks_utilisation(slices) {
        utilisation::add(config, slices);
    }
}

pub(super) fn note(slice: &SliceStatus) -> Option<String> {
    let unloadable = slice.limiter_unloadable.as_ref().map(|why| format!("no limiter: {why}"));
    unloadable.or_else(|| slice.ledger_damaged.then(|| "use unknown: its ledger is damaged".into()))
}

fn row(slice: &SliceStatus, gpu: &GpuStatus) -> [String; 11] {
    let pairs =
        slice.processes.iter().map(|process| format!("{}:{}", process.container_pid, or_dash(process.host_pid)));
    let more = slice.processes.len().checked_sub(MAX_PIDS).filter(|&more| more > 0).map(|more| format!("+{more}"));
    let [index, used, limit, peak, refused, busy, cap, held] = figures(gpu);
    [
        display_name(&slice.id, slice.pod.as_ref()),
        index,
        used,
        limit,
        peak,
        refused,
        busy,
        cap,
        held,
        pairs.take(MAX_PIDS).chain(more).collect::<Vec<_>>().join(" "),
        note(slice).unwrap_or_default(),
    ]
}

/// The cells from GPU to HELD.
pub(super) fn figures(gpu: &GpuStatus) -> [String; 8] {
    [
        gpu.nvml_index.to_string(),
        gpu.memory_used_bytes.to_string(),
        or_dash(gpu.memory_limit_bytes),
        gpu.memory_peak_bytes.to_string(),
        gpu.refusals.to_string(),
        or_dash(gpu.utilisation_percent.map(|percent| format!("{percent:.0}%"))),
        or_dash(gpu.compute_limit_percent.map(|cap| format!("{cap}%"))),
        format!("{:.1}s", gpu.held_back_seconds),
    ]
}
