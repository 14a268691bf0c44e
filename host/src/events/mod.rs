//! What happened to slices: placed, refused, out of memory, changed, over the limit, killed, swapped, waiting, released.

#![forbid(unsafe_code)]

mod event;
mod journal;

pub use event::{Event, Figures, Kind};
pub(crate) use journal::Writer;
pub use journal::{Batch, Cursor};
