//! The list of commands. Each has a module with its `Args` and a `run` function.

mod config;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the settings in effect
    Config(config::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Config(args) => config::run(&args),
        }
    }
}
