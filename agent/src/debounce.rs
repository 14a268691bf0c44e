//! When to act: on a lower figure, and on a pod that waits.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuslice_model::units::Bytes;

use crate::bound_pod::BoundPod;

/// When a pod ends, the scheduler at once binds others by the old figure. A kubelet that had a lower one by then would
/// fail them for good, where with the old one they only wait.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Debounce {
    /// The figure that was last wanted, and since when.
    wanted: Option<(Bytes, Instant)>,
    /// By the pod's UID.
    waiting_since: BTreeMap<String, Instant>,
}

impl Debounce {
    /// A higher figure is due at once, and a lower one when it has held for a while.
    pub fn is_due(&mut self, published: Option<Bytes>, wanted: Bytes, now: Instant) -> bool {
        self.wanted.take_if(|(last, _)| *last != wanted);
        let (_, since) = *self.wanted.get_or_insert((wanted, now));
        published.is_none_or(|published| wanted > published || (wanted < published && now - since >= SETTLE))
    }

    /// For when pods may have been bound unseen.
    pub fn mark_dirty(&mut self) {
        self.wanted = None;
    }

    /// A pod to evict. Its time starts again, in case the eviction is refused.
    pub fn overdue<'a>(&mut self, waiting: &[&'a BoundPod], limit: Duration, now: Instant) -> Option<&'a BoundPod> {
        let since = |bound_pod: &&BoundPod| {
            (bound_pod.uid.clone(), self.waiting_since.get(&bound_pod.uid).copied().unwrap_or(now))
        };
        self.waiting_since = waiting.iter().map(since).collect();
        let bound_pod = waiting
            .iter()
            .find(|bound_pod| bound_pod.replaceable && now - self.waiting_since[&bound_pod.uid] >= limit)?;
        self.waiting_since.remove(&bound_pod.uid);
        Some(bound_pod)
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
        let (mut debounce, at) = (Debounce::default(), clock());
        assert!(debounce.is_due(None, Bytes(5), at(0)));
        assert!(debounce.is_due(Some(Bytes(4)), Bytes(5), at(0)));
        assert!(!debounce.is_due(Some(Bytes(5)), Bytes(5), at(100)));
    }

    #[test]
    fn a_lower_figure_must_hold_still_first() {
        let (mut debounce, at) = (Debounce::default(), clock());
        let due =
            [(4, 0), (3, 1), (3, 2), (3, 3)].map(|(to, time)| debounce.is_due(Some(Bytes(5)), Bytes(to), at(time)));
        assert_eq!(due, [false, false, false, true]);
        debounce.mark_dirty();
        assert!(!debounce.is_due(Some(Bytes(5)), Bytes(3), at(4)));
    }

    #[test]
    fn a_replaceable_pod_is_overdue_after_one_unbroken_wait() {
        let (mut debounce, at, limit) = (Debounce::default(), clock(), Duration::from_secs(10));
        let owned = BoundPod { uid: "owned".into(), replaceable: true, ..BoundPod::default() };
        let bare = BoundPod { uid: "bare".into(), ..BoundPod::default() };
        let mut overdue =
            |waiting: &[&BoundPod], time| debounce.overdue(waiting, limit, at(time)).map(|it| it.uid.clone());
        assert_eq!(overdue(&[&bare, &owned], 0), None);
        assert_eq!(overdue(&[&bare], 5), None);
        assert_eq!(overdue(&[&bare, &owned], 10), None);
        assert_eq!(overdue(&[&bare, &owned], 20).as_deref(), Some("owned"));
        assert_eq!(overdue(&[&bare, &owned], 21), None);
    }
}
