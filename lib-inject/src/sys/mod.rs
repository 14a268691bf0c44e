//! The system calls that the limiter makes for itself, behind safe functions.
//!
//! They are raw, so they touch no `errno`, are no cancellation points, and reach no other interposer.

pub mod clock;
mod file;
pub mod libc;
mod mapping;
mod mutex;
pub mod process;
mod robust_futex;

use linux_raw_sys::general::{GRND_NONBLOCK, SIG_BLOCK, SIG_SETMASK, SIGPIPE, pollfd, timespec};
use syscalls::{Errno, Sysno, syscall};

pub use clock::{Futex, now};
pub use file::{Fd, File, KeptFile, Lock, identity_of};
pub use mapping::{Mapping, Registers, Reservation, write_barrier};
pub use mutex::Mutex;
pub use robust_futex::hold_robust_futex;

/// Zero if the call is denied.
pub fn pid() -> u32 {
    // SAFETY: takes no argument.
    let pid = unsafe { syscall!(Sysno::getpid) };
    pid.ok().and_then(|pid| pid.try_into().ok()).unwrap_or(0)
}

/// A number that no other process is likely to pick. It is no secret.
pub fn random() -> u64 {
    let mut value = now().rotate_left(32) ^ u64::from(pid());
    // SAFETY: the kernel writes at most eight bytes. If it writes none, the value above serves.
    let _ = unsafe { syscall!(Sysno::getrandom, &raw mut value, 8, GRND_NONBLOCK) };
    value
}

/// Runs `work` with the signals in `mask` blocked for this thread.
fn with_signals_blocked<T>(mask: u64, work: impl FnOnce() -> T) -> T {
    let mut before = 0u64;
    // SAFETY: both sets are eight bytes, as the last argument says.
    let _ = unsafe { syscall!(Sysno::rt_sigprocmask, SIG_BLOCK, &raw const mask, &raw mut before, 8) };
    let result = work();
    // SAFETY: as above.
    let _ = unsafe { syscall!(Sysno::rt_sigprocmask, SIG_SETMASK, &raw const before, 0, 8) };
    result
}

/// Writes one line of the log. A reader that has stalled must not hold up the gate, so it loses the line; and one that
/// has gone must not kill the program with SIGPIPE.
pub fn write_line(fd: Fd, line: &str) {
    const POLLOUT: i16 = 4;
    let mut wanted = pollfd { fd: fd.0, events: POLLOUT, revents: 0 };
    // SAFETY: the kernel reads and writes one pollfd.
    if unsafe { syscall!(Sysno::poll, &raw mut wanted, 1, 0) } == Ok(0) {
        return;
    }
    let pipe = 1u64 << (SIGPIPE - 1);
    with_signals_blocked(pipe, || {
        // SAFETY: the kernel reads the line's bytes.
        if unsafe { syscall!(Sysno::write, fd.raw(), line.as_ptr(), line.len()) } == Err(Errno::EPIPE) {
            let at_once = timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the kernel reads an eight-byte set and a timespec.
            let _ = unsafe { syscall!(Sysno::rt_sigtimedwait, &raw const pipe, 0, &raw const at_once, 8) };
        }
    });
}
