//! The arbiter against a simulated clock.

mod host;
mod program;
mod properties;

use gpuslice_region::swap::{Amounts, Shortage};
use host::Host;
use program::{GIB, MIB, RESIDUE, Share};

use super::{Awaited, News};
use crate::request::Priority::{High, Low, Normal};

const FOR_EVER: u64 = u64::MAX;

fn host_with(card_gib: u64, borrowers: &[u64]) -> Host {
    let mut host = Host::new(1, card_gib);
    for &gib in borrowers {
        host.load(gib, Normal);
    }
    host.run(10_000);
    host
}

fn awaited(host: &Host, waiter: usize) -> Option<Awaited> {
    host.news.iter().rev().find_map(|&(index, news)| match news {
        News::Waiting { awaited, .. } if index == waiter => Some(awaited),
        _ => None,
    })
}

#[test]
fn on_a_card_with_room_a_context_asks_nobody_and_the_whole_card_once() {
    let mut host = Host::new(1, 16);
    host.add(vec![Share::default()], true, Normal);
    host.run(10);
    (host.programs[0].step, host.programs[0].shares[0].goal) = (16 * MIB, 600 * MIB);
    host.until(|host| host.programs[0].is_whole());
    assert_eq!(host.programs[0].report.asks, 0);

    host.programs[0].shares[0].goal = 16 * GIB;
    host.until(|host| host.programs[0].is_whole());
    assert_eq!((host.resident(0), host.programs[0].report.asks), (16 * GIB, 1));
    assert_eq!((host.tenants[0].allocated, host.tenants[0].loan.crowded), (0, false));
}

#[test]
fn a_wake_costs_one_copy_and_no_more_leaves_than_is_needed() {
    let mut host = host_with(24, &[16; 5]);
    for index in [0, 1, 2, 3, 4, 0, 1] {
        let missing = 16 * GIB - host.resident(index);
        let took = host.ask(index);
        assert!(took <= missing / (64 * MIB) + 12, "{index} took {took} ms for {} MiB", missing / MIB);
        host.run(20);
        assert!((0..5).map(|index| host.resident(index)).sum::<u64>() > 23 * GIB + 512 * MIB);
    }
    assert!(host.tenants.iter().all(|tenant| tenant.loan.crowded && !tenant.loan.must_leave));
    let count = |is_it: fn(&News) -> bool| host.news.iter().filter(|(index, news)| *index == 0 && is_it(news)).count();
    assert_eq!(count(|news| matches!(news, News::SwappedIn { bytes, .. } if bytes.0 == 16 * GIB - RESIDUE)), 2);
    assert_eq!(count(|news| matches!(news, News::SwappedOut { .. })), 3);
}

#[test]
fn nothing_is_decided_while_nothing_happens() {
    let mut host = host_with(24, &[16; 3]);
    let wakes = host.wakes;
    host.run(120_000);
    assert_eq!(host.wakes, wakes);
}

#[test]
fn the_lowest_priority_leaves_first_and_then_the_longest_idle() {
    let mut host = Host::new(1, 13);
    let [high, older, newer, low] = [High, Normal, Normal, Low].map(|priority| host.load(3, priority));
    let is_whole = |host: &Host| [high, older, newer, low].map(|index| host.programs[index].is_whole());
    host.load(2, Normal);
    assert_eq!(is_whole(&host), [true, true, true, false]);
    host.load(3, Normal);
    assert_eq!(is_whole(&host), [true, false, true, false]);
}

#[test]
fn slack_and_unheard_frees_are_taken_back_before_anybody_leaves_or_is_refused() {
    let mut host = host_with(16, &[5, 9]);
    host.swap_space = 16 * GIB;
    host.programs[1].shares[0] =
        Share { has: Amounts { total: GIB, resident: GIB, fixed: RESIDUE }, ..Share::default() };
    host.give_back(8 * GIB);
    host.run(10);
    let last = host.load(9, Normal);
    assert_eq!((host.resident(last), host.programs[last].refusal), (9 * GIB, None));
    assert!(host.programs.iter().all(|program| program.report.counters.swap_outs == 0));
}

#[test]
fn two_trainings_that_do_not_fit_together_share_nine_tenths_of_the_card() {
    for gap in [0, 20] {
        let mut host = host_with(17, &[16, 16]);
        host.programs.iter_mut().for_each(|program| (program.work, program.gap) = (FOR_EVER, gap));
        host.run(120_000);
        let alone = 120_000 * 50 / (50 + gap);
        let [first, second] = [0, 1].map(|index| host.programs[index].done * 100 / alone);
        assert!(first + second >= 92 && first.abs_diff(second) < 10, "{first}% and {second}% with gaps of {gap} ms");
    }
}

