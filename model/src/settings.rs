//! The config's keys that go into a policy. A slice keeps those that it was admitted under, since any later command may
//! have another config.

use gpuslice_region::{LogLevel, Policy};
use serde::{Deserialize, Serialize};

use crate::level::Level;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub allow_unchecked_driver: bool,
    pub allow_denied_controls: bool,
    pub log_level: Level,
    pub log_file: Option<String>,
}

impl Settings {
    /// One container's policy, less its cards. Its own variables may have set the log's level and file.
    pub fn policy(&self, own_level: Option<Level>, own_file: Option<&str>) -> Policy {
        Policy {
            log_level: limiter_level(own_level.unwrap_or(self.log_level)),
            log_file: own_file.map(String::from).or_else(|| self.log_file.clone()),
            allow_unknown_requests: self.allow_unchecked_driver,
            allow_denied_controls: self.allow_denied_controls,
            ..Policy::default()
        }
    }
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
