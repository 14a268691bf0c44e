//! Writes a policy file, in place if a container may have it mounted.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use gpuslice_region::{Policy, policy_file};
use nix::libc;

use super::disk;
use crate::futex::wake_limiters;
use crate::{Context, Result};

/// Makes the file hold `policy`. A new file would not reach a container that is `in_use`, so then it must exist.
pub fn publish(path: &Path, policy: &Policy, in_use: bool) -> Result<()> {
    let describe = || format!("cannot publish the policy {}", path.display());
    // A container's root owns the file too, and could hold a lease on it. The caller has the lock of the whole host.
    match OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Err("a process of the container holds a lease on it; end that process").context(describe)
        }
        Err(error) if error.kind() == ErrorKind::NotFound && !in_use => {
            disk::write(path, &policy_file::create(policy).context(describe)?, 0o644)
        }
        file => file.and_then(|file| rewrite(&file, policy)).context(describe),
    }
}

fn rewrite(file: &File, policy: &Policy) -> io::Result<()> {
    let mut bytes = vec![0; policy_file::SIZE];
    let whole = file.read_at(&mut bytes, 0)? == bytes.len();
    if whole && policy_file::parse(&bytes).is_ok_and(|current| current == *policy) {
        return Ok(());
    }
    match policy_file::publish(&bytes, policy) {
        Ok(writes) if whole => writes.iter().try_for_each(|write| file.write_all_at(&write.bytes, write.offset))?,
        Ok(_) | Err(policy_file::Error::Damaged) => {
            file.write_all_at(&policy_file::create(policy).map_err(io::Error::other)?, 0)?;
        }
        Err(error) => return Err(io::Error::other(error)),
    }
    Ok(wake_limiters(file)?)
}
