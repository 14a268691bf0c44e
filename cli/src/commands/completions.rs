//! `gpuslice completions`: the completion script for a shell.

use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// The shell
    shell: clap_complete::Shell,
}

pub fn run(args: &Args, mut cli: clap::Command) -> anyhow::Result<ExitCode> {
    // The generator panics when a write fails, as it does in a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "gpuslice", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
