//! The driver's files that a spec mounts, and where the container is shown them.

use std::io;
use std::path::{Path, PathBuf};

use gpuslice_bundle::Spec;

/// Where the cache and the links say that the files are. A sandbox often makes a new `/dev`, but has this folder if it
/// has the cache. The shim cannot mount them here: the runtime would make the mount points in an `/etc` that may be the
/// host's.
pub const SHOWN: &str = "/etc/.gpuslice-driver";

/// What the spec mounts of the driver, by name.
pub struct Mounted {
    /// That of the libraries.
    pub folder: PathBuf,
    pub libraries: Vec<String>,
    pub programs: Vec<String>,
}

impl Mounted {
    pub fn of(spec: &Spec) -> Self {
        let names_in = |folder: &Path| {
            let paths =
                spec.mounts.iter().map(|mount| mount.destination()).filter(|path| path.parent() == Some(folder));
            let mut names: Vec<String> = paths.filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect();
            names.sort();
            names.dedup();
            names
        };
        let folder = spec.driver_folder().join("lib");
        Self { libraries: names_in(&folder), programs: names_in(&spec.driver_folder().join("bin")), folder }
    }

    pub fn has(&self, library: &str) -> bool {
        self.libraries.iter().any(|name| name == library)
    }
}

/// For a place that the container can start without.
pub fn or_log(path: &Path, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        log::info!("cannot put the driver in {}: {error}", path.display());
    }
}
