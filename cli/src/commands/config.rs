//! `gpuslice config`: the settings in effect, with defaults filled in and paths resolved.

use std::process::ExitCode;

use gpuslice_host::config::Config;
use serde_json::Value;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let settings = serde_json::to_value(Config::load()?)?;
    if args.json {
        output::json(&settings)?;
    } else {
        output::table(["KEY", "VALUE"], flatten("", &settings))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn flatten(key: &str, value: &Value) -> Vec<[String; 2]> {
    match value {
        Value::Object(table) => table
            .iter()
            .flat_map(|(name, value)| flatten(format!("{key}.{name}").trim_start_matches('.'), value))
            .collect(),
        Value::Null => vec![[key.into(), "-".into()]],
        _ => vec![[key.into(), value.to_string()]],
    }
}
