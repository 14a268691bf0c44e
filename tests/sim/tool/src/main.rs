//! Makes simulated GPU machines and prints their account.

mod account;
mod new;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use clap::Parser;
use gpuslice_sim_kernel::machine::Machine;

/// Makes simulated GPU machines for gpuslice's tests, and prints their account
#[derive(Parser)]
enum Command {
    /// Make a machine, with its own driver folder, state folder and DIR/config.toml
    New(new::Options),
    /// Print the stand-in kernel's own account as JSON
    Account { dir: PathBuf },
    /// Make the next COUNT requests to open channels fail
    FailOpens { dir: PathBuf, count: u64 },
}

fn open(dir: &Path) -> Result<Machine> {
    Machine::open(dir).with_context(|| format!("no simulated machine in {}", dir.display()))
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::New(options) => new::make(&options)?,
        Command::Account { dir } => println!("{:#}", account::report(&open(&dir)?)),
        Command::FailOpens { dir, count } => open(&dir)?.opens_to_fail().store(count, SeqCst),
    }
    Ok(())
}
