//! How far to open the gate. Pure, and shared by a slice, so it outlasts each of its processes.
//!
//! There are two witnesses of what a slice uses. Each can overstate it, so the slice is held back only if both agree.
//!
//! - **The card's samples** spend its *credit*. A sample is the whole card's figure, so it is exact for a lone tenant.
//!   It names the process whose context was on the card at its end, which beside others is right only on average, and
//!   not at all for an idle context. The slice pays for every sample that is not surely another's.
//! - **Its own channels** spend its *slack*. Closed for a moment, they tell whether the slice wanted the card. That
//!   takes about a millisecond, so they are asked only once the credit is low.
//!
//! Every doubt ends in the window at exactly the cap. Times are in seconds, and shares of the card run from 0 to 1.

use gpuslice_region::ledger::METER_STATE_WORDS;

use super::pacer::PERIOD_NS;

/// Credit of this much, times the share above the cap, widens the window to the whole period. It is also the time
/// in which the window settles, which must be longer than a sample takes to arrive.
const SETTLING: f64 = 0.8;
/// How long a rested lone tenant may take the whole card before it is watched.
const BURST: f64 = 0.1;
/// Credit beyond the whole window beside neighbours, where a light tenant owns a few full samples in a row by chance.
const CROWDED_BURST: f64 = 0.4;
/// How long a neighbour is remembered after it last showed.
const CROWDED_FOR: f64 = 2.0;
const MIN_CREDIT: f64 = -0.8;
/// What neighbours did is no debt of this slice's. It takes the credit only so low, to keep the window from widening.
const NEIGHBOURS_DEBT: f64 = -0.1;
/// So many full samples in a row are not the work of a gate that closed late.
const FULL_SAMPLES: usize = 6;
/// Whether one instant was the slice's is mostly chance. At full weight its share would swing by half its cap.
const DAMPING: f64 = 0.25;
/// How long a slice may want the card when it comes under watch: a little over three periods.
const FIRST_SLACK: f64 = 0.4;
/// What a light tenant can save up, so that chance does not gate it.
const MAX_SLACK: f64 = 1.5;
/// For how long a process can be kept closed for work that ran while it was stopped.
const MAX_REPAYMENT: f64 = 10.0;
/// After this long with no sample, the card is taken to have been busy.
const MAX_BLIND: f64 = 1.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// The samples show it within its cap, and it is not touched.
    #[default]
    Free,
    /// The samples do not, so its channels are asked. It is not held back.
    Watched,
    /// It runs only in its window, which is exactly its cap while it has no credit. Credit widens the window, so a
    /// tenant that only half fills it still gets its cap.
    Gated,
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Nanoseconds of the driver's clock.
    pub time: u64,
    pub busy: f64,
    /// Its PID is that of one of the slice's processes.
    pub is_ours: bool,
}

/// What the meter is told, a few times a second.
pub struct MeterInput<'a> {
    pub now: u64,
    /// The card's last samples, oldest first; none if they cannot be had.
    pub samples: &'a [Sample],
    /// Changes whenever a context comes or goes. `None` if the samples' PIDs mean nothing to some process of the slice.
    pub members: Option<u16>,
    /// The total that the slice's channels have reported.
    pub wanted_ns: u64,
    /// The sum of the other slices' caps, if all have one and their windows do not overlap.
    pub neighbours: Option<f64>,
}

/// What held for all the samples of one reading.
#[derive(Clone, Copy)]
struct Setting {
    opening: f64,
    /// The share of the time in which the slice wanted the card.
    wanted: f64,
    neighbours: Option<f64>,
    /// Neighbours with no window of their own fill the card, and so take part of this slice's. How often the slice is
    /// on the card then tells what is left to it.
    shares_window: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Meter {
    cap: f64,
    pub state: State,
    credit: f64,
    slack: f64,
    crowded_for: f64,
    /// The slice's recent share of the card.
    utilisation: f64,
    blind_for: f64,
    members: u16,
    /// One of the present members has owned a sample, so a sample that names none of them is surely another's.
    knows_own_samples: bool,
    /// Zero if there is no telling which samples are new.
    last_sample: u64,
    /// Zero before the first reading.
    read_at: u64,
    wanted_ns: u64,
}

#[allow(clippy::cast_possible_truncation, reason = "halves of words")]
impl Meter {
    pub fn from_words(cap: f64, words: [u64; METER_STATE_WORDS]) -> Self {
        let halves = |word: u64| [word, word >> 32].map(|half| f64::from(f32::from_bits(half as u32)));
        let [balances, recent, flags, last_sample, read_at, wanted_ns] = words;
        let ([credit, slack], [crowded_for, utilisation], [blind_for, _]) =
            (halves(balances), halves(recent), halves(flags));
        let [.., members_low, members_high, state, knows_own_samples] = flags.to_le_bytes();
        Self {
            cap,
            state: [State::Free, State::Watched].get(usize::from(state)).copied().unwrap_or(State::Gated),
            credit,
            slack,
            crowded_for,
            utilisation,
            blind_for,
            members: u16::from_le_bytes([members_low, members_high]),
            knows_own_samples: knows_own_samples != 0,
            last_sample,
            read_at,
            wanted_ns,
        }
    }

