//! `gpuslice uninstall`: takes gpuslice out of a container engine's config.

use std::process::ExitCode;

use crate::target::Target;
use gpuslice_engines::{Files, launcher_path};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (disk, config) = args.target.open()?;
    let mut plan = args.target.engine.editor().uninstall(&disk, &config)?;
    let launcher = launcher_path(&config);
    if !plan.changes.is_empty() && disk.read(&launcher)?.is_some() {
        let launcher = launcher.display();
        plan.notes.push(format!("{launcher} stays, since the engine stops running containers through it"));
    }
    args.target.carry_out(&plan, &disk, &config, "does not use gpuslice", || Ok(None))?;
    Ok(args.target.status(&plan))
}
