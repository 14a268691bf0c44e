//! The status with which `gpuslice run` ends.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// The exit status when the container did not start, as in `docker run`.
pub const NOT_STARTED: u8 = 125;

/// How a process ended, as a shell gives it. `None` if it has only stopped.
pub fn shell_status(status: ExitStatus) -> Option<u8> {
    status.code().or(status.signal().map(|signal| 128 + signal))?.try_into().ok()
}
