//! Chooses the runtime that gets a call.
//!
//! A container must be stopped by the runtime that made it, whatever has become of the config, which also names the
//! state folder. So the runtimes that have made containers under a `--root` are listed beside it, in `ROOT.gpuslice`.
//! There is no list until a config has named a runtime.

use std::ffi::{OsStr, OsString};
use std::fs::{DirBuilder, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpuslice_host::config::Config;
use gpuslice_host::runtime;
use gpuslice_model::{Error, Result};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

pub struct Runtimes<'a> {
    root: Option<&'a Path>,
    /// What is wrong with the config, or with the runtime that it names.
    pub fault: Option<Error>,
    /// The config's choice, or the default if it makes none.
    configured: Result<PathBuf>,
    /// Whether that is known to be what the operator wants.
    is_certain: bool,
    is_named: bool,
    /// The latest comes first.
    noted: Vec<PathBuf>,
}

impl<'a> Runtimes<'a> {
    pub fn read(config: &Config, fault: Option<Error>, root: Option<&'a Path>) -> Self {
        let configured = runtime::next(config.runtime.as_deref());
        Self {
            root,
            is_certain: configured.is_ok() && (fault.is_none() || config.runtime.is_some()),
            is_named: config.runtime.is_some(),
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
        let usual = self.for_create();
        let mut usable = usual.iter().chain(&self.noted).filter(|runtime| runtime::is_executable(runtime));
        usable.next().cloned().or_else(default).map_or(usual.clone(), Ok)
    }

    /// Where the runtime has been changed, each is asked whether it knows the container.
    pub fn that_made(&self, id: &str) -> Result<PathBuf> {
        let usual = self.for_any_verb()?;
        let Some(root) = self.root else { return Ok(usual) };
        let mut makers = self.noted.clone();
        if makers.is_empty() && self.is_named && root.join(id).exists() {
            makers.extend(default());
        }
        if makers.iter().all(|maker| *maker == usual) {
            return Ok(usual);
        }
        let knows_it = |runtime: &&PathBuf| {
            let mut state = Command::new(runtime);
            state.arg("--root").arg(root).args(["state", id]).stdin(Stdio::null());
            state.output().is_ok_and(|output| output.status.success())
        };
        let mut candidates = makers.iter().chain(Some(&usual).filter(|usual| !makers.contains(usual)));
        Ok(candidates.find(knows_it).unwrap_or(&usual).clone())
    }

    /// Notes that this runtime is about to make a container. Without the note, the config alone decides.
    pub fn note(&self, runtime: &Path) {
        let is_news = self.noted.first().map_or(self.is_named, |latest| latest != runtime);
        let Some(root) = self.root.filter(|_| is_news) else { return };
        let has_older = self.noted.is_empty() && root.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        let makers = has_older.then(default).flatten().into_iter().chain([runtime.into()]);
        let lines: Vec<u8> = makers.flat_map(|maker| [maker.as_os_str().as_bytes(), b"\n"].concat()).collect();
        let path = list_path(root);
        let _ = path.parent().map(|folder| DirBuilder::new().recursive(true).mode(0o711).create(folder));
        let list = OpenOptions::new().append(true).create(true).mode(0o600).custom_flags(FLAGS).open(path);
        let _ = list.and_then(|mut list| list.write_all(&lines));
    }
}

/// Replaces this process with the runtime, or says why it cannot.
pub fn exec(runtime: &Path, arguments: &[OsString]) -> Error {
    Error::host(format!("cannot run {}: {}", runtime.display(), Command::new(runtime).args(arguments).exec()))
}

fn default() -> Option<PathBuf> {
    runtime::next(None).ok()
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
        if path.is_absolute() && !runtimes.contains(&path) {
            runtimes.push(path);
        }
    }
    Some(runtimes)
}
