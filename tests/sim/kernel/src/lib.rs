//! The stand-in for NVIDIA's kernel driver.
//!
//! It runs inside each process that uses the simulated driver. A process's objects are private to it; the account of
//! each card is in one file that all of them map, and that nobody ever has to wait for.

pub mod abi;
pub mod account;
mod c_api;
mod channels;
pub mod client;
mod entry;
pub mod machine;
mod memory;
mod objects;
pub mod pids;
mod process;
pub mod samples;
pub mod schedule;
mod sharing;
mod sys;
mod timeline;

pub use c_api::Out;
pub use process::PerProcess;
pub use sys::monotonic_ns;

pub const MIB: u64 = 1 << 20;
/// The card's page for large blocks.
pub const PAGE: u64 = 2 * MIB;
