//! The stand-in for NVIDIA's kernel driver.
//!
//! It runs inside each process that uses the simulated driver. A process's objects are private to it; the account of
//! each card is in one file that all of them map, and that nobody ever has to wait for.
//!
//! A machine holds eight cards, 4,096 processes, and 96 contexts with work on each card. NVML shows shared memory for
//! each process with a handle. A dead parent's memory stays on the card while a child has its descriptors. A closed
//! channel tells whether its group has work left. Each 200 ms a sample gives the whole card's figure to the process
//! that holds the card then, or that ran last and has not been closed since. Of MPS there is only a client's channels,
//! under a group that the client did not make.
//!
//! For swapping it has UVM's mappings, pinned memory, put counters and a copy engine. It is as strict as a card: work
//! that finds memory missing, or not as it left it, is a fault, which the account counts.

pub mod abi;
pub mod account;
mod addresses;
mod c_api;
mod channels;
pub mod client;
mod contents;
mod copy_engine;
mod entry;
mod fifo;
mod host_memory;
pub mod machine;
mod memory;
mod needs;
mod objects;
pub mod pids;
mod process;
pub mod samples;
pub mod schedule;
mod sharing;
pub mod steps;
mod sys;
mod timeline;
mod uvm;
mod windows;

pub use c_api::Out;
pub use process::PerProcess;
pub use sys::monotonic_ns;

pub const MIB: u64 = 1 << 20;
/// The card's page for large blocks.
pub const PAGE: u64 = 2 * MIB;
