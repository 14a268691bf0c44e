//! The ledger: what a slice's processes hold.
//!
//! Each process has a *slot*, and each piece of memory that was handed to other processes is a *shared block*. Neither
//! is ever locked against the others. A slot counts while its process holds a kernel lock on the slot's first byte, and
//! a shared block while any holder locks its first byte or a descriptor exported for it is open; the kernel drops those
//! locks however their owner ends. So a killed or stopped process makes nobody wait, and there is no total to go stale:
//! what is in use is the sum of what lives.
//!
//! A slot's robust futex and a shared block's holders only spare questions about those locks. Zero in them says
//! nothing.
//!
//! The limiter writes through [`Ledger`]. The host copies through [`read`].

mod account;
mod gate;
mod layout;
mod shared_blocks;
mod slots;
mod usage;

pub use account::{Liveness, Refusal};
pub use gate::MeterId;
pub use layout::{MAX_SHARED_BLOCKS, MAX_SLOTS, METER_STATE_WORDS, SIZE, TOKEN_SPAN, VERSION, header, token_of};
pub use shared_blocks::{Holder, SharedBlock, SharedBlockId};
pub use slots::{Charge, FEW_SLOTS, Ledger, SlotId};
pub use usage::{GpuUsage, LedgerFile, ProcessUsage, Usage, read};
