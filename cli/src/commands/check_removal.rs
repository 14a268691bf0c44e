//! `gpuslice check-removal`: fails, with the cure, while the host cannot do without these executables. Packages run it.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use gpuslice_host::config::Config;
use gpuslice_host::store::Store;

use gpuslice_engines::{Disk, Engine};

#[derive(clap::Args)]
pub struct Args {
    /// The folder of the executables that are to be removed
    #[arg(long, value_name = "DIR")]
    bin_dir: PathBuf,
    /// Where the host's files are mounted
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let disk = Disk::new(&args.root)?;
    let mut cures = Vec::new();
    // A fault in the config must not keep the package on the host.
    if args.root == Path::new("/")
        && let Ok(slices) = Config::load().and_then(|config| Store::new(&config.state_dir).slices())
        && !slices.is_empty()
    {
        cures.push("stop the containers that `gpuslice ps` lists".into());
    }
    for &engine in Engine::value_variants() {
        for config in engine.configs_that_name(&disk, &args.bin_dir) {
            let reload = engine.reload().map(|command| format!(", then {command}")).unwrap_or_default();
            cures.push(format!("gpuslice uninstall {engine} --engine-config {}{reload}", config.display()));
        }
    }
    ensure!(cures.is_empty(), "containers could not start or stop without gpuslice; first:\n  {}", cures.join("\n  "));
    Ok(ExitCode::SUCCESS)
}
