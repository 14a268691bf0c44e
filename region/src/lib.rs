//! The bytes that host and container share: the policy and the ledger, and for [`swap`] two files more.
//!
//! The host writes the [`Policy`] and the container can only read it. The container writes the [`ledger`] and the
//! host only reads it, trusting nothing in it. Both are arrays of little-endian 64-bit words, and each has a version.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod ld_cache;
pub mod ledger;
pub mod mark;
mod policy;
pub mod policy_file;
pub mod published;
pub mod swap;
mod uuid;
mod words;

pub use policy::{DEFAULT_TIME_SLICE_US, GpuPolicy, Lending, LogLevel, MAX_GPUS, MAX_LOG_PATH, Policy, Window};
pub use uuid::{BadUuid, GpuUuid};
pub use words::Words;

/// The limiter's name in the folder that a container gets.
pub const LIMITER_FILE: &str = "libgpuslice.so";
/// The policy's name, beside the limiter.
pub const POLICY_FILE: &str = "policy";
/// The ledger's name, beside the limiter.
pub const LEDGER_FILE: &str = "ledger";
/// The loan's name, beside the limiter.
pub const LOAN_FILE: &str = "loan";
/// The swap file's name, beside the limiter.
pub const SWAP_FILE: &str = "swap";

/// The feature of a limiter that asks the arbiter, and swaps.
pub const SWAP_FEATURE: &str = "swap";
/// The driver branches whose requests a limiter can swap with.
pub const SWAP_BRANCHES: core::ops::RangeInclusive<u32> = 550..=595;

/// What this release's limiter does beyond the first one's. The host notes these in a container's record, since a
/// container keeps its limiter through upgrades, and must ask no more of it. Never reuse a name.
pub const LIMITER_FEATURES: [&str; 3] = [
    // It marks CUDA's first request, so the shim's seccomp rule can deny that request unmarked.
    "marked-ioctl",
    // The slice's meter is in the ledger, and outlasts each process.
    "shared-meter",
    SWAP_FEATURE,
];
