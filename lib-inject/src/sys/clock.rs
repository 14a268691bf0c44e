//! Reading the time, and sleeping.

use core::sync::atomic::{AtomicU32, AtomicU64};

use linux_raw_sys::general::{CLOCK_MONOTONIC, CLOCK_REALTIME, FUTEX_WAIT, FUTEX_WAKE, timespec};
use syscalls::{Sysno, syscall};

const NS_PER_S: u64 = 1_000_000_000;

/// The monotonic clock in nanoseconds, or zero if it is denied. A time namespace shifts it, so it is for this process
/// alone.
pub fn now() -> u64 {
    read(CLOCK_MONOTONIC)
}

/// The wall clock in nanoseconds, or zero if it is denied. It can be set, but no namespace shifts it: all containers
/// agree on it, so their windows line up with no talk between them.
pub fn wall() -> u64 {
    read(CLOCK_REALTIME)
}

fn read(clock: u32) -> u64 {
    let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one timespec.
    let _ = unsafe { syscall!(Sysno::clock_gettime, clock, &raw mut time) };
    time.tv_sec.cast_unsigned() * NS_PER_S + time.tv_nsec.cast_unsigned()
}

pub fn sleep(ns: u64) {
    Futex(&AtomicU32::new(0)).wait(0, Some(ns));
}

/// A word that threads of any process can sleep on.
#[derive(Clone, Copy)]
pub struct Futex<'a>(pub(super) &'a AtomicU32);

impl<'a> Futex<'a> {
    /// The low half of a word, which only the kernel then reads at that width.
    pub fn low_half(word: &'a AtomicU64) -> Self {
        // SAFETY: in bounds and aligned; this machine is little-endian.
        Self(unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) })
    }

    /// Sleeps while the word holds `seen`, until woken or for `timeout_ns`.
    pub fn wait(self, seen: u64, timeout_ns: Option<u64>) {
        let time = timeout_ns
            .map(|ns| timespec { tv_sec: (ns / NS_PER_S).cast_signed(), tv_nsec: (ns % NS_PER_S).cast_signed() });
        let time = time.as_ref().map_or(core::ptr::null(), core::ptr::from_ref);
        let seen = seen & u64::from(u32::MAX);
        #[allow(clippy::cast_possible_truncation, reason = "the macro casts each argument to a register")]
        // SAFETY: the kernel only reads the word and the timespec.
        let _ = unsafe { syscall!(Sysno::futex, self.0.as_ptr(), FUTEX_WAIT, seen, time) };
    }

    pub fn wake_all(self) {
        self.wake(i32::MAX.cast_unsigned());
    }

    pub fn wake(self, sleepers: u32) {
        // SAFETY: the kernel uses the address only as a key.
        let _ = unsafe { syscall!(Sysno::futex, self.0.as_ptr(), FUTEX_WAKE, sleepers) };
    }
}
