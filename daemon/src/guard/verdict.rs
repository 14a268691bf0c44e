//! Whether a slice is over its limit on a card. Pure.
//!
//! NVML's figures are not simply added up. The kernel driver reports shared memory for each process that holds it, and
//! NVML does not promise to count it once, although that of driver 580 does. The card's own total counts it once, but
//! also holds what is in nobody's figure, such as managed memory. And the ledger is the tenant's own word. So the sum
//! only raises a suspicion, and a process is blamed only where no sharing or import can explain it.

use gpuslice_model::units::{Bytes, HostPid};

/// What a process may cost the card beyond its charge. A context costs 8 MiB more.
const SLACK: Bytes = Bytes::mib(16);
/// A process may have any number of contexts, but what they cost beyond their charge is less than this part of it.
const CONTEXTS_PART: u64 = 32;

/// A process that NVML lists.
#[derive(Debug, Clone, Copy)]
pub struct Listed {
    pub pid: HostPid,
    /// NVML's figure.
    pub seen: Bytes,
    /// The ledger's figure. `None` if the ledger does not know the process, which has then gone round the limiter.
    pub charged: Option<Bytes>,
    /// The part of `seen` that it may have imported: by its limiter's word, or since no look saw it allocated.
    pub imported: Bytes,
}

/// A slice on one card.
#[derive(Debug, Clone)]
pub struct SliceOnCard {
    /// The limit in force.
    pub limit: Bytes,
    /// That, or what it has held since it had a higher one.
    pub kept: Bytes,
    /// The highest limit that it may have had.
    pub highest_limit: Bytes,
    /// What its ledger counts, shared memory once, and swapped-out memory not at all.
    pub charged: Bytes,
    pub listed: Vec<Listed>,
}

/// One card at one moment.
#[derive(Debug, Clone)]
pub struct Evidence {
    /// The card's own total.
    pub used: Bytes,
    /// NVML's figures for the processes of no slice.
    pub outsiders: Vec<Bytes>,
    pub slices: Vec<SliceOnCard>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Excess {
    pub limit: Bytes,
    /// The least that the slice uses, by this evidence.
    pub used: Bytes,
    /// `None` if the slice's processes may be sharing memory, with each other or with a process outside.
    pub culprit: Option<HostPid>,
}

/// Whether figures that add up to `seen` call for a closer look. It takes no ledger.
pub fn is_suspect(seen: Bytes, processes: usize, limit: Bytes) -> bool {
    seen > limit + slack(processes)
}

fn slack(processes: usize) -> Bytes {
    SLACK.scaled(processes as u64, 1)
}

/// What the rest of the card says of one slice.
struct Rest {
    /// What the card holds beyond everybody else's memory.
    left: Bytes,
    /// The same, had none of the others' managed memory come to the card: the most that the slice can hold.
    most: Bytes,
    /// The others' memory, if the slice could have imported it with no sign in `left`.
    importable: Bytes,
}

impl Evidence {
    /// In the order of `slices`.
    pub fn excesses(&self) -> Vec<Option<Excess>> {
        let total = |of: fn(&SliceOnCard) -> Bytes| self.slices.iter().map(of).sum::<Bytes>();
        let processes = self.outsiders.len() + self.slices.iter().map(|slice| slice.listed.len()).sum::<usize>();
        let outsiders = self.outsiders.iter().copied().sum::<Bytes>();
        let (likely, least) = (total(SliceOnCard::likely_use), total(SliceOnCard::least_use));
        let seen = outsiders + total(SliceOnCard::seen);
        // A process that no ledger counts may have managed memory, which swells the card's total and is in no figure.
        let uncounted = self.outsiders.len() + self.slices.iter().map(SliceOnCard::uncounted).sum::<usize>();
        let rest = |slice: &SliceOnCard| Rest {
            left: self.used - outsiders - slack(processes + 1) - (likely - slice.likely_use()),
            most: self.used - outsiders - (least - slice.least_use()),
            importable: if uncounted > slice.uncounted() { seen - slice.seen() } else { Bytes(0) },
        };
        self.slices.iter().map(|slice| slice.excess(&rest(slice))).collect()
    }
}

impl SliceOnCard {
    fn excess(&self, rest: &Rest) -> Option<Excess> {
        let allowed = self.kept.max(self.credible_charge());
        let over =
            |used: Bytes| Some(used.min(self.seen())).filter(|&used| is_suspect(used, self.listed.len(), allowed));

        let strangers = || self.listed.iter().filter(|process| process.charged.is_none());
        if let Some(largest) = strangers().max_by_key(|process| process.seen)
            && let Some(used) = over(rest.most.min(self.charged + strangers().map(|process| process.seen).sum()))
        {
            return Some(Excess { limit: self.limit, used, culprit: Some(largest.pid) });
        }
        let used = over(rest.left)?;
        // The limiter has watched the others, so a process is blamed only for what it must have allocated itself.
        let own = |process: &Listed| {
            process.seen - process.imported.max(rest.importable) - process.seen.scaled(1, CONTEXTS_PART)
        };
        let unexplained = self.listed.iter().filter(|process| own(process) > self.credible_charge() + SLACK);
        let culprit = unexplained.max_by_key(|process| own(process) - process.charged.unwrap_or_default());
        let culprit = culprit.filter(|_| over(self.listed.iter().map(own).sum()).is_some());
        Some(Excess { limit: self.limit, used, culprit: culprit.map(|process| process.pid) })
    }

