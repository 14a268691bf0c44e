//! What one reading cannot show: how a process or a slice came by its memory. Pure.

use std::collections::BTreeMap;

use gpuslice_model::moment::Moment;
use gpuslice_model::units::{Bytes, HostPid};

/// The part of each process's figure on one card that may be memory which another process made.
///
/// The limiter does not charge a block that comes from outside the slice. But NVML may list it for the importer too,
/// and does once its maker has let go. Such a figure grows while the card's total does not, and no allocation does that.
#[derive(Default)]
pub struct Imports {
    /// The card's total before the last list was made.
    used: Option<Bytes>,
    /// Each process's figure, and that part of it.
    processes: BTreeMap<HostPid, (Bytes, Bytes)>,
}

impl Imports {
    /// Takes a list, and the card's total before and after it was made. All of the first list is of unknown origin.
    /// Among the processes that `swaps` names, what one gains while another loses it is a swap.
    pub fn note(
        &mut self,
        before: Bytes,
        figures: &BTreeMap<HostPid, Bytes>,
        after: Bytes,
        swaps: impl Fn(HostPid) -> bool,
    ) {
        let last = |pid: &HostPid| self.processes.get(pid).copied().unwrap_or_default();
        let growth: Bytes = figures.iter().map(|(pid, &seen)| seen - last(pid).0).sum();
        let moved = growth - self.used.map_or(Bytes(0), |used| after - used);
        let swapped_out: Bytes =
            figures.iter().filter(|&(&pid, _)| swaps(pid)).map(|(pid, &seen)| last(pid).0 - seen).sum();
        let noted = |(pid, &seen): (&HostPid, &Bytes)| {
            let (earlier, imported) = last(pid);
            let moved = if swaps(*pid) { moved - swapped_out } else { moved };
            (*pid, (seen, seen.min(imported + moved.min(seen - earlier))))
        };
        self.processes = figures.iter().map(noted).collect();
        self.used = Some(before);
    }

    pub fn of(&self, pid: HostPid) -> Bytes {
        self.processes.get(&pid).map(|&(_, imported)| imported).unwrap_or_default()
    }
}

/// A slice's limit on one card at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub now: Bytes,
    /// The highest that an update has replaced.
    pub earlier: Bytes,
    /// When an update last lowered one of the slice's limits.
    pub shrunk: Option<Moment>,
}

/// What a slice may hold on one card: its limit, or what it still has from under a higher one.
#[derive(Debug, Clone, Copy)]
pub struct Allowed {
    limit: Limit,
    pub bytes: Bytes,
    /// When a borrower's limit was first seen to be as low as it is.
    since: Option<Moment>,
}

impl Allowed {
    /// For a slice that is new to the guard. `held` is as much of what it holds as it may have been granted.
    pub fn new(limit: Limit, held: Bytes) -> Self {
        Self { limit, bytes: limit.now.max(held), since: None }
    }

    /// `seen` may be from before the limit fell, so it counts only from the look after that.
    pub fn next(self, limit: Limit, seen: Bytes) -> Self {
        let kept = if limit.shrunk != self.limit.shrunk {
            // It may have been raised as well since the last look.
            self.bytes.max(limit.earlier)
        } else if limit.now < self.limit.now {
            self.bytes
        } else {
            self.bytes.min(seen)
        };
        let has_fallen = limit.shrunk != self.limit.shrunk || limit.now < self.limit.now;
        Self { since: self.since.filter(|_| !has_fallen), ..Self::new(limit, kept) }
    }

    /// A borrower keeps nothing from under a higher loan once the arbiter has `settled` the lower one. Its word alone would
    /// not do, since it can say that it has left, and take that back, between two looks.
    pub fn settle(self, now: Moment, settled: Moment) -> Self {
        let since = self.since.unwrap_or(now);
        Self { since: Some(since), ..if settled > since { self.at_most(Bytes(0)) } else { self } }
    }

