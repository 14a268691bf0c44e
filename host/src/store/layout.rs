//! Where things are in the state folder, and the records as they stand there.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpuslice_model::slice::{self, Member, Slice};
use gpuslice_model::{Error, Result};

use crate::{disk, lock};

pub(super) const RECORD: &str = "record.json";

#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub root: &'a Path,
}

impl<'a> Store<'a> {
    pub fn new(state_dir: &'a Path) -> Self {
        Self { root: state_dir }
    }

    /// The slices as they are recorded, for a reader that may neither write nor see the host's processes.
    pub fn recorded(self) -> Result<Vec<Slice>> {
        Ok(self.records()?.0)
    }

    /// The same for the slice with this key.
    pub fn recorded_one(self, key: &str) -> Result<Option<Slice>> {
        read_record(&self.slices_folder().join(key))
    }

    /// Fails, after some seconds, if one of the locks is stuck. The error names its holder.
    pub fn check_locks(self) -> Result<()> {
        ["", "events", "lib", "run/bundles"]
            .iter()
            .try_for_each(|folder| lock::check(&self.root.join(folder).components().collect::<PathBuf>()))
    }

    /// Whether there is anything at all to release.
    pub fn is_empty(self) -> bool {
        fs::read_dir(self.slices_folder()).map_or(true, |mut entries| entries.next().is_none())
    }

    pub fn policy_path(self, slice: &Slice, member: &Member) -> PathBuf {
        self.folder(slice).join(format!("policy-{}", member.key))
    }

    pub fn loan_path(self, slice: &Slice) -> PathBuf {
        self.folder(slice).join(gpuslice_region::LOAN_FILE)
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

    pub fn slices_folder(self) -> PathBuf {
        self.root.join("slices")
    }

    pub(crate) fn folder(self, slice: &Slice) -> PathBuf {
        self.slices_folder().join(&slice.key)
    }

    pub(super) fn dirty_path(self) -> PathBuf {
        self.root.join("unsettled")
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
