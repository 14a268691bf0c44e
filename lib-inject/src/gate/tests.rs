//! The meter, the prober and the pacer together, against a simulated clock and a model of the card.

use alloc::vec::Vec;
use core::ops::Range;

use super::meter::{Meter, MeterInput, Sample, State};
use super::pacer::{Pacer, Span};
use super::prober::Prober;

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
    /// They seem to be of the slice's own namespace, and never match.
    Foreign,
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
    prober: Prober,
    span: Span,
    wanted_ns: u64,
    open: bool,
    /// A control on its way: when it takes effect.
    changes_at: Option<u64>,
    wakes_at: u64,
    reads_at: u64,
    left: u64,
    rests_until: u64,
    done: u64,
    closings: u32,
    probes: u32,
}

fn busy(cap: u8, start: u8) -> Tenant {
    Tenant {
        cap,
        start,
        work: 40 * MS,
        rest: 0,
        samples: Samples::Matched,
        half_a_cpu: false,
        meter: Meter::from_words(f64::from(cap) / 100.0, Default::default()),
        pacer: Pacer::default(),
        prober: Prober::default(),
        span: Span::default(),
        wanted_ns: 0,
        open: true,
        changes_at: None,
        wakes_at: 0,
        reads_at: 0,
        left: 0,
        rests_until: 0,
        done: 0,
        closings: 0,
        probes: 0,
    }
}

/// Busy for `percent` of the time when nothing holds it back.
fn partly_busy(percent: u64, cap: u8) -> Tenant {
    Tenant { work: percent * TICK, rest: (100 - percent) * TICK, ..busy(cap, 0) }
}

impl Tenant {
    fn run_gate(&mut self, me: usize, now: u64, neighbours: Option<f64>, history: &[(u64, f64, Option<usize>)]) {
        if self.changes_at.take_if(|&mut at| at <= now).is_some() {
            self.pacer.count(now, self.open.into());
            self.open = !self.open;
            if !self.open {
                let has_work = self.has_work(now);
                self.prober.window_ended(|| has_work);
            }
        }
        if self.changes_at.is_some() || now < self.wakes_at || self.half_a_cpu && now % (100 * MS) >= 50 * MS {
            return;
        }
        if let Some(probe) = self.prober.take(now) {
            self.probes += u32::from(!probe.is_assumed);
            // Work that comes while the channels are being closed shows too.
            if probe.is_assumed || self.has_work(now) || self.has_work(now + 3 * TICK) {
                self.wanted_ns += self.span.part_of(probe.to - probe.from);
            }
        }
        if self.cap < 100 && (now >= self.reads_at || self.meter.is_running_out(self.wanted_ns, now)) {
            self.reads_at = now + self.meter.reading_interval_ns();
            let ring = history[history.len().saturating_sub(72)..].iter().filter(|_| self.samples != Samples::Failing);
            let is_ours = |holder| self.samples == Samples::Matched && holder == Some(me);
            let samples: Vec<_> =
                ring.map(|&(time, busy, holder)| Sample { time, busy, is_ours: is_ours(holder) }).collect();
            let members = (self.samples != Samples::HostPids).then_some(1);
            self.meter.read(&MeterInput { now, samples: &samples, members, wanted_ns: self.wanted_ns, neighbours });
            self.meter = Meter::from_words(f64::from(self.cap) / 100.0, self.meter.to_words());
        }
        self.pacer.count(now, self.open.into());
        self.span = Span::new(self.start, self.meter.opening());
        let phase = self.pacer.phase(self.span);
        let probe = self.prober.schedule(self.span, self.meter.periods_per_probe(), now);
        self.wakes_at = phase.until.into_iter().chain(probe).fold(self.reads_at, u64::min);
        if phase.open != self.open {
            self.changes_at = Some(now + if phase.open { OPENING } else { CLOSING });
            self.closings += u32::from(!phase.open);
        }
    }

    fn set_cap(&mut self, cap: u8, now: u64) {
        self.meter = self.meter.with_cap(f64::from(cap) / 100.0, self.wanted_ns, now);
        (self.cap, self.wakes_at, self.reads_at) = (cap, 0, now + self.meter.reading_interval_ns());
    }

    fn has_work(&self, now: u64) -> bool {
        self.work > 0 && now >= self.rests_until
    }

