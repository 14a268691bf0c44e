//! The config's keys that go into a policy. A slice keeps those that it was admitted under, since any later command may
//! have another config.

#![forbid(unsafe_code)]

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use gpuslice_region::{LogLevel, Policy, policy_file};
use nix::libc;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::log::Level;
use crate::slice::{Member, Slice};
use crate::state::Store;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub allow_unchecked_driver: bool,
    pub allow_denied_controls: bool,
    pub log_level: Level,
    pub log_file: Option<String>,
}

impl Settings {
    pub fn of(config: &Config) -> Self {
        Self {
            allow_unchecked_driver: config.allow_unchecked_driver,
            allow_denied_controls: config.allow_denied_controls,
            log_level: config.log_level,
            log_file: config.log_file.as_deref().and_then(Path::to_str).map(String::from),
        }
    }

    /// One container's policy, less its cards.
    pub fn policy(&self, member: &Member) -> Policy {
        Policy {
            log_level: limiter_level(member.log_level.unwrap_or(self.log_level)),
            log_file: member.log_file.clone().or_else(|| self.log_file.clone()),
            allow_unknown_requests: self.allow_unchecked_driver,
            allow_denied_controls: self.allow_denied_controls,
            ..Policy::default()
        }
    }
}

/// Gives a record that has no settings those of its policy files, if it has any.
pub fn recover(store: Store, slice: &mut Slice) {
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

fn limiter_level(level: Level) -> LogLevel {
    match level {
        Level::Off => LogLevel::Off,
        Level::Error => LogLevel::Error,
        Level::Warn => LogLevel::Warn,
        Level::Info => LogLevel::Info,
        Level::Debug | Level::Trace => LogLevel::Debug,
    }
}
