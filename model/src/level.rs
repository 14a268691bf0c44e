//! How much is logged.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::{printable, variant_named};

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[strum(serialize_all = "lowercase")]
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
        variant_named(text).ok_or_else(|| "write off, error, warn, info, debug or trace".into())
    }
}
