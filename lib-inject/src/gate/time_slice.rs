//! Each context's part of its slice's turn on the card. Pure.

use gpuslice_region::DEFAULT_TIME_SLICE_US;

/// Below this, a context would spend its turn on being switched in.
const MIN_US: u32 = 100;
/// Inside its own window a slice competes only with itself, and long turns lose least to switching.
const IN_WINDOW_US: u32 = 10_000;

/// The time slice for each of a slice's `contexts`; `None` leaves it to the program.
///
/// The card gives every context a turn, so the slice's is divided among them: more processes gain it nothing.
pub fn per_context(of_slice: Option<u32>, contexts: u64, gated: bool) -> Option<u32> {
    // Where a weight or a priority sets the turn, the neighbours count on it.
    if gated && contexts > 1 && of_slice.is_none_or(|us| us == DEFAULT_TIME_SLICE_US) {
        return Some(IN_WINDOW_US);
    }
    of_slice.map(|us| (us / u32::try_from(contexts.max(1)).unwrap_or(u32::MAX)).max(MIN_US))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_contexts_together_get_the_turn_of_one() {
        assert_eq!(per_context(Some(4000), 4, false), Some(1000));
        assert_eq!(per_context(Some(4000), 4, true), Some(1000));
    }

    #[test]
    fn a_slice_with_no_neighbour_is_left_alone_until_it_shares_its_own_window() {
        assert_eq!(per_context(None, 4, false), None);
        assert_eq!(per_context(None, 1, true), None);
        assert_eq!(per_context(None, 4, true), Some(IN_WINDOW_US));
    }
}
