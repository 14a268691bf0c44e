//! The last check: a real container allocates past a small limit.

use std::process::Command;

use gpuslice_host::config::{Config, PATH_VARIABLE};
use gpuslice_host::devices::DeviceCache;
use gpuslice_host::store::Store;
use gpuslice_model::cards::Inventory;
use gpuslice_model::units::Bytes;

use super::probe::Outcome;
use super::{Finding, output_of, requests};

const CHECK: &str = "container";
/// Room for a context, and little more, so that it fits on a busy host.
const LIMIT: Bytes = Bytes::gib(1);
const CUDA_ERROR_OUT_OF_MEMORY: i32 = 2;
const MAKE_ROOM: &str = "try again when a card has room; `gpuslice gpus` shows what takes it";
const SEE_THE_LOG: &str = "run a CUDA program under `gpuslice run` with log_level = \"debug\", and read why";

pub fn check(config: &Config, inventory: &Inventory) -> Finding {
    let wanted = LIMIT.min(requests::most_memory(config, inventory).unwrap_or(LIMIT));
    // The driver's figures are in coarser units than bytes.
    let limit = Bytes::mib(wanted.whole_mib().max(config.placement.min_memory.mib_rounded_up()));
    let outcome =
        run_probe(config, limit).and_then(|text| serde_json::from_str(&text).map_err(|error| error.to_string()));
    match outcome {
        Ok(outcome) => judge(limit, &outcome),
        Err(message) => {
            let cure = if is_full(config, limit) { MAKE_ROOM } else { SEE_THE_LOG };
            Finding::fault(CHECK, format!("a slice of {limit} failed: {message}"), cure)
        }
    }
}

fn is_full(config: &Config, limit: Bytes) -> bool {
    let (Some(cache), Ok(slices)) = (DeviceCache::last(config.paths()), Store::new(&config.state_dir).slices()) else {
        return false;
    };
    gpuslice_host::status::cards(&config.terms(), &cache, &slices).iter().all(|card| card.memory_free_bytes < limit)
}

fn run_probe(config: &Config, limit: Bytes) -> Result<String, String> {
    let gpuslice = std::env::current_exe().map_err(|error| error.to_string())?;
    let mut command = Command::new(&gpuslice);
    command.args(["run", "--memory", &format!("{}Mi", limit.whole_mib())]);
    for (key, value) in requests::required(config) {
        command.arg(format!("--{key}={value}"));
    }
    command.arg("--").arg(&gpuslice);
    command.args(["doctor", "--probe", &limit.0.to_string()]).current_dir("/");
    // The operator's own shell may hide the cards, or add to the request.
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH"));
    command.envs(config.file.iter().map(|file| (PATH_VARIABLE, file)));
    output_of(&mut command)
}

fn judge(limit: Bytes, outcome: &Outcome) -> Finding {
    let unlimited = "see that nothing replaces /etc/ld.so.preload in containers, and do not share this host's GPUs yet";
    let detail = |what: String| format!("in a slice of {limit}, {what}");
    match *outcome {
        Outcome { past: 0, .. } => {
            Finding::fault(CHECK, detail("a block past the limit was granted".into()), unlimited)
        }
        Outcome { within: code, .. } if code != 0 => {
            Finding::fault(CHECK, detail(format!("a small block failed with CUDA error {code}")), SEE_THE_LOG)
        }
        // A full card refuses too, so the refusal alone does not show the limiter.
        Outcome { total, .. } if total != limit.0 => {
            Finding::fault(CHECK, detail(format!("CUDA reports {}", Bytes(total))), unlimited)
        }
        Outcome { past: CUDA_ERROR_OUT_OF_MEMORY, .. } => {
            Finding::ok(CHECK, detail("a small block was granted, and one past the limit was refused".into()))
        }
        Outcome { past, .. } => {
            Finding::fault(CHECK, detail(format!("a block past the limit gave CUDA error {past}, not 2")), SEE_THE_LOG)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Status;
    use super::*;

    #[test]
    fn only_the_limiters_own_refusal_passes() {
        let status = |total, within, past| judge(LIMIT, &Outcome { total, within, past }).status;
        assert_eq!(status(LIMIT.0, 0, 2), Status::Ok);
        for (total, within, past) in [(LIMIT.0, 0, 0), (LIMIT.0, 2, 2), (LIMIT.0, 0, 999), (16 * LIMIT.0, 0, 2)] {
            assert_eq!(status(total, within, past), Status::Fault);
        }
    }
}
