//! What this process holds on its cards.

mod blocks;
mod managed;
mod objects;

pub use blocks::Blocks;
pub use managed::{GpuSet, Managed, Range};
pub use objects::{BlockId, ObjectKind, Objects};
