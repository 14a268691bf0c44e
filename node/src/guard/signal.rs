//! Kills one process of one slice.

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::slice::Slice;
use crate::units::HostPid;
use crate::{Context, Error, Result};

/// Returns false if the process had already ended.
pub fn kill(slice: &Slice, pid: HostPid) -> Result<bool> {
    let Some(number) = i32::try_from(pid.0).ok().and_then(Pid::from_raw) else { return Ok(false) };
    let process = match pidfd_open(number, PidfdFlags::empty()) {
        Err(Errno::SRCH) => return Ok(false),
        process => process.context(|| "cannot open a pidfd")?,
    };
    // The descriptor is opened first. If the PID has passed to another process by now, the signal reaches nobody.
    // Only a cgroup will do as proof: other containers can join a PID namespace.
    let visible = slice.tenants().filter(|member| member.holder.is_visible());
    let mut cgroups = visible.filter_map(|member| member.attached.as_ref()?.cgroup.as_ref()?.processes());
    if !cgroups.any(|processes| processes.contains(&pid)) {
        return Err(Error::Host("no cgroup of the slice that can be seen from here holds the process".into()));
    }
    match pidfd_send_signal(&process, Signal::KILL) {
        Err(Errno::SRCH) => Ok(false),
        sent => sent.map(|()| true).context(|| "cannot signal the process"),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::testing;

    #[test]
    fn a_process_outside_the_slices_cgroups_is_not_signalled() {
        let mut bystander = Command::new("sleep").arg("60").spawn().unwrap();
        let outcome = kill(&testing::slice(0, 1), HostPid(bystander.id()));
        let lives = bystander.try_wait().unwrap().is_none();
        bystander.kill().unwrap();
        bystander.wait().unwrap();
        assert!(outcome.unwrap_err().to_string().contains("cgroup") && lives);
    }
}
