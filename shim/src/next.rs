//! Chooses the runtime that gets a call.
//!
//! A container must be stopped by the runtime that made it, whatever has become of the config, which also names the
//! state folder. So the runtimes that have made containers under a `--root` are listed beside it, in `ROOT.gpuslice`.

use std::ffi::OsStr;
use std::fs::{DirBuilder, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpuslice_node::config::Config;
use gpuslice_node::{Error, Result, runtime};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

pub struct Runtimes<'a> {
    root: Option<&'a Path>,
    /// What is wrong with the config, or with the runtime that it names.
    pub fault: Option<Error>,
    /// The config's choice, or the default if it makes none.
    configured: Result<PathBuf>,
    /// Whether that is known to be what the operator wants.
    is_certain: bool,
    /// The latest comes first.
    noted: Vec<PathBuf>,
}

impl<'a> Runtimes<'a> {
    pub fn read(config: &Config, fault: Option<Error>, root: Option<&'a Path>) -> Self {
        let configured = runtime::next(config);
        Self {
            root,
            is_certain: configured.is_ok() && (fault.is_none() || config.runtime.is_some()),
            fault: fault.or(configured.clone().err()),
            configured,
            noted: root.and_then(read_list).unwrap_or_default(),
        }
    }

    /// The default never stands in for a runtime that is named and missing, which may have been a sandbox.
    pub fn for_create(&self) -> Result<PathBuf> {
        self.noted.first().filter(|_| !self.is_certain).cloned().map_or_else(|| self.configured.clone(), Ok)
    }

    pub fn for_any_verb(&self) -> Result<PathBuf> {
        self.for_create().or_else(|error| runtime::next(&Config::default()).map_err(|_| error))
    }

    /// Where the runtime has been changed, each is asked whether it knows the container.
    pub fn that_made(&self, id: &str) -> Result<PathBuf> {
        let usual = self.for_any_verb()?;
        let Some(root) = self.root.filter(|_| self.noted.iter().any(|other| *other != usual)) else { return Ok(usual) };
        let knows_it = |runtime: &&PathBuf| {
            let mut state = Command::new(runtime);
            state.arg("--root").arg(root).args(["state", id]).stdin(Stdio::null());
            state.output().is_ok_and(|output| output.status.success())
        };
        let mut candidates = self.noted.iter().chain(Some(&usual).filter(|usual| !self.noted.contains(usual)));
        Ok(candidates.find(knows_it).unwrap_or(&usual).clone())
    }

    /// Notes that this runtime is about to make a container. Without the note, the config alone decides.
    pub fn note(&self, runtime: &Path) {
        let Some(root) = self.root.filter(|_| self.noted.first().is_none_or(|latest| latest != runtime)) else {
            return;
        };
        let path = list_path(root);
        let _ = path.parent().map(|folder| DirBuilder::new().recursive(true).mode(0o711).create(folder));
        let list = OpenOptions::new().append(true).create(true).mode(0o600).custom_flags(FLAGS).open(path);
        let _ = list.and_then(|mut list| list.write_all(&[runtime.as_os_str().as_bytes(), b"\n"].concat()));
    }
}

/// A root may lie in a folder where others can write.
const FLAGS: i32 = O_NOFOLLOW | O_NONBLOCK;

fn list_path(root: &Path) -> PathBuf {
    let mut path = root.components().as_path().as_os_str().to_owned();
    path.push(".gpuslice");
    path.into()
}

/// The list names programs to run, so it counts only if nobody else can have written it.
fn read_list(root: &Path) -> Option<Vec<PathBuf>> {
    let mut file = OpenOptions::new().read(true).custom_flags(FLAGS).open(list_path(root)).ok()?;
    let user = nix::unistd::geteuid().as_raw();
    file.metadata().ok().filter(|list| list.uid() == user && list.mode() & 0o077 == 0 && list.nlink() == 1)?;
    let (mut bytes, mut runtimes) = (Vec::new(), Vec::new());
    file.read_to_end(&mut bytes).ok()?;
    for path in bytes.rsplit(|&byte| byte == b'\n').map(|line| PathBuf::from(OsStr::from_bytes(line))) {
        if path.is_absolute() && !runtimes.contains(&path) && runtime::is_executable(&path) {
            runtimes.push(path);
        }
    }
    Some(runtimes)
}