    pub fn at_most(self, held: Bytes) -> Self {
        Self { bytes: self.bytes.min(held).max(self.limit.now), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is the card's total and the figures of processes 0 and 1, in MiB. Gives what 1 may have imported.
    fn imported(looks: &[(u64, [u64; 2])]) -> u64 {
        imported_if(false, looks)
    }

    fn imported_if(swaps: bool, looks: &[(u64, [u64; 2])]) -> u64 {
        let mut imports = Imports::default();
        for &(used, figures) in looks {
            let figures = (0..).map(HostPid).zip(figures.map(Bytes::mib)).collect();
            imports.note(Bytes::mib(used), &figures, Bytes::mib(used), |_| swaps);
        }
        imports.of(HostPid(1)).whole_mib()
    }

    #[test]
    fn growth_that_the_card_shows_too_is_the_processs_own() {
        assert_eq!(imported(&[(0, [0, 0]), (1000, [500, 500]), (9000, [500, 8500])]), 0);
    }

    #[test]
    fn a_block_that_is_listed_twice_or_passes_to_its_last_holder_is_imported() {
        let start = [(0, [0, 0]), (9000, [8500, 500])];
        assert_eq!(imported(&[&start[..], &[(9000, [8500, 8500])]].concat()), 8000);
        assert_eq!(imported(&[&start[..], &[(8500, [0, 8500]), (9500, [0, 9500])]].concat()), 8000);
        assert_eq!(imported(&[(0, [0, 0]), (9000, [8500, 8500])]), 8000);
    }

    #[test]
    fn what_one_borrower_brings_in_while_another_leaves_is_its_own() {
        let looks = [(0, [0, 0]), (8500, [8000, 500]), (8500, [500, 8000])];
        assert_eq!([true, false].map(|swaps| imported_if(swaps, &looks)), [0, 7500]);
    }

    #[test]
    fn what_was_there_before_the_guard_is_in_doubt_until_it_is_freed() {
        assert_eq!(imported(&[(3000, [0, 3000])]), 3000);
        assert_eq!(imported(&[(3000, [0, 3000]), (500, [0, 500]), (3000, [0, 3000])]), 500);
    }

    /// Each look is the limit and what the slice holds, in MiB. Gives what it is allowed at each.
    fn allowed(first: u64, looks: &[(u64, u64)]) -> Vec<u64> {
        let limit = |now| Limit { now: Bytes::mib(now), earlier: Bytes(0), shrunk: None };
        let next = |allowed: &mut Allowed, &(now, seen)| {
            *allowed = allowed.next(limit(now), Bytes::mib(seen));
            Some(allowed.bytes.whole_mib())
        };
        looks.iter().scan(Allowed::new(limit(first), Bytes(0)), next).collect()
    }

    #[test]
    fn under_a_limit_that_falls_a_slice_keeps_what_it_had_and_never_gets_back_what_it_frees() {
        let looks = [(4000, 2000), (1000, 2000), (1000, 3000), (1000, 3500), (1000, 1500), (1000, 0), (1000, 3000)];
        assert_eq!(allowed(4000, &looks), [4000, 4000, 3000, 3000, 1500, 1000, 1000]);
    }

    #[test]
    fn a_borrower_keeps_what_it_had_under_a_higher_loan_only_until_the_arbiter_has_seen_to_it() {
        let (limit, held) = (|now| Limit { now: Bytes::mib(now), earlier: Bytes(0), shrunk: None }, Bytes::mib(4000));
        let look = |allowed: &mut Allowed, (now, settled): (u64, u64)| {
            *allowed = allowed.next(limit(1000), held).settle(Moment(now), Moment(settled));
            Some(allowed.bytes.whole_mib())
        };
        let first = Allowed::new(limit(4000), held).settle(Moment(1), Moment(0));
        let allowed: Vec<u64> = [(10, 9), (20, 9), (30, 11), (40, 11)].into_iter().scan(first, look).collect();
        assert_eq!(allowed, [4000, 4000, 1000, 1000]);
    }

    #[test]
    fn a_limit_that_was_raised_and_lowered_between_two_looks_counts() {
        let limit = Limit { now: Bytes::mib(1000), earlier: Bytes(0), shrunk: None };
        let lowered = Limit { earlier: Bytes::mib(4000), shrunk: Some(Moment(1)), ..limit };
        let seen = Bytes::mib(3000);
        assert_eq!(Allowed::new(limit, Bytes(0)).next(lowered, seen).next(lowered, seen).bytes, seen);
    }
}
