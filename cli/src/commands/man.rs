//! `gpuslice man`: the manual pages, made from the same text as `--help`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

#[derive(clap::Args)]
pub struct Args {
    /// The folder for gpuslice.1 and a page per command, such as /usr/local/share/man/man1
    dir: PathBuf,
}

pub fn run(args: &Args, cli: clap::Command) -> anyhow::Result<ExitCode> {
    std::fs::create_dir_all(&args.dir)
        .and_then(|()| clap_mangen::generate_to(cli, &args.dir))
        .with_context(|| format!("cannot write the manual pages to {}", args.dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
