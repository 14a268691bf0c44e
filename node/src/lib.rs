//! The host's model: requests, GPUs, placement and the record of slices.

pub mod admission;
pub mod bundle;
mod clock;
pub mod config;
pub mod daemon;
pub mod driver;
pub mod error;
pub mod events;
mod futex;
pub mod guard;
pub mod ld_cache;
pub mod log;
pub mod ordinals;
pub mod placement;
pub mod processes;
pub mod request;
pub mod runtime;
mod schedule;
pub mod settings;
pub mod slice;
pub mod state;
pub mod status;
pub mod system;
#[cfg(test)]
mod testing;
pub mod text;
pub mod units;
pub mod unreserved;
pub mod walk;

pub use error::{Context, Error, ErrorKind, Result};
