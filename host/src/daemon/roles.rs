//! Who does what for a state folder. A role is a lock on one byte of `daemon.lock`, so it ends with its process.
//!
//! They are POSIX locks, which no child inherits and whose holder the kernel names. Closing any descriptor of the file
//! drops them all, so a process keeps one [`Roles`].
//!
//! A guard sees only the slices that were recorded in its PID namespace. So each namespace has bytes of its own, and a
//! daemon that is blind keeps no other from its work.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use gpuslice_model::units::HostPid;
use gpuslice_model::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::config::Paths;
use crate::{disk, process};

const WRITE: libc::c_short = 1;
const UNLOCKED: libc::c_short = 2;
const BYTES_PER_NAMESPACE: i64 = 16;

/// Each has at most one holder.
#[derive(Debug, Clone, Copy)]
pub enum Role {
    /// The guard that acts. It has looked at the cards at least once.
    Guard,
    /// A `serve` of the operator's or of systemd's, to which a detached one leaves the guard's role.
    Operator,
    /// The process that keeps a detached `serve` running.
    Supervisor,
}

pub struct Roles {
    path: PathBuf,
    file: File,
}

impl Roles {
    /// The state folder must exist.
    pub fn open(paths: Paths) -> Result<Self> {
        let path = paths.state_dir.join("daemon.lock");
        let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path);
        Ok(Self { file: file.map_err(|error| disk::failure("open", &path, &error))?, path })
    }

    /// False once the state folder has been removed, even if another has been made in its place.
    pub fn is_current(&self) -> bool {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        fs::metadata(&self.path).is_ok_and(|named| self.file.metadata().map(identity).ok() == Some(identity(named)))
    }

    /// Whether this process has the role now.
    pub fn take(&self, role: Role) -> Result<bool> {
        match fcntl(&self.file, FcntlArg::F_SETLK(&lock(role, WRITE))) {
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            taken => taken.map(|_| true).context(|| self.describe()),
        }
    }

    pub fn leave(&self, role: Role) -> Result<()> {
        fcntl(&self.file, FcntlArg::F_SETLK(&lock(role, UNLOCKED))).map(drop).context(|| self.describe())
    }

    /// The other process that has the role.
    pub fn holder(&self, role: Role) -> Result<Option<HostPid>> {
        let mut lock = lock(role, WRITE);
        fcntl(&self.file, FcntlArg::F_GETLK(&mut lock)).context(|| self.describe())?;
        Ok((lock.l_type != UNLOCKED).then_some(HostPid(lock.l_pid.cast_unsigned())))
    }

    fn describe(&self) -> String {
        format!("cannot lock {}", self.path.display())
    }
}

fn lock(role: Role, l_type: libc::c_short) -> libc::flock {
    let l_start = process::own_pid_namespace().cast_signed() * BYTES_PER_NAMESPACE + role as i64;
    libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 }
}
