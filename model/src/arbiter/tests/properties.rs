//! What holds for any slices on any cards, whoever is stopped and however often the arbiter starts again.

use proptest::prelude::*;

use super::host::Host;
use super::program::{GIB, MIB, Program, Share};
use crate::request::Priority;

const CARDS: u8 = 3;
const CARD_GIB: u64 = 12;

#[derive(Debug, Clone)]
enum Step {
    Run(u64),
    Work(usize, u64),
    Grow(usize, u64),
    Stop(usize, bool),
    Suspend(usize, bool),
    Restart,
}

fn slices() -> impl Strategy<Value = Vec<(Vec<Share>, bool, Priority)>> {
    let cards = prop::sample::subsequence((0..CARDS.into()).collect::<Vec<usize>>(), 1..=2).prop_shuffle();
    let priority = prop::sample::select(vec![Priority::Low, Priority::Normal, Priority::Normal, Priority::High]);
    let slice = (cards, 64..8000u64, prop::bool::weighted(0.25), prop::bool::weighted(0.85), priority);
    let slice = slice.prop_map(|(cards, mib, reserves, swaps, priority)| {
        let reserve = if reserves && swaps { 512 * MIB } else { 0 };
        let share =
            |card| Share { card, reserve, goal: if swaps { mib * MIB } else { mib * MIB / 4 }, ..Share::default() };
        (cards.into_iter().map(share).collect(), swaps, priority)
    });
    prop::collection::vec(slice, 2..8)
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => (2..1500u64).prop_map(Step::Run),
        3 => (0..8usize, 2..3000u64).prop_map(|(index, ms)| Step::Work(index, ms)),
        1 => (0..8usize, 1..4000u64).prop_map(|(index, mib)| Step::Grow(index, mib * MIB)),
        1 => (0..8usize, any::<bool>()).prop_map(|(index, is)| Step::Stop(index, is)),
        1 => (0..8usize, any::<bool>()).prop_map(|(index, is)| Step::Suspend(index, is)),
        1 => Just(Step::Restart),
    ];
    prop::collection::vec(step, 0..40)
}

fn tick(host: &mut Host) {
    host.tick();
    assert!((0..CARDS.into()).all(|card| host.touched(card) == 0), "a guarantee is touched: {host}");
    assert!(host.programs.iter().all(|program| !program.report.driver_refuses), "a card is overfilled: {host}");
    assert!(host.tenants.iter().all(|tenant| tenant.loan.space <= tenant.allocated));
}

#[track_caller]
fn run_until(host: &mut Host, most_ms: u64, is_done: impl Fn(&Program) -> bool) {
    let end = host.now_ms + most_ms;
    while !host.programs.iter().all(&is_done) {
        tick(host);
        assert!(host.now_ms < end, "one starves: {host}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {  cases: 32, failure_persistence: None, max_shrink_time: 10_000, ..ProptestConfig::default() })]

    #[test]
    fn no_card_is_overfilled_no_guarantee_is_touched_and_nobody_starves(
        slices in slices(), steps in steps(), races: bool, guaranteed in 0..3u64, swap_gib in 8..80u64,
    ) {
        let mut host = Host::new(CARDS, CARD_GIB);
        (host.races, host.swap_space) = (races, swap_gib * GIB);
        (0..CARDS).for_each(|card| host.guarantee(card, guaranteed));
        let count = slices.len();
        for (shares, swaps, priority) in slices {
            host.add(shares, swaps, priority);
        }
        for step in steps {
            match step {
                Step::Run(ms) => (0..ms / 2).for_each(|_| tick(&mut host)),
                Step::Work(index, ms) => host.programs[index % count].work += ms,
                Step::Grow(index, bytes) => {
                    let share = &mut host.programs[index % count].shares[0];
                    share.goal = (share.goal + bytes).min(CARD_GIB * GIB);
                }
                Step::Stop(index, is) => host.programs[index % count].is_stopped = is,
                Step::Suspend(index, is) => host.suspend(index % count, is && host.programs[index % count].swaps),
                Step::Restart => host.restart(),
            }
        }

        // Each ends its work, and has all its memory or is refused it.
        for index in 0..count {
            host.suspend(index, false);
            host.programs[index].is_stopped = false;
        }
        run_until(&mut host, 200_000, |program| program.work == 0 && program.shares.iter().all(|it| it.has.total >= it.goal));
        // With all at work for ever, each gets all that it was granted, on all its cards at once.
        host.programs.iter_mut().for_each(|program| (program.work, program.done) = (u64::MAX, 0));
        run_until(&mut host, 100_000, |program| program.done > 0);
    }
}
