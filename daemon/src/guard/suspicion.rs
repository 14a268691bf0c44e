//! When a run of verdicts against one slice calls for action. Pure.
//!
//! The driver and the ledgers are not read at one instant, so one verdict proves little. It must come again, with no look
//! between that blames nobody. Others may be blamed between: processes that take turns at being the largest must not escape.

use std::collections::{HashSet, VecDeque};

use gpuslice_model::units::HostPid;

const LOOKS_TO_CONFIRM: usize = 3;
/// So many looks are remembered. If each blamed somebody and none was confirmed, the last one counts.
const LOOKS_KEPT: usize = 8;

/// Lasts while each look finds the slice over its limit.
#[derive(Default)]
pub struct Suspicion {
    /// Whom each look blamed, and whether that has been acted on.
    looks: VecDeque<(Option<HostPid>, bool)>,
    /// Those whose kill failed. It is tried again at each look that blames them.
    pub survivors: HashSet<HostPid>,
}

impl Suspicion {
    /// Notes one more look. A verdict that keeps coming calls for action once.
    pub fn calls_for_action(&mut self, culprit: Option<HostPid>) -> bool {
        if self.looks.len() == LOOKS_KEPT {
            self.looks.pop_front();
        }
        let unbroken = || self.looks.iter().rev().take_while(|(blamed, _)| blamed.is_some() || culprit.is_none());
        let times = unbroken().filter(|(blamed, _)| *blamed == culprit).count() + 1;
        let is_overdue = unbroken().count() + 1 == LOOKS_KEPT && !self.is_confirmed();
        let is_settled = self.looks.contains(&(culprit, true));
        let acts = !is_settled && (times >= LOOKS_TO_CONFIRM || is_overdue);
        self.looks.push_back((culprit, is_settled || acts));
        acts
    }

    /// Whether the last verdict still waits for more looks.
    pub fn is_open(&self) -> bool {
        self.looks.back().is_some_and(|&(_, acted)| !acted)
    }

    pub fn is_confirmed(&self) -> bool {
        self.looks.iter().any(|&(_, acted)| acted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The looks, counted from 1, that call for action. A culprit of 0 is nobody.
    fn actions(culprits: impl IntoIterator<Item = u32>) -> Vec<usize> {
        let mut suspicion = Suspicion::default();
        let acts = culprits.into_iter().map(|pid| suspicion.calls_for_action((pid > 0).then_some(HostPid(pid))));
        (1..).zip(acts).filter_map(|(look, acts)| acts.then_some(look)).collect()
    }

    #[test]
    fn a_steady_verdict_is_acted_on_once_at_the_third_look() {
        assert_eq!(actions([7; 100]), [3]);
    }

    #[test]
    fn culprits_that_take_turns_or_are_always_new_do_not_escape() {
        assert_eq!(actions([7, 8].repeat(50)), [5, 6]);
        assert_eq!(actions(1..=16), [8, 16]);
    }

    #[test]
    fn a_process_that_is_blamed_now_and_then_during_a_long_doubt_is_left_alone() {
        assert_eq!(actions([0, 0, 0, 7, 0, 7, 7].repeat(20)), [3]);
    }
}