    pub fn to_words(self) -> [u64; METER_STATE_WORDS] {
        let half = |value: f64| u64::from((value as f32).to_bits());
        let flags = u64::from(self.members) | (self.state as u64) << 16 | u64::from(self.knows_own_samples) << 24;
        [
            half(self.credit) | half(self.slack) << 32,
            half(self.crowded_for) | half(self.utilisation) << 32,
            half(self.blind_for) | flags << 32,
            self.last_sample,
            self.read_at,
            self.wanted_ns,
        ]
    }
}

impl Meter {
    /// In the window at exactly the cap.
    pub fn spent(cap: f64) -> Self {
        Self { cap, state: State::Gated, ..Self::default() }
    }

    /// The meter for a new cap. A lower one applies at once, not when the credit has run out.
    pub fn with_cap(self, cap: f64, wanted_ns: u64, now: u64) -> Self {
        let kept = if cap < self.cap { Self { utilisation: self.utilisation, ..Self::spent(cap) } } else { self };
        Self { cap, last_sample: 0, read_at: now, wanted_ns, ..kept }
    }

    /// The part of each period in which the slice may run.
    pub fn opening(&self) -> f64 {
        if self.state != State::Gated || self.credit >= self.full_window() {
            return 1.0;
        }
        self.cap / (1.0 - self.credit.max(0.0) / SETTLING)
    }

    /// In hundredths of a percent.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a share, and the cast saturates")]
    pub fn utilisation(&self) -> u16 {
        (self.utilisation * 1e4) as u16
    }

    /// How long until the next reading. One costs 1.4 ms, during which the driver keeps the neighbours' gates waiting.
    pub fn reading_interval_ns(&self) -> u64 {
        if self.crowded_for > 0.0 && self.state == State::Gated { 800_000_000 } else { 400_000_000 }
    }

    /// For how many periods one answer of the channels stands; `None` if they need not be asked.
    pub fn periods_per_probe(&self) -> Option<u8> {
        match self.state {
            State::Free => None,
            State::Watched if self.slack >= MAX_SLACK - 0.01 => Some(4),
            State::Watched | State::Gated => Some(1),
        }
    }

    /// Whether a reading now would gate the slice.
    pub fn is_running_out(&self, wanted_ns: u64, now: u64) -> bool {
        self.state == State::Watched && self.credit < self.full_window() && self.slack_at(wanted_ns, now) <= 0.0
    }

    pub fn read(&mut self, reading: &MeterInput) {
        if self.read_at == 0 {
            (self.credit, self.read_at, self.wanted_ns) = (self.ceiling(), reading.now, reading.wanted_ns);
        }
        let elapsed = seconds(reading.now.saturating_sub(self.read_at));
        let wanted = seconds(reading.wanted_ns.wrapping_sub(self.wanted_ns)) / elapsed.max(0.1);
        self.slack = self.slack_at(reading.wanted_ns, reading.now).clamp(0.0, MAX_SLACK);
        (self.read_at, self.wanted_ns) = (reading.now, reading.wanted_ns);
        // The samples of a process that has gone name nobody that the slice still knows.
        self.knows_own_samples = reading.members == Some(self.members)
            && (self.knows_own_samples || reading.samples.iter().any(|sample| sample.is_ours));
        self.members = reading.members.unwrap_or_default();

        // The wall clock may have been set back.
        let newest = reading.samples.last().map(|sample| sample.time);
        if let Some(newest) = newest.filter(|&newest| self.last_sample == 0 || newest < self.last_sample) {
            self.last_sample = newest;
        } else {
            self.blind_for += elapsed;
        }
        let is_full = reading.samples.iter().rev().take(FULL_SAMPLES).all(|sample| sample.busy > 0.95);
        let shares_window = is_full && reading.neighbours.is_none() && self.knows_own_samples;
        let setting = Setting { opening: self.opening(), wanted, neighbours: reading.neighbours, shares_window };
        for sample in reading.samples {
            if sample.time > self.last_sample {
                self.spend(sample, seconds(sample.time - self.last_sample), setting);
                (self.last_sample, self.blind_for) = (sample.time, 0.0);
            }
        }
        if self.blind_for >= MAX_BLIND || newest.is_none() {
            let (worst, span) = (Sample { time: 0, busy: 1.0, is_ours: false }, core::mem::take(&mut self.blind_for));
            self.knows_own_samples = false;
            self.spend(&worst, span, Setting { shares_window: false, ..setting });
        }
        self.decide(reading.samples.last().map_or(1.0, |sample| sample.busy));
    }