    fn seen(&self) -> Bytes {
        self.listed.iter().map(|process| process.seen).sum()
    }

    /// How many of its processes have no charge.
    fn uncounted(&self) -> usize {
        self.listed.iter().filter(|process| process.charged.unwrap_or_default() == Bytes(0)).count()
    }

    /// The ledger's figure, as far as any limit of the slice has allowed it.
    fn credible_charge(&self) -> Bytes {
        self.charged.min(self.highest_limit)
    }

    /// Whether the process's figure could be made of memory that the slice has paid for.
    fn could_share(&self, process: &Listed) -> bool {
        process.charged.is_some() && process.seen <= self.credible_charge() + SLACK
    }

    fn likely_use(&self) -> Bytes {
        let is_explained = self.listed.iter().all(|process| self.could_share(process));
        if is_explained { self.credible_charge() } else { self.credible_charge().max(self.seen()) }
    }

    /// Neither what is charged and not on the card, nor what is listed and may be another's.
    fn least_use(&self) -> Bytes {
        let made = self.listed.iter().map(|process| process.seen - process.imported).sum::<Bytes>();
        self.likely_use().min(self.seen()).min(made.max(self.credible_charge()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAR: Option<Option<u32>> = None;
    const DOUBT: Option<Option<u32>> = Some(None);

    /// Sizes are in MiB. A process is NVML's figure and its charge, and its PID is its position.
    fn slice(limit: u64, processes: &[(u64, Option<u64>)]) -> SliceOnCard {
        let process = |(pid, &(seen, charged)): (u32, &(u64, Option<u64>))| Listed {
            pid: HostPid(pid),
            seen: Bytes::mib(seen),
            charged: charged.map(Bytes::mib),
            imported: Bytes(0),
        };
        let listed: Vec<Listed> = (0..).zip(processes).map(process).collect();
        let charged = listed.iter().filter_map(|process| process.charged).sum();
        let limit = Bytes::mib(limit);
        SliceOnCard { limit, kept: limit, highest_limit: limit, charged, listed }
    }

    /// Two processes with a context each, and 2,000 MiB that they share: 3,000 in all.
    fn sharer() -> SliceOnCard {
        slice(4000, &[(2500, Some(2500)), (2500, Some(500))])
    }

    fn blamed(pid: u32) -> Option<Option<u32>> {
        Some(Some(pid))
    }

    fn judge(used: u64, slices: &[SliceOnCard]) -> Vec<Option<Option<u32>>> {
        judge_beside(&[], used, slices)
    }

    fn judge_beside(outsiders: &[u64], used: u64, slices: &[SliceOnCard]) -> Vec<Option<Option<u32>>> {
        let outsiders = outsiders.iter().copied().map(Bytes::mib).collect();
        let card = Evidence { used: Bytes::mib(used), outsiders, slices: slices.into() };
        card.excesses().into_iter().map(|excess| excess.map(|excess| excess.culprit.map(|pid| pid.0))).collect()
    }

    #[test]
    fn a_full_slice_whose_contexts_cost_a_little_more_is_clear() {
        assert_eq!(judge(2016, &[slice(2000, &[(1008, Some(1000)), (1008, Some(1000))])]), [CLEAR]);
    }

    #[test]
    fn the_process_that_went_round_the_limiter_is_blamed_and_not_the_largest() {
        assert_eq!(judge(2100, &[slice(2000, &[(1500, Some(1500)), (600, None)])]), [blamed(1)]);
    }

    #[test]
    fn going_round_the_limiter_within_the_limit_is_no_offence() {
        assert_eq!(judge(1900, &[slice(2000, &[(1900, None)])]), [CLEAR]);
    }

    #[test]
    fn shared_memory_counts_once_and_hides_no_neighbour() {
        assert_eq!(judge(3000, &[sharer()]), [CLEAR]);
        assert_eq!(judge(8000, &[sharer(), slice(2000, &[(5000, None)])]), [CLEAR, blamed(0)]);
        assert_eq!(judge(5200, &[sharer(), slice(2000, &[(2200, Some(0))])]), [CLEAR, blamed(0)]);
    }

    #[test]
    fn memory_in_nobodys_figure_gets_no_sharer_killed() {
        let managed = slice(9000, &[(500, Some(8500))]);
        assert_eq!(judge(11_500, &[sharer(), managed]), [CLEAR, CLEAR]);
        assert_eq!(judge(11_000, &[sharer()]), [DOUBT]);
    }

    #[test]
    fn memory_imported_from_another_slice_is_that_slices() {
        let (owner, importer) = (slice(9000, &[(8500, Some(8500))]), slice(1000, &[(8500, Some(500))]));
        assert_eq!(judge(9000, &[owner, importer]), [CLEAR, CLEAR]);
    }

    #[test]
    fn a_shrunk_slice_keeps_what_it_had_and_no_more() {
        let shrunk =
            |seen, charged| SliceOnCard { highest_limit: Bytes::mib(4000), ..slice(1000, &[(seen, Some(charged))]) };
        assert_eq!(judge(3000, &[shrunk(3000, 3000)]), [CLEAR]);
        assert_eq!(judge(3500, &[shrunk(3500, 3000)]), [blamed(0)]);
        assert_eq!(judge(5000, &[shrunk(5000, 5000)]), [blamed(0)]);
    }

    #[test]
    fn an_importer_is_not_blamed_for_managed_memory_that_no_ledger_counts() {
        let (owner, importer) = (slice(9000, &[(8500, Some(8500))]), slice(1000, &[(8500, Some(500))]));
        assert_eq!(judge_beside(&[500], 13_500, &[owner.clone(), importer.clone()]), [CLEAR, DOUBT]);
        assert_eq!(judge(13_500, &[owner, importer, slice(1000, &[(500, None)])]), [CLEAR, DOUBT, CLEAR]);
    }

    #[test]
    fn the_last_holder_of_an_imported_block_is_blamed_only_for_what_it_adds() {
        let holder = |seen| {
            let mut holder = slice(1000, &[(seen, Some(500))]);
            holder.listed[0].imported = Bytes::mib(8000);
            holder
        };
        assert_eq!(judge(8500, &[holder(8500)]), [DOUBT]);
        assert_eq!(judge(10_000, &[holder(10_000)]), [blamed(0)]);
    }

    #[test]
    fn processes_with_no_limiter_may_share_a_block_too() {
        assert_eq!(judge(3000, &[slice(4000, &[(2500, None), (2500, None)])]), [CLEAR]);
    }

    #[test]
    fn a_neighbours_managed_memory_that_is_not_on_the_card_hides_no_offender() {
        assert_eq!(judge(3500, &[slice(9000, &[(500, Some(8500))]), slice(2000, &[(3000, None)])]), [CLEAR, blamed(0)]);
    }

    #[test]
    fn a_full_slice_is_not_killed_for_what_its_many_contexts_cost() {
        assert_eq!(judge(10_560, &[slice(10_400, &[(10_560, Some(10_400))])]), [DOUBT]);
    }

    #[test]
    fn a_shrunk_slice_keeps_what_it_had_with_no_word_from_its_ledger() {
        let shrunk = |charged| SliceOnCard { kept: Bytes::mib(3000), ..slice(1000, &[(3000, charged)]) };
        assert_eq!(judge(3000, &[shrunk(None)]), [CLEAR]);
        assert_eq!(judge(3000, &[shrunk(Some(0))]), [CLEAR]);
    }
}
