//! The meter and the pacer together, against a simulated clock and a model of the card.

use alloc::vec::Vec;
use core::ops::Range;

use super::meter::{Meter, Owner, Sample};
use super::pacer::{Pacer, Span};

const MS: u64 = 1_000_000;
const SECOND: u64 = 1000 * MS;
const TICK: u64 = MS / 10;
const TURN: u64 = 2 * MS;
const SAMPLE: u64 = 200 * MS;
/// What the controls take on a card.
const CLOSING: u64 = 6 * TICK;
const OPENING: u64 = 4 * TICK;

#[derive(Clone, Copy, PartialEq)]
enum Samples {
    Matched,
    HostPids,
    Failing,
}

#[derive(Clone)]
struct Tenant {
    cap: u8,
    start: u8,
    /// It asks for `work` on the card, waits for it, and then spends `rest` on the CPU.
    work: u64,
    rest: u64,
    samples: Samples,
    /// The gate's thread runs only in the first half of each 100 ms.
    half_a_cpu: bool,
    meter: Meter,
    pacer: Pacer,
    open: bool,
    /// A control on its way: when it takes effect.
    changes_at: Option<u64>,
    wakes_at: u64,
    reads_at: u64,
    left: u64,
    rests_until: u64,
    done: u64,
    closings: u32,
}

fn busy(cap: u8, start: u8) -> Tenant {
    let mut meter = Meter::default();
    meter.resume(f64::from(cap) / 100.0, SECOND);
    Tenant {
        cap,
        start,
        work: 40 * MS,
        rest: 0,
        samples: Samples::Matched,
        half_a_cpu: false,
        meter,
        pacer: Pacer::default(),
        open: true,
        changes_at: None,
        wakes_at: 0,
        reads_at: 0,
        left: 0,
        rests_until: 0,
        done: 0,
        closings: 0,
    }
}

/// Busy for `percent` of the time when nothing holds it back.
fn partly_busy(percent: u64, cap: u8) -> Tenant {
    Tenant { work: percent * TICK, rest: (100 - percent) * TICK, ..busy(cap, 0) }
}

impl Tenant {
    fn run_gate(&mut self, me: usize, now: u64, neighbours: Option<f64>, history: &[(u64, f64, Option<usize>)]) {
        if self.changes_at.take_if(|&mut at| at <= now).is_some() {
            self.pacer.count(now, self.open);
            self.open = !self.open;
        }
        if self.changes_at.is_some() || now < self.wakes_at || self.half_a_cpu && now % (100 * MS) >= 50 * MS {
            return;
        }
        self.meter.set_cap(f64::from(self.cap) / 100.0);
        if now >= self.reads_at {
            self.reads_at = now + self.meter.reading_interval_ns();
            let owner = |holder| match self.samples {
                Samples::HostPids => Owner::Unknown,
                _ if holder == Some(me) => Owner::ThisSlice,
                _ => Owner::NotThisSlice,
            };
            let ring = history[history.len().saturating_sub(72)..].iter();
            let ring: Vec<_> = ring.map(|&(time, busy, holder)| Sample { time, busy, owner: owner(holder) }).collect();
            if self.samples == Samples::Failing { self.meter.fail() } else { self.meter.read(&ring, neighbours, now) }
        }
        self.pacer.count(now, self.open);
        let plan = self.pacer.plan(Span::new(self.start, self.meter.opening(now)));
        self.wakes_at = plan.until.unwrap_or(u64::MAX).min(self.reads_at);
        if plan.open != self.open {
            self.changes_at = Some(now + if plan.open { OPENING } else { CLOSING });
            self.closings += u32::from(!plan.open);
        }
    }

    fn wants_card(&self, now: u64) -> bool {
        self.open && self.work > 0 && now >= self.rests_until
    }

    fn work(&mut self, now: u64) {
        self.left = if self.left == 0 { self.work } else { self.left } - TICK;
        self.done += TICK;
        if self.left == 0 {
            self.rests_until = now + TICK + self.rest;
        }
    }
}

