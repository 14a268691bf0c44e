//! What `install` and `uninstall` share: which config to edit, and how a plan is shown or made.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpuslice_model::Error;

use gpuslice_engines::{Change, Disk, Engine, Plan, folder_for_extras};

/// 1 is a failure, and 2 a wrong command line.
const WOULD_CHANGE: u8 = 3;

#[derive(clap::Args)]
pub struct Target {
    /// The container engine
    pub engine: Engine,
    /// The engine's config file [default: its usual place]
    #[arg(long, value_name = "FILE")]
    engine_config: Option<PathBuf>,
    /// Show the changes as a diff, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run, end with status 3 if there is something to change
    #[arg(long, requires = "dry_run")]
    exit_code: bool,
    /// Where the host's files are mounted, when this runs in a container; every other path is then the host's
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

impl Target {
    /// The host's files, and the engine's config among them.
    pub fn open(&self) -> Result<(Disk, PathBuf)> {
        let disk = Disk::new(&self.root)?;
        let config = match &self.engine_config {
            Some(path) => std::path::absolute(path)?,
            None => self.engine.default_config(&disk)?,
        };
        Ok((disk, config))
    }

    pub fn status(&self, plan: &Plan) -> ExitCode {
        if self.exit_code && !plan.changes.is_empty() { ExitCode::from(WOULD_CHANGE) } else { ExitCode::SUCCESS }
    }

    pub fn has_usual_config(&self) -> bool {
        self.engine_config.is_none()
    }

    /// Makes or shows the changes, and tells whether any was made. `already` is the engine's state when there is none.
    /// `check` names the program that accepts the result. If it or a change fails, all are taken back.
    pub fn carry_out(
        &self,
        plan: &Plan,
        disk: &Disk,
        config: &Path,
        already: &str,
        check: impl FnOnce() -> Result<Option<PathBuf>, Error>,
    ) -> Result<bool> {
        // The report is printed last, so that a closed pipe cannot stop the work half done.
        let mut report = String::new();
        if plan.changes.is_empty() {
            report += &format!("Nothing to change: {} {already} ({}).\n", self.engine, config.display());
        }
        if self.dry_run {
            report.extend(plan.changes.iter().map(Change::diff));
        } else {
            for (index, change) in plan.changes.iter().enumerate() {
                let backup = disk
                    .apply(change, &folder_for_extras(config))
                    .or_else(|error| roll_back(disk, &plan.changes[..index], error))?;
                let verb = if change.after.is_some() { "Wrote" } else { "Removed" };
                let backup = backup.map(|backup| format!(" (backup: {})", backup.display())).unwrap_or_default();
                report += &format!("{verb} {}{backup}.\n", change.path.display());
            }
            if let Some(program) = check().or_else(|objection| roll_back(disk, &plan.changes, objection.into()))? {
                report += &format!("{} accepts the config.\n", program.display());
            }
        }
        let changed = !self.dry_run && !plan.changes.is_empty();
        if let Some(command) = self.engine.reload().filter(|_| changed) {
            report += &format!("To reload: {command}\n");
        }
        plan.notes.iter().for_each(|note| eprintln!("gpuslice: note: {note}"));
        std::io::stdout().write_all(report.as_bytes())?;
        Ok(changed)
    }
}

/// Takes back the changes that were `made`, and fails.
fn roll_back<T>(disk: &Disk, made: &[Change], why: anyhow::Error) -> Result<T> {
    for change in made.iter().rev() {
        disk.revert(change).with_context(|| format!("{why:#}; the change cannot be rolled back, so use the backup"))?;
    }
    Err(if made.is_empty() { why } else { why.context("the change is rolled back") })
}
