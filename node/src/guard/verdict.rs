//! Whether a slice is over its limit on a card. Pure.
//!
//! NVML's figures are not simply added up. The kernel driver reports shared memory for each process that holds it, and
//! NVML does not promise to count it once, although that of driver 580 does. The card's own total counts it once, but
//! also holds what is in nobody's figure, such as managed memory. And the ledger is the tenant's own word. So the sum
//! only raises a suspicion, and a process is blamed only where sharing cannot explain it.

use crate::units::{Bytes, HostPid};

/// What a process may cost the card beyond its charge. A context costs 8 MiB more.
const SLACK: Bytes = Bytes::mib(16);

/// A process that NVML lists.
#[derive(Debug, Clone, Copy)]
pub struct Listed {
    pub pid: HostPid,
    /// NVML's figure.
    pub seen: Bytes,
    /// The ledger's figure. `None` if the ledger does not know the process, which has then gone round the limiter.
    pub charged: Option<Bytes>,
}

/// A slice on one card.
#[derive(Debug, Clone)]
pub struct SliceOnCard {
    pub limit: Option<Bytes>,
    /// The highest limit that it has had.
    pub highest_limit: Bytes,
    /// What its ledger counts, shared memory once.
    pub charged: Bytes,
    pub listed: Vec<Listed>,
}

/// One card at one moment.
#[derive(Debug, Clone)]
pub struct Evidence {
    /// The card's own total.
    pub used: Bytes,
    /// NVML's figures for the processes of no slice.
    pub outside: Vec<Bytes>,
    pub slices: Vec<SliceOnCard>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Excess {
    /// The least that the slice uses, by this evidence.
    pub used: Bytes,
    /// `None` if the slice's processes may be sharing memory, beside a program whose memory NVML does not list.
    pub culprit: Option<HostPid>,
}

/// Whether figures that add up to `seen` call for a closer look. It takes no ledger.
pub fn is_suspect(seen: Bytes, processes: usize, limit: Bytes) -> bool {
    seen > limit + slack(processes)
}

fn slack(processes: usize) -> Bytes {
    SLACK.scaled(processes as u64, 1)
}

impl Evidence {
    /// In the order of `slices`.
    pub fn excesses(&self) -> Vec<Option<Excess>> {
        let processes = self.outside.len() + self.slices.iter().map(|slice| slice.listed.len()).sum::<usize>();
        let outside = self.outside.iter().copied().sum::<Bytes>() + slack(processes + 1);
        let inside: Bytes = self.slices.iter().map(SliceOnCard::likely_use).sum();
        let left_for = |slice: &SliceOnCard| self.used - outside - (inside - slice.likely_use());
        self.slices.iter().map(|slice| slice.excess(left_for(slice))).collect()
    }
}

impl SliceOnCard {
    /// `left` is what the card holds beyond everybody else's memory.
    fn excess(&self, left: Bytes) -> Option<Excess> {
        // A slice that was shrunk keeps what it had.
        let allowed = self.limit?.max(self.charged.min(self.highest_limit));
        let over =
            |used: Bytes| Some(used.min(self.seen())).filter(|&used| is_suspect(used, self.listed.len(), allowed));

        let strangers = || self.listed.iter().filter(|process| process.charged.is_none());
        if let Some(largest) = strangers().max_by_key(|process| process.seen)
            && let Some(used) = over(self.charged + strangers().map(|process| process.seen).sum())
        {
            return Some(Excess { used, culprit: Some(largest.pid) });
        }
        let used = over(left)?;
        let unexplained = self.listed.iter().filter(|process| !self.could_share(process));
        let culprit = unexplained.max_by_key(|process| process.seen - process.charged.unwrap_or_default());
        Some(Excess { used, culprit: culprit.map(|process| process.pid) })
    }

    fn seen(&self) -> Bytes {
        self.listed.iter().map(|process| process.seen).sum()
    }

    /// The ledger's figure, as far as any limit of the slice has allowed it.
    fn credible_charge(&self) -> Bytes {
        self.limit.map_or(self.charged, |limit| self.charged.min(limit.max(self.highest_limit)))
    }

    /// Whether the process's figure could be made of memory that the slice has paid for.
    fn could_share(&self, process: &Listed) -> bool {
        process.charged.is_some() && process.seen <= self.credible_charge() + SLACK
    }

    fn likely_use(&self) -> Bytes {
        let is_explained = self.listed.iter().all(|process| self.could_share(process));
        if is_explained { self.credible_charge() } else { self.credible_charge().max(self.seen()) }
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
        };
        let listed: Vec<Listed> = (0..).zip(processes).map(process).collect();
        let charged = listed.iter().filter_map(|process| process.charged).sum();
        SliceOnCard { limit: Some(Bytes::mib(limit)), highest_limit: Bytes::mib(limit), charged, listed }
    }

    /// Two processes with a context each, and 2,000 MiB that they share: 3,000 in all.
    fn sharer() -> SliceOnCard {
        slice(4000, &[(2500, Some(2500)), (2500, Some(500))])
    }

    fn blamed(pid: u32) -> Option<Option<u32>> {
        Some(Some(pid))
    }

    fn judge(used: u64, slices: &[SliceOnCard]) -> Vec<Option<Option<u32>>> {
        let card = Evidence { used: Bytes::mib(used), outside: Vec::new(), slices: slices.into() };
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
    fn a_slice_with_no_limit_is_never_over_it() {
        assert_eq!(judge(9000, &[SliceOnCard { limit: None, ..slice(0, &[(9000, None)]) }]), [CLEAR]);
    }
}