struct Card {
    tenants: Vec<Tenant>,
    now: u64,
    history: Vec<(u64, f64, Option<usize>)>,
    /// The context that is on the card. It stays there while idle, until another has work or its gate closes.
    holder: Option<usize>,
    turn_ends: u64,
    busy: u64,
}

impl Card {
    fn new(tenants: impl IntoIterator<Item = Tenant>) -> Self {
        let history = alloc::vec![(SECOND, 0.0, None)];
        Self { tenants: tenants.into_iter().collect(), now: SECOND, history, holder: None, turn_ends: 0, busy: 0 }
    }

    /// Runs for some seconds, and gives each tenant's share of them in percent.
    fn run(&mut self, seconds: f64) -> Vec<f64> {
        self.tenants.iter_mut().for_each(|tenant| (tenant.done, tenant.closings) = (0, 0));
        let start = self.now;
        while ((self.now - start) as f64) < seconds * 1e9 {
            self.tick();
        }
        self.tenants.iter().map(|tenant| tenant.done as f64 / (seconds * 1e7)).collect()
    }

    fn tick(&mut self) {
        let (now, count) = (self.now, self.tenants.len());
        let caps = self.tenants.iter().map(|tenant| f64::from(tenant.cap)).sum::<f64>();
        for (me, tenant) in self.tenants.iter_mut().enumerate() {
            let neighbours = (count > 1 && caps <= 100.0).then(|| (caps - f64::from(tenant.cap)) / 100.0);
            tenant.run_gate(me, now, neighbours, &self.history);
        }
        self.holder = self.holder.filter(|&holder| self.tenants[holder].open);
        let goes_on = self.holder.filter(|&holder| self.tenants[holder].wants_card(now) && now < self.turn_ends);
        let mut in_turn = (1..=count).map(|step| (self.holder.unwrap_or(0) + step) % count);
        if let Some(running) = goes_on.or_else(|| in_turn.find(|&next| self.tenants[next].wants_card(now))) {
            if goes_on.is_none() {
                // Uneven, as on a card, so that turns do not keep step with the samples.
                self.turn_ends = now + TURN + (now / TICK).wrapping_mul(0x9e37_79b9_7f4a_7c15) % 7 * TICK;
            }
            self.holder = Some(running);
            self.tenants[running].work(now);
            self.busy += TICK;
        }
        self.now += TICK;
        if self.now.is_multiple_of(SAMPLE) {
            self.history.push((self.now, core::mem::take(&mut self.busy) as f64 / SAMPLE as f64, self.holder));
        }
    }
}

fn settled(tenants: impl IntoIterator<Item = Tenant>, warm_up: f64, seconds: f64) -> Vec<f64> {
    let mut card = Card::new(tenants);
    card.run(warm_up);
    card.run(seconds)
}

#[track_caller]
fn assert_near(shares: &[f64], wanted: &[f64], points: f64) {
    let near = shares.iter().zip(wanted).all(|(share, wanted)| (share - wanted).abs() <= points);
    assert!(near && shares.len() == wanted.len(), "got {shares:.1?}, wanted {wanted:?} within {points}");
}

#[track_caller]
fn assert_within(share: f64, wanted: Range<f64>) {
    assert!(wanted.contains(&share), "got {share:.1}, wanted {wanted:?}");
}

#[test]
fn every_cap_holds_a_busy_tenant() {
    for cap in [1, 2, 10, 25, 50, 75, 90, 99] {
        assert_near(&settled([busy(cap, 90)], 1.5, 10.0), &[cap.into()], 0.7);
    }
}

#[test]
fn a_tenant_below_its_cap_never_meets_the_gate() {
    for (percent, cap) in [(15, 50), (45, 50), (1, 2)] {
        let mut card = Card::new([partly_busy(percent, cap)]);
        card.run(30.0);
        assert_eq!(card.tenants[0].closings, 0, "{percent}% under {cap}");
    }
}

