//! The log of the host's executables: lines on stderr, or appended to the config's `log_file`.

#![forbid(unsafe_code)]

use std::fmt::Arguments;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::text::printable;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Level {
    Off,
    Error,
    #[default]
    Warn,
    Info,
    Debug,
    Trace,
}

impl TryFrom<String> for Level {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map_err(|cure| format!("\"{}\" is no log level: {cure}", printable(&text)))
    }
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "error" => Ok(Self::Error),
            "warn" => Ok(Self::Warn),
            "info" => Ok(Self::Info),
            "debug" => Ok(Self::Debug),
            "trace" => Ok(Self::Trace),
            _ => Err("write off, error, warn, info, debug or trace".into()),
        }
    }
}

static SINK: OnceLock<(Level, Option<PathBuf>)> = OnceLock::new();

/// Nothing is logged before this is called.
pub fn init(config: &Config) {
    SINK.get_or_init(|| (config.log_level, config.log_file.clone()));
}

pub fn write(level: Level, message: Arguments) {
    let Some((_, file)) = SINK.get().filter(|(most, _)| level <= *most) else { return };
    let line = format!("gpuslice: {}\n", printable(&message.to_string()));
    // A log that cannot be written must not stop a container.
    let _ = match file.as_ref().and_then(|path| OpenOptions::new().create(true).append(true).open(path).ok()) {
        Some(mut file) => file.write_all(line.as_bytes()),
        None => std::io::stderr().write_all(line.as_bytes()),
    };
}

/// Logs an error that the caller also prints, unless the log is that same stderr.
pub fn to_file(error: &crate::Error) {
    if SINK.get().is_some_and(|(_, file)| file.is_some()) {
        write(Level::Error, format_args!("{error}"));
    }
}

/// `log!(Info, "placed {id}")`
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        $crate::log::write($crate::log::Level::$level, format_args!($($message)+))
    };
}
