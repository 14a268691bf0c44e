//! Waits for a folder's lock, for as long as its queue moves.
//!
//! `flock` has no timeout, and the shim and the hook can spare neither a signal nor a thread for one, so a wait polls.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use gpuslice_model::units::HostPid;
use gpuslice_model::{Context, Error, Result};
use rustix::fs::{FlockOperation, flock, major, minor};
use rustix::io::Errno;

use crate::budget::Budget;
use crate::disk;
use crate::process::{self, Activity};

/// How long a lock is waited for.
#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    /// While one holder has it and does nothing.
    stuck: Duration,
    total: Duration,
}

impl Timeouts {
    /// For work that fails without the lock.
    pub const NEEDED: Self = Self { stuck: Duration::from_secs(5), total: Duration::from_secs(120) };
    /// For work that can do without it, or can leave its part to the next command.
    pub const BRIEF: Self = Self { stuck: Duration::from_millis(400), total: Duration::from_secs(5) };
}

/// Makes the folder if it is missing, and locks it until the file is closed or its holder dies.
/// If the lock is stuck, the error names its holder.
pub fn take(folder: &Path) -> Result<File> {
    take_within(folder, Timeouts::NEEDED)
}

pub fn take_within(folder: &Path, timeouts: Timeouts) -> Result<File> {
    disk::make_folder(folder)?;
    Wait::new(folder, timeouts)?.finish()
}

/// Locks a file or folder that exists, unless somebody else has.
pub fn try_take(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|file| flock(file, FlockOperation::NonBlockingLockExclusive).is_ok())
}

/// Fails, after some seconds, if the lock is stuck. The error names its holder.
pub fn check(folder: &Path) -> Result<()> {
    // Nobody holds the lock of a folder that is not there.
    Wait::new(folder, Timeouts::NEEDED).ok().map(Wait::finish).transpose().map(drop)
}

/// A lock that has not been taken yet.
pub struct Wait<'a> {
    folder: &'a Path,
    file: File,
    timeouts: Timeouts,
    began: Instant,
    checked: Instant,
    moved: Instant,
    modified: Option<SystemTime>,
    holder: Option<HostPid>,
}

impl<'a> Wait<'a> {
    pub fn new(folder: &'a Path, timeouts: Timeouts) -> Result<Self> {
        let file = File::open(folder).map_err(|error| disk::failure("open", folder, &error))?;
        let now = Instant::now();
        Ok(Self { folder, file, timeouts, began: now, checked: now, moved: now, modified: None, holder: None })
    }

    /// The lock lasts until the file is closed or its holder dies.
    pub fn finish(mut self) -> Result<File> {
        while !self.try_lock()? {
            self.pause()?;
        }
        Ok(self.file)
    }

    pub fn try_lock(&self) -> Result<bool> {
        match flock(&self.file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK | Errno::INTR) => Ok(false),
            locked => locked.map(|()| true).context(|| format!("cannot lock {}", self.folder.display())),
        }
    }

    /// The caller knows that the holder has a reason to do nothing.
    pub fn excuse_holder(&mut self) {
        (self.checked, self.moved) = (Instant::now(), Instant::now());
    }

    /// Sleeps before the next try, or gives up.
    pub fn pause(&mut self) -> Result<()> {
        if self.checked.elapsed() >= self.timeouts.stuck / 4 {
            self.checked = Instant::now();
            if self.has_moved() {
                self.moved = self.checked;
            }
            if self.checked - self.moved >= self.timeouts.stuck || self.began.elapsed() >= self.timeouts.total {
                return Err(self.failure());
            }
        }
        process::pause_since(self.began);
        Ok(())
    }

    /// Most holders make or remove a file in the folder, which is cheaper to see than who they are.
    fn has_moved(&mut self) -> bool {
        let modified = self.file.metadata().and_then(|folder| folder.modified()).ok();
        if std::mem::replace(&mut self.modified, modified).is_some_and(|before| Some(before) != modified) {
            return true;
        }
        let holder = holder(&self.file);
        let has_changed = std::mem::replace(&mut self.holder, holder).is_some_and(|before| Some(before) != holder);
        // On a busy host, a holder can wait long for a core.
        has_changed || holder.and_then(process::activity) == Some(Activity::Running)
    }

    fn failure(&self) -> Error {
        let (folder, seconds) = (self.folder.display(), self.began.elapsed().as_secs_f32());
        let (holder, cure) = match holder(&self.file) {
            None => ("a process that cannot be seen from here".into(), "find it with lslocks on the host".into()),
            Some(pid) => {
                let name = process::name_and_pids(pid).map(|(name, _)| format!(" ({name})")).unwrap_or_default();
                match process::activity(pid) {
                    Some(Activity::Stopped) => (
                        format!("process {pid}{name}, which is stopped"),
                        format!("resume it with `kill -CONT {pid}`, or end it"),
                    ),
                    _ => (format!("process {pid}{name}"), "try again, or end that process if it hangs".to_owned()),
                }
            }
        };
        Error::unavailable(format!("waited {seconds:.1} s for the lock on {folder}, held by {holder}")).with_cure(cure)
    }
}

/// From a line such as `1: FLOCK  ADVISORY  WRITE 4242 00:1a:77 0 EOF`. Those of waiters have an arrow before `FLOCK`.
fn holder(file: &File) -> Option<HostPid> {
    let (folder, budget) = (file.metadata().ok()?, Budget::default());
    let device = format!("{:02x}:{:02x}", major(folder.dev()), minor(folder.dev()));
    let lines = BufReader::new(File::open("/proc/locks").ok()?).lines().map_while(std::io::Result::ok);
    let holders = lines.take_while(|_| budget.allows_a_step()).filter_map(|line| {
        let [_, "FLOCK", _, _, pid, place, ..] = line.split_ascii_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (its_device, inode) = place.rsplit_once(':')?;
        (inode.parse() == Ok(folder.ino())).then_some((its_device == device, HostPid(pid.parse().ok()?)))
    });
    // On btrfs and overlayfs, the list and `stat` name different devices.
    holders.max().map(|(_, pid)| pid)
}
