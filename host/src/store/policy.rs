//! Writes a policy file, in place if a container may have it mounted.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use gpuslice_model::settings::Settings;
use gpuslice_model::slice::{Member, Slice};
use gpuslice_model::{Context, Error, Result};
use gpuslice_region::{Policy, policy_file};
use nix::libc;

use super::layout::Store;
use crate::disk;
use crate::futex::wake_limiters;

/// Makes the file hold `policy`. A new file would not reach a container that is `in_use`, so then it must exist.
pub fn publish(path: &Path, policy: &Policy, in_use: bool) -> Result<()> {
    let describe = || format!("cannot publish the policy {}", path.display());
    // A container's root owns the file too, and could hold a lease on it. The caller has the lock of the whole host.
    match OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Err(Error::host("a process of the container holds a lease on it")
                .within(describe())
                .with_cure("end that process"))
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

/// Gives a record that has no settings those of its policy files, if it has any.
pub fn recover_settings(store: Store, slice: &mut Slice) {
    if slice.settings.is_some() {
        return;
    }
    let policies = slice.tenants().filter_map(|member| Some((member, read(&store.policy_path(slice, member))?)));
    let policies: Vec<(&Member, Policy)> = policies.collect();
    let Some((_, any)) = policies.first() else { return };
    // A container's own variables hide the config's keys in its policy.
    let level = policies.iter().find(|(member, _)| member.log_level.is_none()).map(|(_, policy)| policy.log_level);
    let file = policies.iter().find(|(member, _)| member.log_file.is_none()).map(|(_, policy)| &policy.log_file);
    slice.settings = Some(Settings {
        allow_unchecked_driver: any.allow_unknown_requests,
        allow_denied_controls: any.allow_denied_controls,
        log_level: level.and_then(|level| level.name().parse().ok()).unwrap_or_default(),
        log_file: file.cloned().flatten(),
    });
}

/// Without `O_NONBLOCK`, a tenant's lease on the file would hold the caller up.
fn read(path: &Path) -> Option<Policy> {
    let mut bytes = vec![0; policy_file::SIZE];
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?.read_exact(&mut bytes).ok()?;
    policy_file::parse(&bytes).ok()
}
