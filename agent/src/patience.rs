//! When to act: on a lower figure, and on a pod that waits.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuslice_node::units::Bytes;

use crate::claim::Claim;

/// When a pod ends, the scheduler at once binds others by the old figure. A kubelet that had a lower one by then would
/// fail them for good, where with the old one they only wait.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Patience {
    /// The figure that was last wanted, and since when.
    wanted: Option<(Bytes, Instant)>,
    /// By the pod's UID.
    waiting_since: BTreeMap<String, Instant>,
}

impl Patience {
    /// A higher figure is due at once, and a lower one when it has held for a while.
    pub fn is_due(&mut self, published: Option<Bytes>, wanted: Bytes, now: Instant) -> bool {
        self.wanted.take_if(|(last, _)| *last != wanted);
        let (_, since) = *self.wanted.get_or_insert((wanted, now));
        published.is_none_or(|published| wanted > published || (wanted < published && now - since >= SETTLE))
    }

    /// For when pods may have been bound unseen.
    pub fn unsettle(&mut self) {
        self.wanted = None;
    }

    /// A pod to evict. Its time starts again, in case the eviction is refused.
    pub fn overdue<'a>(&mut self, waiting: &[&'a Claim], limit: Duration, now: Instant) -> Option<&'a Claim> {
        let since = |claim: &&Claim| (claim.uid.clone(), self.waiting_since.get(&claim.uid).copied().unwrap_or(now));
        self.waiting_since = waiting.iter().map(since).collect();
        let claim = waiting.iter().find(|claim| claim.replaceable && now - self.waiting_since[&claim.uid] >= limit)?;
        self.waiting_since.remove(&claim.uid);
        Some(claim)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    #[test]
    fn a_higher_or_missing_figure_is_written_at_once_and_an_equal_one_never() {
        let (mut patience, at) = (Patience::default(), clock());
        assert!(patience.is_due(None, Bytes(5), at(0)));
        assert!(patience.is_due(Some(Bytes(4)), Bytes(5), at(0)));
        assert!(!patience.is_due(Some(Bytes(5)), Bytes(5), at(100)));
    }

    #[test]
    fn a_lower_figure_must_hold_still_first() {
        let (mut patience, at) = (Patience::default(), clock());
        let due =
            [(4, 0), (3, 1), (3, 2), (3, 3)].map(|(to, time)| patience.is_due(Some(Bytes(5)), Bytes(to), at(time)));
        assert_eq!(due, [false, false, false, true]);
        patience.unsettle();
        assert!(!patience.is_due(Some(Bytes(5)), Bytes(3), at(4)));
    }

    #[test]
    fn a_replaceable_pod_is_overdue_after_one_unbroken_wait() {
        let (mut patience, at, limit) = (Patience::default(), clock(), Duration::from_secs(10));
        let owned = Claim { uid: "owned".into(), replaceable: true, ..Claim::default() };
        let bare = Claim { uid: "bare".into(), ..Claim::default() };
        let mut overdue =
            |waiting: &[&Claim], time| patience.overdue(waiting, limit, at(time)).map(|it| it.uid.clone());
        assert_eq!(overdue(&[&bare, &owned], 0), None);
        assert_eq!(overdue(&[&bare], 5), None);
        assert_eq!(overdue(&[&bare, &owned], 10), None);
        assert_eq!(overdue(&[&bare, &owned], 20).as_deref(), Some("owned"));
        assert_eq!(overdue(&[&bare, &owned], 21), None);
    }
}
