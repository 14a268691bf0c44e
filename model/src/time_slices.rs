//! From weights and priorities to the length of each slice's turn on a card.
//!
//! The card runs the contexts that have work in turn, each for its time slice, and skips the idle ones. So turns in
//! proportion to the weights give shares in that proportion, and leave no time unused.

use gpuslice_region::DEFAULT_TIME_SLICE_US;

use crate::request::Priority;

/// The lightest slice's turn when weights differ. A switch costs about 0.2 ms, so short turns waste the card.
const LIGHTEST_US: u64 = 4000;
/// The longest turn, which bounds how long any neighbour waits for one slice.
const MAX_US: u64 = 50_000;
/// The shortest turn in which a context still gets work done.
const MIN_US: u64 = 250;

/// What decides one slice's part of a card's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weighting {
    /// 1 to 1000.
    pub weight: u32,
    pub priority: Priority,
}

/// The time slice, in microseconds, of each of the slices on one card. A slice that is alone needs none.
pub fn time_slices(slices: &[Weighting]) -> Vec<Option<u32>> {
    if slices.len() == 1 {
        return vec![None];
    }
    let top = slices.iter().map(|slice| slice.priority).max().unwrap_or_default();
    let mixed = slices.iter().any(|slice| slice.priority != top);
    let weight_range = |priority| {
        let weights = slices.iter().filter(|slice| slice.priority == priority).map(|slice| slice.weight.max(1).into());
        weights.fold((u64::MAX, 0), |(least, most), weight: u64| (least.min(weight), most.max(weight)))
    };
    let ranges = [Priority::Low, Priority::Normal, Priority::High].map(weight_range);
    let turn = |slice: &Weighting| {
        let (lightest, heaviest) = ranges[slice.priority as usize];
        // The turn of the heaviest slice of this priority. A high slice waits for one turn of each busy neighbour,
        // so beside it the others get short ones, and its own is long enough to finish a request.
        let longest = match slice.priority {
            Priority::High if mixed => MAX_US,
            Priority::Normal if top == Priority::High => 4 * MIN_US,
            Priority::Low if mixed => MIN_US,
            _ if lightest == heaviest => DEFAULT_TIME_SLICE_US.into(),
            _ => (LIGHTEST_US * heaviest / lightest).min(MAX_US),
        };
        u32::try_from((longest * u64::from(slice.weight) / heaviest).max(MIN_US)).ok()
    };
    slices.iter().map(turn).collect()
}

#[cfg(test)]
mod tests {
    use super::Priority::{High, Low, Normal};
    use super::*;

    fn turns(slices: &[(u32, Priority)]) -> Vec<u32> {
        let slices: Vec<_> = slices.iter().map(|&(weight, priority)| Weighting { weight, priority }).collect();
        time_slices(&slices).into_iter().flatten().collect()
    }

    #[test]
    fn a_lone_slice_keeps_the_drivers_default() {
        assert_eq!(turns(&[(10, Low)]), Vec::<u32>::new());
    }

    #[test]
    fn equal_slices_stay_level_with_programs_outside_any_slice() {
        assert_eq!(turns(&[(7, High), (7, High)]), [2048, 2048]);
    }

    #[test]
    fn turns_follow_the_weights() {
        assert_eq!(turns(&[(75, Normal), (25, Normal)]), [12_000, 4000]);
        assert_eq!(turns(&[(1000, Normal), (10, Normal)]), [50_000, 500]);
    }

    #[test]
    fn priority_beats_weight_and_low_keeps_a_turn() {
        assert_eq!(turns(&[(1, High), (1000, Normal), (1000, Low), (1, Low)]), [50_000, 1000, 250, 250]);
    }
}
