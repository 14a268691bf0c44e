//! From the records of all slices to each container's policy. Limits, windows and time slices depend on the neighbours.

use std::collections::BTreeMap;

use gpuslice_region::{GpuPolicy, Policy, Window};

use crate::lending::Lenders;
use crate::slice::{Member, Slice, lesser};
use crate::time_slices::{Weighting, time_slices};
use crate::units::{Percent, Uuid};
use crate::unreserved::Limits;

/// A slice's place in one card's time.
#[derive(Debug, Clone, Copy)]
struct TimeShare {
    window_start: u8,
    time_slice_us: Option<u32>,
    has_neighbours: bool,
    neighbours_percent: Option<u8>,
}

/// Each container that uses a slice, with its policy. `slices` is in order of arrival.
pub fn policies(slices: &[Slice]) -> Vec<(&Slice, &Member, Policy)> {
    let (turns, limits, lenders) = (turns(slices), Limits::new(slices), Lenders::new(slices));
    let mut policies = Vec::new();
    for (index, slice) in slices.iter().enumerate() {
        for member in slice.tenants() {
            let gpus = slice.gpus.iter().enumerate().map(|(position, gpu)| {
                let (turn, (memory, compute)) = (turns[&(gpu.uuid, index)], slice.limits_of(member, position));
                let compute = compute.filter(|_| turn.has_neighbours || !slice.cap_only_when_shared);
                GpuPolicy {
                    uuid: gpu.uuid.0,
                    nvml_index: gpu.nvml_index.0,
                    memory_limit: lesser(memory, limits.in_force(slice, position)).map(|limit| limit.0),
                    window: compute.map(|cap| Window { start_percent: turn.window_start, length_percent: cap.0 }),
                    neighbours_percent: turn.neighbours_percent,
                    time_slice_us: turn.time_slice_us,
                    lending: lenders.of(slice, position),
                }
            });
            let policy = Policy {
                gpus: gpus.collect(),
                ..slice.settings.clone().unwrap_or_default().policy(member.log_level, member.log_file.as_deref())
            };
            policies.push((slice, member, policy));
        }
    }
    policies
}

/// By card, and by the slice's index.
fn turns(slices: &[Slice]) -> BTreeMap<(Uuid, usize), TimeShare> {
    let mut cards = BTreeMap::<Uuid, Vec<(usize, Option<Percent>)>>::new();
    for (index, slice) in slices.iter().enumerate() {
        for (position, gpu) in slice.gpus.iter().enumerate() {
            let widest_own = || slice.tenants().filter_map(|member| slice.limits_of(member, position).1).max();
            cards.entry(gpu.uuid).or_default().push((index, gpu.compute.or_else(widest_own)));
        }
    }
    let mut turns = BTreeMap::new();
    for (card, here) in cards {
        let caps: Vec<u8> = here.iter().map(|(_, cap)| cap.map_or(0, |cap| cap.0)).collect();
        let weightings: Vec<Weighting> = here.iter().map(|&(index, _)| weighting(&slices[index])).collect();
        let places = window_starts(&caps).into_iter().zip(time_slices(&weightings));
        let has_neighbours = here.len() > 1;
        let all_caps = caps.iter().try_fold(0u8, |sum, &cap| sum.checked_add(cap).filter(|&sum| cap > 0 && sum <= 100));
        // A container with no cap of its own can fill the card, whatever the caps of the others in its pod.
        let all_caps = all_caps.filter(|_| here.iter().all(|&(index, _)| is_capped_throughout(&slices[index], card)));
        for (&(index, cap), (window_start, time_slice_us)) in here.iter().zip(places) {
            let neighbours_percent = all_caps.zip(cap).map(|(all, own)| all - own.0).filter(|_| has_neighbours);
            turns.insert((card, index), TimeShare { window_start, time_slice_us, has_neighbours, neighbours_percent });
        }
    }
    turns
}

fn is_capped_throughout(slice: &Slice, card: Uuid) -> bool {
    let position = slice.gpus.iter().position(|gpu| gpu.uuid == card);
    position.is_some_and(|position| slice.tenants().all(|member| slice.limits_of(member, position).1.is_some()))
}

/// Windows lie end to end. When they add up to more than the period, they move closer and all overlap alike.
fn window_starts(caps: &[u8]) -> Vec<u8> {
    let span = caps.iter().map(|&cap| u64::from(cap)).sum::<u64>().max(100);
    let starts = caps.iter().scan(0, |before, &cap| {
        let start = *before * 100 / span;
        *before += u64::from(cap);
        Some((start % 100) as u8)
    });
    starts.collect()
}