    /// The share of a stall, which these samples cover, that the slice must pay for. A stopped process queues nothing
    /// new, so a neighbour that was busy before is taken to have stayed so.
    pub fn owed_for_stall(&self, samples: &[Sample], stall_ns: u64) -> f64 {
        let may_be_ours = |sample: &&Sample| sample.is_ours || !(self.knows_own_samples || self.crowded_for > 0.0);
        let used =
            samples.iter().filter(may_be_ours).map(|sample| sample.busy).sum::<f64>() / samples.len().max(1) as f64;
        used.min(self.cap * (1.0 + MAX_REPAYMENT / seconds(stall_ns)))
    }

    fn spend(&mut self, sample: &Sample, span: f64, setting: Setting) {
        let Setting { opening, wanted, neighbours, shares_window } = setting;
        let is_anothers = self.knows_own_samples && !sample.is_ours;
        let (crowded, paid, floor, shown);
        if opening < 1.0 {
            // Nobody owns a sample that ends while the gate is closed, so the slice pays for those too.
            let most = max_alone(opening, span.min(1.0));
            crowded = sample.busy > most + 0.03;
            (paid, floor, shown) = if shares_window && crowded {
                let present = f64::from(sample.is_ours);
                (self.cap + (present - self.cap) * DAMPING, MIN_CREDIT, present)
            } else if crowded {
                (sample.busy, self.credit.min(NEIGHBOURS_DEBT), opening)
            } else {
                (sample.busy, MIN_CREDIT, sample.busy)
            };
        } else {
            // The card is busier than the neighbours' caps explain: this slice is at its cap, or they are over theirs.
            // If it went by its few own samples, many small tenants would be gated one by one, and each would get
            // little of a window that the rest still use.
            let is_pressed = neighbours.is_some_and(|caps| sample.busy >= caps + 0.9 * self.cap);
            crowded = is_anothers && sample.busy > 0.05;
            (paid, floor) = (if is_anothers && !is_pressed { 0.0 } else { sample.busy }, MIN_CREDIT);
            shown = match self.state {
                _ if is_anothers => 0.0,
                State::Watched if crowded || self.crowded_for > 0.0 || !sample.is_ours => wanted.min(sample.busy),
                _ => sample.busy,
            };
        }
        self.utilisation += (shown - self.utilisation) * (span / 1.5).min(1.0);
        self.crowded_for = if crowded { CROWDED_FOR } else { (self.crowded_for - span).max(0.0) };
        self.credit = (self.credit + (self.cap - paid) * span).min(self.ceiling()).max(floor);
    }

    /// `busy` is the card's last figure.
    fn decide(&mut self, busy: f64) {
        let first_slack = FIRST_SLACK * (1.0 - self.cap);
        let (has_credit, has_slack) = (self.credit >= self.full_window(), self.slack >= first_slack);
        let is_rested = self.credit >= self.ceiling() - 1e-3;
        match self.state {
            State::Free if !has_credit => (self.state, self.slack) = (State::Watched, first_slack),
            State::Watched if has_slack && is_rested => self.state = State::Free,
            State::Watched if !has_credit && self.slack <= 0.0 => {
                // Straight to the window in which this demand would get the cap, less what was overspent.
                let demand = if self.crowded_for > 0.0 { 1.0 } else { busy };
                self.credit = (self.credit + SETTLING * (1.0 - demand) - self.full_window()).max(NEIGHBOURS_DEBT);
                // The next sample began while the gate was open, and would look like a neighbour's work.
                (self.state, self.last_sample) = (State::Gated, 0);
            }
            State::Gated if is_rested || has_slack => self.state = State::Watched,
            _ => {}
        }
    }

    fn slack_at(&self, wanted_ns: u64, now: u64) -> f64 {
        // With no neighbour the samples are the better witness, and chance must not overrule them.
        let rate = if self.state == State::Gated && self.crowded_for <= 0.0 { self.cap / 2.0 } else { self.cap };
        self.slack + rate * seconds(now.saturating_sub(self.read_at)) - seconds(wanted_ns.wrapping_sub(self.wanted_ns))
    }

    /// The credit at which the window is the whole period.
    fn full_window(&self) -> f64 {
        SETTLING * (1.0 - self.cap)
    }

    fn ceiling(&self) -> f64 {
        self.full_window() + if self.crowded_for > 0.0 { CROWDED_BURST } else { BURST * (1.0 - self.cap) }
    }
}

/// The highest figure that a window can give one sample, which seldom spans a whole number of periods.
fn max_alone(window: f64, span: f64) -> f64 {
    let period = seconds(PERIOD_NS);
    let (mut open, mut rest) = (0.0, span);
    while rest > 0.0 {
        open += rest.min(window * period);
        rest -= period;
    }
    open / span
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