#[test]
fn a_tenant_that_only_partly_fills_its_window_still_gets_its_cap() {
    for (percent, cap) in [(63, 50), (53, 50), (40, 25)] {
        assert_near(&settled([partly_busy(percent, cap)], 10.0, 20.0), &[cap.into()], 1.5);
    }
}

#[test]
fn a_light_tenant_beside_a_busy_one_keeps_its_rate() {
    let free = settled([partly_busy(15, 100), busy(100, 0)], 1.0, 120.0)[0];
    assert_within(settled([partly_busy(15, 50), busy(100, 0)], 1.0, 120.0)[0] / free, 0.95..1.01);
}

#[test]
fn a_light_tenant_beside_capped_busy_ones_is_left_open() {
    let mut card = Card::new([partly_busy(5, 40), busy(30, 40), busy(30, 70)]);
    card.run(50.0);
    assert_eq!(card.tenants[0].closings, 0);
}

#[test]
fn busy_neighbours_each_get_their_cap() {
    assert_near(&settled([busy(20, 0), busy(30, 20), busy(50, 50)], 7.0, 20.0), &[20.0, 30.0, 50.0], 1.0);
    assert_near(&settled([busy(30, 0), busy(70, 30)], 7.0, 20.0), &[30.0, 70.0], 1.0);
    assert_near(&settled([busy(20, 0), busy(30, 20)], 7.0, 20.0), &[20.0, 30.0], 1.0);
    assert_near(&settled((0..12).map(|n| busy(8, n * 8)), 7.0, 20.0), &[8.0; 12], 2.0);
}

#[test]
fn trials_cost_busy_neighbours_little_in_the_long_run() {
    assert_near(&settled([busy(20, 0), busy(30, 20), busy(50, 50)], 7.0, 300.0), &[20.0, 30.0, 50.0], 1.5);
}

#[test]
fn bursts_after_rests_average_no_more_than_the_cap() {
    for (work, rest) in [(1000, 1000), (700, 2500), (3000, 4000)] {
        let tenant = Tenant { work: work * MS, rest: rest * MS, ..busy(10, 0) };
        assert_within(settled([tenant], 10.0, 200.0)[0], 5.0..11.0);
    }
}

#[test]
fn a_tenant_that_turns_light_is_let_go() {
    for neighbours in [0, 1] {
        let mut card = Card::new([busy(25, 0), busy(100, 0)].into_iter().take(1 + neighbours));
        card.run(10.0);
        (card.tenants[0].work, card.tenants[0].rest) = (MS / 2, 20 * MS);
        card.run(12.0);
        card.run(5.0);
        assert_eq!(card.tenants[0].closings, 0, "with {neighbours} neighbours");
    }
}

#[test]
fn the_cap_holds_without_samples_and_with_host_pids() {
    for samples in [Samples::Failing, Samples::HostPids] {
        assert_near(&settled([Tenant { samples, ..busy(25, 0) }], 1.5, 10.0), &[25.0], 0.7);
        assert_within(settled([Tenant { samples, ..busy(25, 0) }, busy(100, 0)], 1.5, 100.0)[0], 10.0..25.5);
    }
}

#[test]
fn samples_that_stop_coming_end_in_the_fixed_window() {
    let mut meter = Meter::default();
    meter.resume(0.25, SECOND);
    assert_eq!((meter.opening(2 * SECOND), meter.opening(4 * SECOND)), (1.0, 0.25));
}

#[test]
fn half_a_cpu_gains_no_time() {
    for cap in [10, 25, 50] {
        let share = settled([Tenant { half_a_cpu: true, ..busy(cap, 0) }], 3.0, 30.0)[0];
        assert_within(share, f64::from(cap) * 0.6..f64::from(cap) + 0.7);
    }
}

#[test]
fn a_changed_cap_applies_within_a_period() {
    let mut card = Card::new([busy(100, 0)]);
    card.run(2.0);
    for cap in [25, 75, 10, 100] {
        (card.tenants[0].cap, card.tenants[0].wakes_at) = (cap, 0);
        card.run(0.1236);
        assert_near(&card.run(4.0 * 0.1236), &[cap.into()], 1.5);
    }
}
