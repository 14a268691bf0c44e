//! The list of commands. Each has a module with its `Args` and a `run` function.

mod check_removal;
mod completions;
mod config;
mod doctor;
mod events;
mod gpus;
mod inspect;
mod install;
mod man;
mod ps;
mod run;
mod serve;
mod top;
mod uninstall;
mod update;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a program of this host in a slice
    ///
    /// With no key of a request, as a flag or as a GPUSLICE_ variable, the program gets no GPU.
    Run(run::Args),
    /// List the GPUs, and what is reserved on each
    Gpus(gpus::Args),
    /// List the slices, and what they use
    Ps(ps::Args),
    /// Show one slice, with its ordinal, index and PID maps
    Inspect(inspect::Args),
    /// Change a running slice
    Update(update::Args),
    /// Watch the GPUs, their slices and their processes
    Top(top::Args),
    /// Show what was placed, refused, out of memory, changed, killed or released
    Events(events::Args),
    /// Serve Prometheus metrics, and guard the memory limits
    Serve(serve::Args),
    /// Set up a container engine to use gpuslice
    Install(install::Args),
    /// Take gpuslice out of a container engine's config
    Uninstall(uninstall::Args),
    /// Check the host, and say how to mend each fault
    Doctor(doctor::Args),
    /// Print the completion script for a shell
    Completions(completions::Args),
    /// Write the manual pages
    Man(man::Args),
    /// Show the settings in effect
    Config(config::Args),
    /// Fail while an engine or a container needs these executables
    #[command(hide = true)]
    CheckRemoval(check_removal::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => run::run(&args),
            Self::Gpus(args) => gpus::run(&args),
            Self::Ps(args) => ps::run(&args),
            Self::Inspect(args) => inspect::run(&args),
            Self::Update(args) => update::run(&args),
            Self::Top(args) => top::run(&args),
            Self::Events(args) => events::run(&args),
            Self::Serve(args) => serve::run(&args),
            Self::Install(args) => install::run(&args),
            Self::Uninstall(args) => uninstall::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Completions(args) => completions::run(&args),
            Self::Man(args) => man::run(&args),
            Self::Config(args) => config::run(&args),
            Self::CheckRemoval(args) => check_removal::run(&args),
        }
    }
}