    fn wants_card(&self, now: u64) -> bool {
        self.open && self.has_work(now)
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
        self.tenants.iter_mut().for_each(|tenant| (tenant.done, tenant.closings, tenant.probes) = (0, 0, 0));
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
        assert_eq!((card.tenants[0].closings, card.tenants[0].probes), (0, 0), "{percent}% under {cap}");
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
fn busy_neighbours_keep_their_caps_in_the_long_run() {
    assert_near(&settled([busy(20, 0), busy(30, 20), busy(50, 50)], 7.0, 300.0), &[20.0, 30.0, 50.0], 1.0);
}

#[test]
fn bursts_after_rests_average_no_more_than_the_cap() {
    for (work, rest) in
        [(1000, 1000), (700, 2500), (3000, 4000), (500, 2500), (300, 700), (200, 1000), (10, 20), (2000, 13_000)]
    {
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
fn the_cap_holds_whatever_is_wrong_with_the_samples() {
    for samples in [Samples::Failing, Samples::HostPids, Samples::Foreign] {
        assert_near(&settled([Tenant { samples, ..busy(25, 0) }], 1.5, 10.0), &[25.0], 0.7);
        assert_within(settled([Tenant { samples, ..busy(25, 0) }, busy(100, 0)], 1.5, 100.0)[0], 10.0..25.5);
    }
}

#[test]
fn samples_that_stop_coming_are_not_believed() {
    let (mut meter, samples) = (busy(25, 0).meter, [Sample { time: SECOND, busy: 0.0, is_ours: true }]);
    let states = [1, 2, 3].map(|second| {
        let (now, wanted_ns) = (second * SECOND, second * SECOND);
        meter.read(&MeterInput { now, samples: &samples, members: Some(1), wanted_ns, neighbours: None });
        meter.state
    });
    assert_eq!((states, meter.opening()), ([State::Free, State::Watched, State::Gated], 0.25));
}

#[test]
fn a_light_tenant_with_a_small_cap_is_not_held_back_by_what_a_neighbour_does() {
    for samples in [Samples::Matched, Samples::HostPids, Samples::Foreign, Samples::Failing] {
        for neighbour in [25, 50, 100] {
            let light = Tenant { work: 4 * TICK, rest: 20 * MS, samples, ..busy(10, 0) };
            let mut card = Card::new([light, busy(neighbour, 10)]);
            card.run(120.0);
            assert_eq!(card.tenants[0].closings, 0, "beside a cap of {neighbour}");
        }
    }
}

#[test]
fn beside_neighbours_with_no_cap_a_busy_tenant_gets_its_cap_or_its_even_share() {
    for (cap, neighbours, wanted) in [(10, 1, 10.0), (25, 1, 25.0), (20, 2, 20.0), (50, 3, 25.0)] {
        let mut card = Card::new([busy(100, 0)].into_iter().chain((0..neighbours).map(|_| busy(100, 0))));
        card.tenants[0].set_cap(cap, card.now);
        card.run(40.0);
        assert_near(&card.run(240.0)[..1], &[wanted], 1.5);
    }
}

#[test]
fn bursts_beside_a_busy_neighbour_average_no_more_than_the_cap() {
    for samples in [Samples::Matched, Samples::Foreign] {
        for (work, rest) in [(1000, 1000), (700, 2500), (300, 700), (100, 400), (10, 20), (3, 10)] {
            let tenant = Tenant { work: work * MS, rest: rest * MS, samples, ..busy(10, 0) };
            assert_within(settled([tenant, busy(50, 10)], 10.0, 200.0)[0], 2.0..11.0);
        }
    }
}

#[test]
fn small_tenants_that_turn_busy_together_settle_together() {
    let mut card = Card::new((0..12).map(|n| Tenant { work: TICK, rest: 50 * MS, ..busy(8, n * 8) }));
    card.run(20.0);
    card.tenants.iter_mut().for_each(|tenant| (tenant.work, tenant.rest) = (40 * MS, 0));
    card.run(7.0);
    assert_near(&card.run(10.0), &[8.0; 12], 2.0);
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
        card.tenants[0].set_cap(cap, card.now);
        card.run(0.1236);
        assert_near(&card.run(4.0 * 0.1236), &[cap.into()], 1.5);
    }
}
