//! The list of commands. Each has a module with its `Args` and a `run` function.

mod completions;
mod config;
mod install;
mod man;
mod uninstall;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set up a container engine to use gpuslice
    Install(install::Args),
    /// Take gpuslice out of a container engine's config
    Uninstall(uninstall::Args),
    /// Print the completion script for a shell
    Completions(completions::Args),
    /// Write the manual pages
    Man(man::Args),
    /// Show the settings in effect
    Config(config::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Install(args) => install::run(&args),
            Self::Uninstall(args) => uninstall::run(&args),
            Self::Completions(args) => completions::run(&args),
            Self::Man(args) => man::run(&args),
            Self::Config(args) => config::run(&args),
        }
    }
}
