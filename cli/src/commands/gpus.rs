//! `gpuslice gpus`: the cards, and what is reserved on each.

use std::process::ExitCode;

use gpuslice_host::admission;
use gpuslice_host::config::Config;
use gpuslice_host::devices::DeviceCache;
use gpuslice_host::status::{self, CardStatus};
use gpuslice_host::store::Store;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = Config::load()?;
    let cache = DeviceCache::fresh(config.paths())?;
    if let Err(error) = admission::follow(Store::new(&config.state_dir), &config.terms(), &cache) {
        log::warn!("slices with no memory limit keep their last allowance: {error}");
    }
    let cards = status::cards(&config.terms(), &cache, &Store::new(&config.state_dir).slices()?);
    if args.json {
        output::json(&cards)?;
    } else {
        let header = ["GPU", "NAME", "MEMORY", "RESERVED", "OUTSIDE", "FREE", "CAPS", "SLICES", "UUID"];
        output::table(header, cards.iter().map(row))?;
        for card in &cards {
            if let Some(why) = &card.unusable {
                eprintln!("gpuslice: GPU {} cannot be sliced: {why}", card.nvml_index);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn row(card: &CardStatus) -> [String; 9] {
    [
        card.nvml_index.to_string(),
        card.name.clone(),
        card.memory_total_bytes.to_string(),
        card.memory_reserved_bytes.to_string(),
        card.memory_outside_bytes.to_string(),
        card.memory_free_bytes.to_string(),
        format!("{}%", card.compute_reserved_percent),
        card.slices.to_string(),
        card.uuid.to_string(),
    ]
}
