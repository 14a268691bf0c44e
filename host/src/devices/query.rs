//! The query, a process that asks the driver, and the wait for it.
//!
//! A separate process keeps the driver's threads and descriptors out of the shim and the hook, can run while the
//! runtime does, and can be left behind when the driver hangs. One runs at a time. Its note tells all who wait when it
//! is overdue, or why it failed, so that they share one wait and do not each ask in turn.

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpuslice_model::moment::Moment;
use gpuslice_model::process::Process;
use gpuslice_model::{Context, Error, Result};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use crate::config::Paths;
use crate::lock::{self, Timeouts, Wait};
use crate::process::{self, Activity};
use crate::{clock, disk};

/// The `argv[0]` under which any of our executables asks the driver.
pub(super) const PROGRAM: &str = "gpuslice-survey";
/// For each of NVML and libcuda. Without persistence mode, either takes seconds for each card.
const TIMEOUT_SECONDS: u32 = 30;
const TIMEOUT: Duration = Duration::from_secs(TIMEOUT_SECONDS as u64);
/// After this long, whoever waits says for what.
const SAY_AFTER: Duration = Duration::from_secs(5);
const READ_NOTE_EVERY: Duration = Duration::from_millis(50);
const FAILURE: &str = "cannot ask the driver about the GPUs";

/// It is there from a query's start until one succeeds.
#[derive(Serialize, Deserialize)]
struct Note {
    process: Process,
    /// When it failed, or will have.
    ends: Moment,
    why: Error,
}

impl Note {
    fn read(paths: Paths) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::path(paths)).ok()?).ok()
    }

    /// Without the note, others still give up, as on any lock that is stuck.
    fn write(paths: Paths, ends: Moment, why: Error) {
        let _ = process::this().and_then(|process| disk::write_json(&Self::path(paths), &Self { process, ends, why }));
    }

    fn path(paths: Paths) -> PathBuf {
        folder(paths).join("query.json")
    }
}

/// One caller's wait for the driver.
pub(super) struct Asker<'a> {
    paths: Paths<'a>,
    began: Moment,
    has_said: bool,
}

impl<'a> Asker<'a> {
    pub fn new(paths: Paths<'a>) -> Self {
        Self { paths, began: clock::now(), has_said: false }
    }

    /// Waits until there is an `answer` from somebody else's query, or else runs one and gives `None`.
    pub fn share_or_ask<T>(mut self, answer: impl Fn() -> Option<T>) -> Result<Option<T>> {
        let folder = folder(self.paths);
        disk::make_folder(&folder)?;
        let (mut wait, mut read) = (Wait::new(&folder, Timeouts::NEEDED)?, Instant::now());
        while !wait.try_lock()? {
            if read.elapsed() >= READ_NOTE_EVERY {
                read = Instant::now();
                if let Some(answer) = answer() {
                    return Ok(Some(answer));
                }
                if self.is_under_way(true)? {
                    wait.excuse_holder();
                }
            }
            wait.pause()?;
        }
        if let Some(answer) = answer() {
            return Ok(Some(answer));
        }
        self.is_under_way(false)?;
        let child = command(self.paths, wait.finish()?).stdout(Stdio::piped()).spawn().context(|| FAILURE)?;
        self.wait_for(child).map(|()| None)
    }

    /// Fails with any query that has failed since this caller came, or that is overdue and still has the lock.
    fn is_under_way(&mut self, is_locked: bool) -> Result<bool> {
        let Some(note) = Note::read(self.paths) else { return Ok(false) };
        let (lives, now) = (is_locked && process::lives(&note.process), clock::now());
        if note.ends <= now && (lives || note.ends >= self.began) {
            return Err(note.why);
        }
        let pid = note.process.pid;
        if lives && process::activity(pid) == Some(Activity::Stopped) && now >= self.began + SAY_AFTER {
            return Err(Error::unavailable(format!("{FAILURE}: the query, process {pid}, is stopped"))
                .with_cure(format!("resume it with `kill -CONT {pid}`, or end it")));
        }
        if lives && now >= self.began + SAY_AFTER && !std::mem::replace(&mut self.has_said, true) {
            log::warn!("waiting for NVML to answer process {pid}, for {} s more", clock::until(note.ends).as_secs());
        }
        Ok(lives)
    }

