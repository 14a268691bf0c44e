//! `gpuslice gpus`: the cards, and what is reserved on each.

use std::process::ExitCode;

use gpuslice_node::config::Config;
use gpuslice_node::driver::Survey;
use gpuslice_node::state::Store;
use gpuslice_node::status::{self, CardStatus};
use gpuslice_node::{admission, log};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = Config::load()?;
    let survey = Survey::fresh(&config)?;
    if let Err(error) = admission::follow(&config, &survey) {
        log!(Warn, "slices with no memory limit keep their last allowance: {error}");
    }
    let cards = status::cards(&config, &survey, &Store::new(&config).slices()?);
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
