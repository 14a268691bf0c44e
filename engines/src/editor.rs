//! What each engine's editor takes and gives.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpuslice_model::Error;

use crate::plan::Plan;
use crate::text::Source;

/// The name by which users ask an engine for the shim.
pub const HANDLER: &str = "gpuslice";

/// The paths that an engine is to use, as the host sees them.
#[derive(Debug, Clone, Default)]
pub struct Setup {
    pub runtime: String,
    pub hook: String,
    /// gpuslice's config, when it is not the default one.
    pub config: Option<String>,
    /// The host's cards and driver, for the one engine that is told of them.
    pub cdi_spec: Option<serde_json::Value>,
}

/// Read access to the host's files.
pub trait Files {
    /// A file's bytes, or `None` when it is missing.
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>>;
    /// The files that match a pattern, sorted.
    fn glob(&self, pattern: &Path) -> Result<Vec<PathBuf>>;

    fn is_executable(&self, path: &Path) -> bool;

    fn source(&self, path: &Path) -> Result<Source> {
        Source::decode(path, self.read(path)?)
    }
}

pub trait Editor {
    fn install(&self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan>;
    fn uninstall(&self, files: &dyn Files, config: &Path) -> Result<Plan>;
    /// The executable of ours that the config names.
    fn registered(&self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>>;
    /// What is wrong with our entry. Installing again and reloading mends each.
    fn faults(&self, _files: &dyn Files, _config: &Path) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// Where backups and the launcher go: beside the config, but outside a drop-in folder, whose every file CRI-O reads.
pub fn folder_for_extras(config: &Path) -> PathBuf {
    let mut folders = config.ancestors().skip(1);
    folders.find(|folder| folder.extension().is_none_or(|extension| extension != "d")).unwrap_or(config).to_owned()
}

pub(crate) fn still_the_default(config: &Path, key: &str) -> anyhow::Error {
    let config = config.display();
    let cause = format!("`{key}` names {HANDLER}, and the engine would not start without it");
    Error::host(cause).with_cure(format!("{config} is left as it is: choose another default first")).into()
}