#[test]
fn a_higher_priority_waits_for_no_turn_and_a_lower_one_gets_a_whole_turn_each_minute() {
    let mut host = Host::new(1, 17);
    let (high, low) = (host.load(16, High), host.load(16, Low));
    host.programs[low].work = FOR_EVER;
    host.run(1000);
    assert!(host.ask(high) < 300);

    (host.programs[high].work, host.programs[low].done) = (FOR_EVER, 0);
    host.run(59_000);
    assert_eq!((host.programs[low].done, awaited(&host, low)), (0, Some(Awaited::Busy(high))));
    host.run(20_000);
    assert!((4000..7000).contains(&host.programs[low].done), "{}", host.programs[low].done);
}

#[test]
fn a_small_one_passes_a_waiter_whose_turn_has_not_come() {
    let mut host = host_with(20, &[2, 16, 16]);
    host.programs[1].work = FOR_EVER;
    host.until(|host| host.programs[1].done > 0);
    host.programs[2].work = FOR_EVER;
    host.run(500);
    assert!(host.ask(0) < 100);
    assert_eq!(host.programs[2].done, 0);
}

#[test]
fn a_stopped_borrower_is_passed_over_and_named_and_leaves_once_it_goes_on() {
    let mut host = host_with(17, &[4, 12, 8, 8]);
    host.programs[2].is_stopped = true;
    host.programs[1].work = 2;
    assert!(host.ask(0) < 2000);
    host.run(5000);
    assert_eq!((host.programs[1].done, awaited(&host, 1)), (0, Some(Awaited::Stuck(2))));
    assert!(host.ask(3) < 300);

    host.programs[2].is_stopped = false;
    assert!(host.until(|host| host.programs[1].done > 0) < 500);
}

#[test]
fn a_waiter_that_is_stopped_does_not_keep_the_card() {
    let mut host = host_with(17, &[16; 3]);
    host.programs[0].work = 2;
    host.tick();
    host.programs[0].is_stopped = true;
    assert!(host.ask(1) < 3000);
    host.programs[1].work = FOR_EVER;
    host.run(300_000);
    assert!(host.programs[1].done > 260_000, "{}", host.programs[1].done);
    host.programs[0].is_stopped = false;
    assert!(host.until(|host| host.programs[0].done > 0) < 40_000);
}

#[test]
fn what_could_not_run_again_or_not_be_swapped_is_refused_by_name() {
    let mut host = host_with(16, &[10]);
    let fixed = host.add(vec![Share { goal: 10 * GIB, ..Share::default() }], false, Normal);
    host.until(|host| host.programs[fixed].is_whole());
    assert_eq!((host.resident(fixed), host.programs[fixed].refusal), (6 * GIB - 256 * MIB, Some(Shortage::Card)));
    assert!(host.programs[0].is_whole());

    host.swap_space = 14 * GIB;
    let last = host.load(8, Normal);
    assert_eq!((host.resident(last), host.programs[last].refusal), (4 * GIB - 256 * MIB, Some(Shortage::SwapSpace)));
    assert!(host.ask(0) < 300);
}

#[test]
fn a_new_guarantee_waits_for_no_turn() {
    let mut host = host_with(24, &[10, 10]);
    host.programs.iter_mut().for_each(|program| program.work = FOR_EVER);
    host.guarantee(0, 12);
    assert!(host.until(|host| host.touched(0) == 0) < 300);
    for _ in 0..10_000 {
        host.tick();
        assert_eq!(host.touched(0), 0);
    }
    assert!(host.programs.iter().all(|program| program.done > 5000));
}

#[test]
fn a_claim_to_the_whole_card_counts_only_for_what_was_lent() {
    let mut host = host_with(16, &[1]);
    (host.programs[0].lie, host.programs[0].has_rung) = (Some(Amounts::all(16 * GIB)), true);
    host.run(10);
    let honest = host.load(7, Normal);
    assert_eq!((host.resident(honest), host.programs[honest].refusal), (7 * GIB, None));
}

#[test]
fn nor_does_a_new_arbiter_lend_it_the_whole_card() {
    let mut host = host_with(16, &[1, 7]);
    host.programs[0].lie = Some(Amounts::all(16 * GIB));
    host.restart();
    host.run(1000);
    assert!(host.tenants[0].loan.gpus[0].allowance.resident <= 9 * GIB, "{host}");
    assert!(host.programs[1].is_whole() && host.ask(1) < 10);
}

