//! Tells a reader that keeps the records whether they may have changed.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::layout::Store;
use crate::disk;

/// A file's time is coarse, so a change this soon after another may leave it as it is.
const TIME_GRAIN: Duration = Duration::from_millis(20);

/// Each slice's folder and its time, which moves when the record in it is replaced.
#[derive(Debug, PartialEq, Eq)]
pub struct Stamp(Vec<(PathBuf, SystemTime)>);

impl Store<'_> {
    /// Take it before reading the records: while it stays the same, so do they. `None` if that cannot be told.
    pub fn stamp(self) -> Option<Stamp> {
        let timed = |folder: PathBuf| {
            let changed = fs::metadata(&folder).and_then(|folder| folder.modified()).ok()?;
            (!changed.elapsed().is_ok_and(|age| age < TIME_GRAIN)).then_some((folder, changed))
        };
        disk::list(&self.slices_folder()).ok()?.into_iter().map(timed).collect::<Option<_>>().map(Stamp)
    }
}
