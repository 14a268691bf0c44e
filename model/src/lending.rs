//! Which slices ask the arbiter for memory. It follows from the records alone.

use std::collections::BTreeMap;

use gpuslice_region::Lending;

use crate::slice::{GpuSlice, Slice};
use crate::units::Uuid;

/// How many slices use each card's unreserved memory.
pub struct Lenders {
    users: BTreeMap<Uuid, usize>,
}

impl Lenders {
    pub fn new<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> Self {
        let mut users = BTreeMap::<Uuid, usize>::new();
        for gpu in slices.into_iter().flat_map(|slice| &slice.gpus).filter(|gpu| gpu.uses_unreserved()) {
            *users.entry(gpu.uuid).or_default() += 1;
        }
        Self { users }
    }

    /// What the slice's policy says on the GPU at this position. `None` if it asks nobody there.
    pub fn of(&self, slice: &Slice, position: usize) -> Option<Lending> {
        let gpu = &slice.gpus[position];
        // An older limiter would not ask, so what it holds counts as taken.
        let asks = gpu.is_borrower() || (self.concerns(gpu) && slice.can_swap());
        asks.then(|| Lending { reserve: gpu.guaranteed().0, swaps: gpu.is_borrower() })
    }

    /// Whether it is a borrower, or has no `memory` and must share what is unreserved.
    pub fn concerns(&self, gpu: &GpuSlice) -> bool {
        gpu.is_borrower() || (gpu.memory.is_none() && self.users.get(&gpu.uuid).is_some_and(|&users| users > 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slice::Attachment;
    use crate::testing::{borrower, slice, unreserved};

    fn lending(slices: &[Slice]) -> Vec<Option<(u64, bool)>> {
        let lenders = Lenders::new(slices);
        slices.iter().map(|slice| lenders.of(slice, 0).map(|it| (it.reserve >> 30, it.swaps))).collect()
    }

    #[test]
    fn a_slice_with_no_memory_asks_only_beside_another_or_a_borrower() {
        assert_eq!(lending(&[unreserved(0), slice(0, 4), unreserved(1)]), [None, None, None]);
        assert_eq!(lending(&[unreserved(0), unreserved(0)]), [Some((0, false)); 2]);
        assert_eq!(lending(&[unreserved(0), borrower(0, 8, 1)]), [Some((0, false)), Some((1, true))]);
    }

    #[test]
    fn an_older_limiter_is_not_asked_to() {
        let mut old = unreserved(0);
        old.members[0].attached = Some(Attachment {
            cgroup: None,
            pid_namespace: 0,
            pid_depth: 1,
            folder: "/".into(),
            ordinals: Vec::new(),
            limiter_features: Vec::new(),
            unloadable: None,
        });
        assert_eq!(lending(&[old, unreserved(0)]), [None, Some((0, false))]);
    }
}