    fn wait_for(&mut self, mut child: Child) -> Result<()> {
        let status = loop {
            if let Some(status) = process::wait_within(&mut child, Duration::from_secs(1)) {
                break status;
            }
            let under_way = match self.is_under_way(true) {
                // It has left no note, or hangs after its work is done.
                Ok(false) if clock::now() >= self.began + 2 * TIMEOUT => Err(overdue("NVML")),
                under_way => under_way,
            };
            if let Err(error) = under_way {
                // A process that hangs in the kernel may outlast this, and so is not waited for long.
                let _ = child.kill();
                process::wait_within(&mut child, Duration::from_secs(1));
                return Err(error);
            }
        };
        if status.success() {
            return Ok(());
        }
        let reported = child.stdout.take().and_then(|stdout| serde_json::from_reader(stdout).ok());
        Err(reported.unwrap_or_else(|| match status.signal() {
            Some(nix::libc::SIGALRM) => Note::read(self.paths).map_or_else(|| overdue("NVML"), |note| note.why),
            _ => Error::unavailable(format!("{FAILURE}: the query ended with {status}")).with_cure("try nvidia-smi"),
        }))
    }
}

/// Starts a query unless one runs, and does not wait for it.
pub(super) fn start(paths: Paths) {
    if let Some(lock) = lock::try_take(&folder(paths)) {
        let _ = command(paths, lock).stdout(Stdio::null()).spawn();
    }
}

/// Fails if the queries' lock is stuck, or a query that has it is overdue.
pub fn check_lock(paths: Paths) -> Result<()> {
    let folder = folder(paths);
    let Ok(mut wait) = Wait::new(&folder, Timeouts::NEEDED) else { return Ok(()) };
    while !wait.try_lock()? {
        match Note::read(paths).filter(|note| process::lives(&note.process)) {
            Some(note) if note.ends <= clock::now() => return Err(note.why),
            Some(note) if process::activity(note.process.pid) != Some(Activity::Stopped) => break,
            _ => wait.pause()?,
        }
    }
    Ok(())
}

/// The child holds `lock`, as its stdin, until it has written the device cache or dies.
fn command(paths: Paths, lock: File) -> Command {
    let mut command = Command::new("/proc/self/exe");
    // In a group of its own, it is not stopped by a Ctrl-Z that is meant for its parent.
    command.arg0(PROGRAM).stdin(lock).stderr(Stdio::null()).process_group(0);
    for variable in ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_PRELOAD"] {
        command.env_remove(variable);
    }
    command.envs(paths.config_file.iter().map(|file| (crate::config::PATH_VARIABLE, file)));
    command
}

/// The query is about to call this library, and dies if that takes too long.
pub(super) fn begin_step(paths: Paths, library: &str) {
    Note::write(paths, clock::now() + TIMEOUT, overdue(library));
    nix::unistd::alarm::set(TIMEOUT_SECONDS);
}

pub(super) fn fail(paths: Paths, why: &Error) {
    Note::write(paths, clock::now(), why.clone());
}

/// The cache is written. A hook may be waiting with its container, and need not wait for NVML to shut down too.
pub(super) fn end(paths: Paths) {
    let _ = fs::remove_file(Note::path(paths));
    let _ = flock(io::stdin(), FlockOperation::Unlock);
}

fn overdue(library: &str) -> Error {
    Error::unavailable(format!("{FAILURE}: {library} has not answered in {TIMEOUT_SECONDS} s"))
        .with_cure("see whether nvidia-smi works")
}

pub(super) fn folder(paths: Paths) -> PathBuf {
    paths.state_dir.join("survey")
}
