//! The host's model: requests, GPUs, placement and the record of slices.

pub mod config;
pub mod error;
pub mod log;
pub mod text;

pub use error::{Context, Error, Result};