#[test]
fn a_new_arbiter_believes_what_was_taken_before_a_loan_fell() {
    let mut host = host_with(16, &[8, 7]);
    host.tenants[0].loan.gpus[0].allowance = Amounts { total: GIB, resident: GIB, fixed: RESIDUE };
    host.restart();
    host.run(10);
    assert_eq!(host.tenants[0].loan.gpus[0].allowance, host.programs[0].shares[0].has);
}

#[test]
fn memory_that_can_no_longer_move_has_a_neighbour_refused_and_not_kept_waiting() {
    let mut host = host_with(16, &[10]);
    (host.programs[0].shares[0].has.fixed, host.programs[0].has_rung) = (10 * GIB, true);
    host.run(200);
    let late = host.load(10, Normal);
    assert_eq!((host.resident(late), host.programs[late].refusal), (6 * GIB - 256 * MIB, Some(Shortage::Card)));
}

#[test]
fn memory_that_seems_unable_to_move_for_a_moment_is_not_lent_as_such() {
    let mut host = host_with(16, &[10]);
    let before = host.tenants[0].loan;
    (host.programs[0].lie, host.programs[0].has_rung) = (Some(Amounts::all(10 * GIB)), true);
    host.tick();
    host.programs[0].lie = None;
    host.run(1000);
    assert_eq!(host.tenants[0].loan, before);
}

#[test]
fn a_stopped_borrower_that_is_told_to_leave_loses_its_slack() {
    let mut host = host_with(24, &[1, 10, 10]);
    (host.programs[0].is_stopped, host.tenants[0].loan.gpus[0].allowance.total) = (true, 8 * GIB);
    host.guarantee(0, 4);
    host.run(3000);
    assert!(host.tenants[0].loan.must_leave);
    assert_eq!(host.tenants[0].loan.gpus[0].allowance.total, GIB);
}

#[test]
fn when_the_driver_refuses_more_room_is_made_and_failing_that_the_waiter_says_why() {
    let mut host = host_with(16, &[6, 6, 6]);
    host.suspend(0, true);
    host.until(|host| host.resident(0) == RESIDUE);
    host.suspend(0, false);
    host.intrude(3 * GIB, false);
    assert!(host.ask(0) < 5000);

    host.suspend(0, true);
    host.until(|host| host.resident(0) == RESIDUE);
    host.suspend(0, false);
    host.intrude(6 * GIB, true);
    host.programs[0].work = 2;
    host.run(60_000);
    assert_eq!(host.programs[0].work, 0);

    let mut host = host_with(16, &[12]);
    host.suspend(0, true);
    host.until(|host| host.resident(0) == RESIDUE);
    host.intrude(8 * GIB, true);
    host.suspend(0, false);
    host.programs[0].work = 2;
    host.run(5000);
    assert_eq!((host.programs[0].done, awaited(&host, 0)), (0, Some(Awaited::Outsiders)));
}

#[test]
fn swap_space_is_given_back_when_it_is_not_wanted() {
    let mut host = host_with(16, &[4]);
    host.suspend(0, true);
    host.until(|host| host.resident(0) == RESIDUE);
    assert_eq!(host.tenants[0].loan.space, 4 * GIB);
    host.suspend(0, false);
    host.ask(0);
    host.run(2000);
    assert_eq!((host.tenants[0].allocated, host.tenants[0].loan.space), (0, 0));
}

#[test]
fn two_that_grow_past_the_card_at_once_both_get_there() {
    for (races, step) in [(false, 256), (true, 256), (false, 700), (true, 40)] {
        let mut host = Host::new(1, 10);
        host.races = races;
        for _ in 0..2 {
            let index = host.add(vec![Share { goal: 8 * GIB, ..Share::default() }], true, Normal);
            host.programs[index].step = step * MIB;
        }
        let took = host.until(|host| host.programs.iter().all(|program| program.shares[0].has.total == 8 * GIB));
        assert!(took < 10_000, "{took} ms in steps of {step} MiB");
    }
}

#[test]
fn swap_space_that_is_being_given_back_is_promised_to_nobody_until_it_is_gone() {
    let mut host = host_with(16, &[1]);
    host.swap_space = 8 * GIB;
    let late = host.add(vec![Share { goal: 4 * GIB, ..Share::default() }], true, Normal);
    while !host.programs[late].is_whole() {
        // A process keeps its chunks locked.
        (host.tenants[0].allocated, host.tenants[0].cut_to) = (6 * GIB, Some(0));
        host.tick();
        assert_eq!(host.tenants[0].loan.space, 0);
    }
    assert_eq!((host.resident(late), host.programs[late].refusal), (2 * GIB - 256 * MIB, Some(Shortage::SwapSpace)));
}
