//! What a decision rests on, beside the tenants.

use std::time::Duration;

use super::cards::Card;
use crate::moment::Moment;
use crate::units::Bytes;

/// A tenant does not ring when it frees memory. So while somebody waits, no report that matters gets older than this.
pub(super) const POLL: Duration = Duration::from_millis(100);

/// All but the tenants.
#[derive(Debug, Clone)]
pub struct World {
    pub cards: Vec<Card>,
    /// The most swap space that all slices together can have.
    pub swap_space: Bytes,
    /// Space that was promised could not be allocated, so no more is promised.
    pub has_space_failed: bool,
    /// Keep it the same until a decision asks for nothing more.
    pub now: Moment,
    /// The same, on the clock by which tenants say since when they are idle.
    pub wall_ns: u64,
}