/// A slice has one turn, so a pod's weight and priority drop only when all its containers ask for less.
fn weighting(slice: &Slice) -> Weighting {
    let weight = slice.tenants().map(|member| member.own_limits.weight.unwrap_or(slice.weight)).max();
    let priority = slice.tenants().map(|member| member.own_limits.priority.unwrap_or(slice.priority)).max();
    Weighting {
        weight: weight.map_or(slice.weight, |weight| weight.min(slice.weight)),
        priority: priority.map_or(slice.priority, |priority| priority.min(slice.priority)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::slice;
    use crate::units::Bytes;

    fn capped(card: u8, cap: u8) -> Slice {
        let mut slice = slice(card, 4);
        slice.gpus[0].compute = Some(Percent(cap));
        slice
    }

    fn gpu_policies(slices: &[Slice]) -> Vec<GpuPolicy> {
        policies(slices).into_iter().map(|(_, _, policy)| policy.gpus[0]).collect()
    }

    fn windows(slices: &[Slice]) -> Vec<Option<(u8, u8)>> {
        gpu_policies(slices).iter().map(|gpu| gpu.window.map(|w| (w.start_percent, w.length_percent))).collect()
    }

    #[test]
    fn each_card_packs_its_own_windows_and_skips_uncapped_slices() {
        let slices = [capped(0, 20), capped(1, 60), slice(0, 4), capped(0, 30)];
        assert_eq!(windows(&slices), [Some((0, 20)), Some((0, 60)), None, Some((20, 30))]);
    }

    #[test]
    fn caps_past_the_whole_card_are_spread_evenly() {
        assert_eq!(window_starts(&[50, 50, 50, 50]), [0, 25, 50, 75]);
    }

    #[test]
    fn hamis_default_cap_waits_for_a_neighbour() {
        let polite = Slice { cap_only_when_shared: true, ..capped(0, 30) };
        assert_eq!(windows(&[polite.clone(), slice(1, 4)]), [None, None]);
        assert_eq!(windows(&[polite, slice(0, 4)]), [Some((0, 30)), None]);
    }

    #[test]
    fn a_slice_learns_its_neighbours_caps_only_if_they_bound_the_card() {
        let told = |slices: &[Slice]| gpu_policies(slices)[0].neighbours_percent;
        assert_eq!(told(&[capped(0, 20), capped(0, 30), capped(0, 50)]), Some(80));
        assert_eq!(told(&[capped(0, 20), capped(0, 30), slice(0, 4)]), None);
        assert_eq!(told(&[capped(0, 60), capped(0, 60)]), None);
        assert_eq!(told(&[capped(0, 60)]), None);
    }

    #[test]
    fn a_pod_with_one_uncapped_container_does_not_count_as_capped() {
        let mut pod = slice(0, 4);
        pod.members[0].own_limits.gpus = vec![(None, Some(Percent(10)))];
        assert_eq!(gpu_policies(&[capped(0, 20), pod.clone()])[0].neighbours_percent, Some(10));
        pod.members.extend(slice(0, 4).members);
        assert_eq!(gpu_policies(&[capped(0, 20), pod])[0].neighbours_percent, None);
    }

    #[test]
    fn a_heavier_slice_gets_a_longer_turn() {
        let turns = gpu_policies(&[Slice { weight: 300, ..slice(0, 4) }, slice(0, 4)]);
        assert!(turns[0].time_slice_us > turns[1].time_slice_us);
    }

    #[test]
    fn a_containers_own_limits_only_lower_the_slices() {
        let mut slice = capped(0, 50);
        slice.members[0].own_limits.gpus = vec![(Some(Bytes::gib(9)), Some(Percent(10)))];
        let policy = gpu_policies(&[slice])[0];
        assert_eq!((policy.memory_limit, policy.window.unwrap().length_percent), (Some(4 << 30), 10));
    }

    proptest! {
        #[test]
        fn windows_never_overlap_while_the_caps_fit(caps in prop::collection::vec(1u8..25, 1..5)) {
            let mut taken = [false; 100];
            for (start, cap) in window_starts(&caps).into_iter().zip(caps) {
                for moment in start..start + cap {
                    prop_assert!(!std::mem::replace(&mut taken[usize::from(moment)], true));
                }
            }
        }
    }
}
