//! The state folder.
//!
//! | path | holds |
//! |---|---|
//! | `slices/KEY/record.json` | a slice; the records are the truth, and everything else follows from them |
//! | `slices/KEY/policy-MEMBER` | the policy of one of its containers |
//! | `slices/KEY/ledger/` | a tmpfs with its ledger |
//! | `slices/KEY/refusals.json` | how many of its refusals have had their event |
//! | `events/` | the last events |
//! | `unsettled` | is there while policies may lag behind the records |
//! | `queue/` | a ticket for each request that waits |
//! | `survey/` | what the driver last said |
//! | `lib/` | the limiter |
//! | `run/` | the bundles and names of `gpuslice run` |
//!
//! Writers take one lock, on the folder itself. Readers take none, since a record is replaced in one step.

#![forbid(unsafe_code)]

mod budget;
pub mod disk;
mod find;
pub mod ledger;
pub mod lock;
mod policy;
pub(crate) mod queue;
pub(crate) mod stamp;
#[cfg(test)]
mod tests;
mod transaction;
pub(crate) mod watch;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub use find::find;
use lock::{Timeouts, Wait};
pub use transaction::Transaction;

use crate::config::Config;
use crate::slice::{self, Member, Slice};
use crate::{Error, Result};

const RECORD: &str = "record.json";

#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub config: &'a Config,
}

impl<'a> Store<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config }
    }

    /// The slices that still have a container, in order of arrival. If a container is simply gone, or a writer died
    /// half-way, it also puts that right, unless a writer is at work.
    pub fn slices(self) -> Result<Vec<Slice>> {
        let (mut slices, strays) = self.records()?;
        let mut untidy = !strays.is_empty() || self.unsettled_path().exists();
        for slice in &mut slices {
            let before = slice.members.len();
            slice.members.retain(Member::lives);
            untidy |= slice.members.len() < before;
        }
        slices.retain(|slice| !slice.members.is_empty());
        if untidy && let Some(lock) = disk::try_lock(&self.config.state_dir) {
            // A reader can answer even where it cannot write.
            let _ = Transaction::run(self, lock, |_| Ok(()));
        }
        Ok(slices)
    }

    /// The slices as they are recorded, for a reader that may neither write nor see the host's processes.
    pub fn recorded(self) -> Result<Vec<Slice>> {
        Ok(self.records()?.0)
    }

    /// Runs `change` alone on the host. Before it, slices whose containers are gone are released; after it, every
    /// policy that it affects is published.
    pub fn transact<T>(self, change: impl FnOnce(&mut Transaction) -> Result<T>) -> Result<T> {
        Transaction::run(self, disk::lock(&self.config.state_dir)?, change)
    }

    /// Like [`Self::transact`], for work that a lock must not hold up, such as a container's end. If it gives up,
    /// nothing is lost: no reader counts a container that has ended, and the next transaction releases it.
    pub fn tidy(self, change: impl FnOnce(&mut Transaction) -> Result<()>) -> Result<()> {
        Transaction::run(self, disk::lock_within(&self.config.state_dir, Timeouts::BRIEF)?, change)
    }

    /// Fails, after some seconds, if one of the locks is stuck. The error names its holder.
    pub fn check_locks(self) -> Result<()> {
        let state = &self.config.state_dir;
        for folder in [state.clone(), state.join("events"), state.join("lib"), state.join("run/bundles")] {
            // Nobody holds the lock of a folder that is not there.
            Wait::new(&folder, Timeouts::NEEDED).ok().map(Wait::finish).transpose()?;
        }
        crate::driver::check_lock(self.config)
    }

    /// Whether there is anything at all to release.
    pub fn is_empty(self) -> bool {
        fs::read_dir(self.slices_folder()).map_or(true, |mut entries| entries.next().is_none())
    }

    pub fn policy_path(self, slice: &Slice, member: &Member) -> PathBuf {
        self.folder(slice).join(format!("policy-{}", member.key))
    }

    /// Every record, living or not, and the folders that have none that can be read.
    pub(crate) fn records(self) -> Result<(Vec<Slice>, Vec<PathBuf>)> {
        let (mut slices, mut strays) = (Vec::new(), Vec::new());
        for folder in disk::list(&self.slices_folder())? {
            match read_record(&folder)? {
                Some(slice) => slices.push(slice),
                None => strays.push(folder),
            }
        }
        slices.sort_by(|a, b| (a.arrived, &a.id).cmp(&(b.arrived, &b.id)));
        Ok((slices, strays))
    }

    fn slices_folder(self) -> PathBuf {
        self.config.state_dir.join("slices")
    }

    pub(crate) fn folder(self, slice: &Slice) -> PathBuf {
        self.slices_folder().join(&slice.key)
    }

    fn unsettled_path(self) -> PathBuf {
        self.config.state_dir.join("unsettled")
    }
}

fn read_record(folder: &Path) -> Result<Option<Slice>> {
    let path = folder.join(RECORD);
    let bytes = match fs::read(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        bytes => bytes.map_err(|error| disk::failure("read", &path, &error))?,
    };
    let slice = serde_json::from_slice::<Slice>(&bytes).ok();
    let stated = || serde_json::from_slice::<serde_json::Value>(&bytes).ok()?["version"].as_u64();
    match slice.as_ref().map(|slice| slice.version.into()).or_else(stated) {
        Some(version) if version > slice::VERSION.into() => Err(Error::host(format!(
            "{} has version {version}, and this gpuslice reads version {}",
            path.display(),
            slice::VERSION
        ))
        .with_cure("go back to the newer gpuslice until its containers have ended")),
        _ => Ok(slice.filter(|slice| slice.is_sound() && folder.file_name() == Some(slice.key.as_ref()))),
    }
}
