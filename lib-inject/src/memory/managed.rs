//! Managed memory: ranges of addresses that are mapped from the UVM device.
//!
//! Its pages move by themselves to whichever card touches them. So a range is charged in full to every card on which
//! the process has a context, and to a further card when the process makes a context there.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use gpuslice_region::MAX_GPUS;
use gpuslice_region::ledger::Charge;

use crate::account::{Account, Stop};

/// A set of cards, a bit for each position in the policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuSet(u32);

impl GpuSet {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    fn has(self, gpu: usize) -> bool {
        self.0 >> gpu & 1 == 1
    }

    fn charges(self, bytes: u64) -> impl Iterator<Item = Charge> {
        (0..MAX_GPUS).filter(move |&gpu| self.has(gpu)).map(move |gpu| Charge { gpu, bytes })
    }
}

impl FromIterator<usize> for GpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(gpus: I) -> Self {
        Self(gpus.into_iter().fold(0, |cards, gpu| cards | 1 << gpu))
    }
}

/// Addresses that are charged to some cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub start: u64,
    pub end: u64,
    pub cards: GpuSet,
}

impl Range {
    /// Charges all of its cards, or none.
    pub fn charge(self, account: &Account) -> Result<(), Stop> {
        for (done, charge) in self.charges().enumerate() {
            account
                .charge(charge, false)
                .inspect_err(|_| self.charges().take(done).for_each(|charge| account.credit(charge)))?;
        }
        Ok(())
    }

    pub fn confirm(self, account: &Account) {
        self.charges().for_each(|charge| account.confirm(charge.gpu));
    }

    pub fn credit(self, account: &Account) {
        self.charges().for_each(|charge| account.credit(charge));
    }

    fn charges(self) -> impl Iterator<Item = Charge> {
        self.cards.charges(self.end - self.start)
    }
}

/// The charged ranges, by their start. They never overlap.
#[derive(Default)]
pub struct Managed(BTreeMap<u64, Range>);

impl Managed {
    /// The caller has taken whatever lay there.
    pub fn insert(&mut self, range: Range) {
        self.0.insert(range.start, range);
    }

    /// Removes what lies from `start` to `end`, and gives it back still charged.
    pub fn take(&mut self, start: u64, end: u64) -> Vec<Range> {
        let before_end = self.0.range(..end).rev().map(|(_, &range)| range);
        let mut taken: Vec<_> = before_end.take_while(|range| range.end > start && end > start).collect();
        for range in &mut taken {
            self.0.remove(&range.start);
            if range.start < start {
                self.insert(Range { end: start, ..*range });
            }
            if range.end > end {
                self.insert(Range { start: end, ..*range });
            }
            (range.start, range.end) = (range.start.max(start), range.end.min(end));
        }
        taken
    }

    /// Charges every range to one more card.
    pub fn extend_to(&mut self, account: &Account, gpu: usize) -> Result<(), Stop> {
        let bytes = self.0.values().filter(|range| !range.cards.has(gpu)).map(|range| range.end - range.start).sum();
        if bytes > 0 {
            account.charge(Charge { gpu, bytes }, false)?;
            self.0.values_mut().for_each(|range| range.cards.0 |= 1 << gpu);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(start: u64, end: u64) -> Range {
        Range { start, end, cards: GpuSet(1) }
    }

    #[test]
    fn an_unmap_across_ranges_takes_only_what_it_covers() {
        let mut managed = Managed::default();
        [range(0, 10), range(10, 20), range(30, 40)].into_iter().for_each(|range| managed.insert(range));
        assert_eq!(managed.take(5, 35), [range(30, 35), range(10, 20), range(5, 10)]);
        assert_eq!(managed.take(0, 100), [range(35, 40), range(0, 5)]);
    }

    #[test]
    fn an_unmap_of_nothing_takes_nothing() {
        let mut managed = Managed::default();
        managed.insert(range(0, 30));
        assert_eq!(managed.take(10, 10), []);
    }

    #[test]
    fn a_hole_leaves_both_ends_charged() {
        let mut managed = Managed::default();
        managed.insert(range(0, 30));
        assert_eq!(managed.take(10, 20), [range(10, 20)]);
        assert_eq!(managed.take(10, 20), []);
        assert_eq!(managed.take(0, 30), [range(20, 30), range(0, 10)]);
    }
}
