//! `gpuslice serve`: the guard and the metrics.

mod connections;
pub mod guard;
mod health;
mod http;
mod isolation;
mod metrics;
mod serve;
mod shared;
pub mod supervisor;
mod sweep;
mod watch;

pub use serve::run;
