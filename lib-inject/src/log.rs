//! The limiter's messages.

use alloc::format;
use core::fmt;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use gpuslice_region::{LogLevel, Policy};
use linux_raw_sys::general::{O_APPEND, O_CREAT, O_NOFOLLOW, O_NONBLOCK, O_WRONLY};

use crate::sys::{self, Fd, File};

/// A program that retries in a loop gets one line in this time.
const QUIET_NS: u64 = 5_000_000_000;

/// Writes a line where the policy says, if its level allows.
pub fn write(policy: &Policy, level: LogLevel, message: fmt::Arguments) {
    if level > policy.log_level {
        return;
    }
    // Opened for each line, so that the program never meets a descriptor that it does not know.
    let flags = O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK;
    match policy.log_file.as_deref().and_then(|path| File::open(path, flags).ok()) {
        Some(file) => sys::write_line(*file, &format!("gpuslice[{}]: {message}\n", sys::pid())),
        None => sys::write_line(Fd::STDERR, &format!("gpuslice: {message}\n")),
    }
}

/// Lets a kind of message through now and then, and counts the rest.
#[derive(Default)]
pub struct Throttle {
    quiet_until: AtomicU64,
    dropped: AtomicU64,
}

impl Throttle {
    pub fn write(&self, policy: &Policy, level: LogLevel, message: fmt::Arguments) {
        let now = sys::now();
        if self.quiet_until.fetch_update(Relaxed, Relaxed, |until| (now >= until).then_some(now + QUIET_NS)).is_err() {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        match self.dropped.swap(0, Relaxed) {
            0 => write(policy, level, message),
            dropped => write(policy, level, format_args!("{message} (and {dropped} more since the last message)")),
        }
    }
}

/// Bytes as people say them: `512 MiB`, `3.7 GiB`. Rounded down, so that use never seems to be at the limit early.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        let (shift, unit) = units.into_iter().find(|(shift, _)| self.0 >> shift > 0).unwrap_or((0, "bytes"));
        match (self.0 >> shift, ((self.0 % (1 << shift)) * 10) >> shift) {
            (whole, 0) => write!(f, "{whole} {unit}"),
            (whole, tenths) => write!(f, "{whole}.{tenths} {unit}"),
        }
    }
}
