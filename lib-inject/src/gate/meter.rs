//! How far to open the gate: a budget, spent by the card's utilisation samples. Pure, and shared by a slice.
//!
//! A sample is the whole card's figure, with the process whose context was on the card at its end. So it is exact
//! for a lone tenant, and beside others it is right only on average. The meter trusts it accordingly:
//!
//! - **Open.** The slice pays for the samples that it owns, and earns its cap. While it has credit, nothing is closed.
//! - **Gated.** Nobody owns a sample that ends while the gate is closed, so the slice pays for all of them. With no
//!   credit its window is exactly its cap. Credit widens the window, so a tenant that only half fills it gets its cap.
//! - **Gated beside busy neighbours.** Their work keeps the credit down, so all stay in windows that do not overlap.
//!   A slice leaves this state when it has owned far fewer samples than a busy one would, or on a trial each minute.
//!
//! Every doubt ends in the window at exactly the cap. Times are in seconds, and shares of the card run from 0 to 1.

use gpuslice_region::ledger::METER_WORDS;

use super::pacer::PERIOD_NS;

/// Credit of this much, times the share above the cap, widens the window to the whole period. It is also the time
/// in which the window settles, which must be longer than a sample takes to arrive.
const SETTLING: f64 = 0.8;
/// How long a rested lone tenant may take the whole card.
const BURST: f64 = 0.5;
/// Credit beyond that beside neighbours, where a light tenant owns a few full samples in a row by chance.
const CROWDED_SLACK: f64 = 0.4;
/// How long a neighbour is remembered after it last showed.
const CROWDED_FOR: f64 = 2.0;
const DEEPEST_DEBT: f64 = -0.8;
/// A gated slice that owns fewer samples than this part of its cap is not filling its window.
const ABSENT_BELOW: f64 = 0.4;
const ABSENCE_FLOOR: f64 = -0.4;
const ABSENCE_START: f64 = -0.2;
const ABSENCE_ENOUGH: f64 = 0.15;
/// An idle context that ran last owns the samples too, so absence can fail to show. A trial settles it.
const TRIAL_EVERY: f64 = 60.0;
/// The card is *pressed* when it is busier than the neighbours' caps explain. Either this slice is at its cap, or
/// they are over theirs. Once that has lasted this long, owning one sample is enough to gate the slice. Without this
/// rule many small tenants would be gated one by one, by chance, and get little of a window that the rest still use.
const PRESSED_FOR: f64 = 1.2;
/// If the slice then proves to be light, a program outside any slice is pressing. The rule rests for this long.
const PRESSED_REST: f64 = 600.0;
/// A meter that has had no sample for this long is not believed.
const STALE_NS: u64 = 2_500_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    ThisSlice,
    /// Another's, or nobody's.
    NotThisSlice,
    /// The driver's PIDs cannot be matched to the slice's.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Wall-clock nanoseconds.
    pub time: u64,
    pub busy: f64,
    pub owner: Owner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Meter {
    /// Zero until the slice's first context, and 1 while it has no cap.
    cap: f64,
    credit: f64,
    absence: f64,
    crowded_for: f64,
    /// Gated: for how long. Open: how long the card has been pressed; below zero while that is being ignored.
    timer: f64,
    /// The slice's recent share of the card.
    utilisation: f64,
    last_sample: u64,
    /// The monotonic time of the last reading that brought a sample.
    read_at: u64,
}

impl Meter {
    pub fn from_words(words: [u64; METER_WORDS]) -> Self {
        let [cap, credit, absence, crowded_for, timer, utilisation, ..] = words.map(f64::from_bits);
        let [.., last_sample, read_at] = words;
        Self { cap, credit, absence, crowded_for, timer, utilisation, last_sample, read_at }
    }

    pub fn to_words(self) -> [u64; METER_WORDS] {
        let bits = [self.cap, self.credit, self.absence, self.crowded_for, self.timer, self.utilisation];
        let [cap, credit, absence, crowded_for, timer, utilisation] = bits.map(f64::to_bits);
        [cap, credit, absence, crowded_for, timer, utilisation, self.last_sample, self.read_at]
    }

    /// The slice makes a context after having had none. The time between counts as idle.
    pub fn resume(&mut self, cap: f64, now: u64) {
        let idle = if self.cap > 0.0 { seconds(now.saturating_sub(self.read_at)) } else { f64::MAX };
        self.set_cap(cap);
        self.credit = (self.credit + cap * idle).min(self.ceiling());
        (self.last_sample, self.read_at) = (0, now);
    }

    /// A lower cap applies at once, not when the credit has run out.
    pub fn set_cap(&mut self, cap: f64) {
        if cap < self.cap {
            (self.credit, self.absence, self.timer) = (self.credit.min(0.0), ABSENCE_START, 0.0);
        }
        if cap != self.cap {
            (self.cap, self.last_sample) = (cap, 0);
        }
    }

    /// The part of each period in which the slice may run.
    pub fn opening(&self, now: u64) -> f64 {
        if now.saturating_sub(self.read_at) > STALE_NS { self.cap } else { self.window() }
    }

    /// In hundredths of a percent.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a share, and the cast saturates")]
    pub fn utilisation(&self, now: u64) -> Option<u16> {
        (self.cap < 1.0 && now.saturating_sub(self.read_at) <= STALE_NS).then_some((self.utilisation * 1e4) as u16)
    }

    /// How long until the next reading. One costs 1.4 ms, during which the driver keeps the neighbours' gates waiting.
    pub fn reading_interval_ns(&self) -> u64 {
        if self.crowded_for > 0.0 && self.window() < 1.0 { 800_000_000 } else { 400_000_000 }
    }

    /// Takes the card's last samples, oldest first. It skips those that it has had. `neighbours` is the sum of the
    /// other slices' caps, if all have one.
    pub fn read(&mut self, samples: &[Sample], neighbours: Option<f64>, now: u64) {
        let Some(newest) = samples.last() else { return };
        // On the first reading, and when the wall clock was set back, there is no telling which samples are new.
        if self.last_sample == 0 || newest.time < self.last_sample {
            self.last_sample = newest.time;
        }
        let window = self.opening(now);
        for sample in samples {
            if sample.time > self.last_sample {
                let span = seconds(sample.time - self.last_sample).clamp(0.01, 1.0);
                if window < 1.0 {
                    self.spend_gated(sample, span, window)
                } else {
                    self.spend_open(sample, span, neighbours)
                }
                (self.last_sample, self.read_at) = (sample.time, now);
            }
        }
    }

    /// The samples could not be had.
    pub fn fail(&mut self) {
        (self.credit, self.last_sample, self.read_at) = (self.credit.min(0.0), 0, 0);
    }

    fn spend_open(&mut self, sample: &Sample, span: f64, neighbours: Option<f64>) {
        let used = if sample.owner == Owner::NotThisSlice { 0.0 } else { sample.busy };
        self.note(used, sample.busy - used > 0.05, span);
        let was_open = self.credit >= self.full_window();
        self.earn(used, span);
        let pressed = self.crowded_for > 0.0 && neighbours.is_some_and(|caps| sample.busy >= caps + 0.9 * self.cap);
        self.timer = if pressed { self.timer + span } else { (self.timer + span).min(0.0) };
        if self.timer >= PRESSED_FOR && sample.owner == Owner::ThisSlice {
            self.credit = self.credit.min(self.full_window() - 0.1);
        }
        if was_open && self.credit < self.full_window() {
            // Straight to the window in which this demand would get the cap, less what was overspent.
            let demand = if self.crowded_for > 0.0 { 1.0 } else { used };
            self.credit += SETTLING * (1.0 - demand) - self.full_window();
            (self.absence, self.timer) = (ABSENCE_START, 0.0);
        }
    }

    fn spend_gated(&mut self, sample: &Sample, span: f64, window: f64) {
        let crowded = sample.busy > most_alone(window, span) + 0.03;
        self.note(if crowded { window } else { sample.busy }, crowded, span);
        // What neighbours did is no debt of this slice's; it only keeps the window from widening.
        let floor = if self.crowded_for > 0.0 { self.credit.min(-0.1) } else { DEEPEST_DEBT };
        self.earn(sample.busy, span);
        self.credit = self.credit.max(floor);

        let present = if sample.owner == Owner::NotThisSlice { 0.0 } else { 1.0 };
        self.absence = (self.absence + (ABSENT_BELOW * self.cap - present) * span).max(ABSENCE_FLOOR);
        self.timer += span;
        if self.crowded_for > 0.0 && sample.owner != Owner::Unknown {
            if self.absence >= ABSENCE_ENOUGH {
                (self.credit, self.timer) = (self.ceiling(), -PRESSED_REST);
            } else if self.timer >= TRIAL_EVERY {
                (self.credit, self.timer) = (self.full_window() + 0.1, 0.0);
            }
        }
    }

    fn note(&mut self, used: f64, crowded: bool, span: f64) {
        self.utilisation += (used - self.utilisation) * (span / 1.5);
        self.crowded_for = if crowded { CROWDED_FOR } else { (self.crowded_for - span).max(0.0) };
    }

    fn earn(&mut self, used: f64, span: f64) {
        self.credit = (self.credit + (self.cap - used) * span).min(self.ceiling()).max(DEEPEST_DEBT);
    }

    fn window(&self) -> f64 {
        if self.cap >= 1.0 || self.credit >= self.full_window() {
            return 1.0;
        }
        self.cap / (1.0 - self.credit.max(0.0) / SETTLING)
    }

    /// The credit at which the window is the whole period.
    fn full_window(&self) -> f64 {
        SETTLING * (1.0 - self.cap)
    }

    fn ceiling(&self) -> f64 {
        self.full_window() + if self.crowded_for > 0.0 { CROWDED_SLACK } else { BURST * (1.0 - self.cap) }
    }
}

/// The highest figure that a window can give one sample, which seldom spans a whole number of periods.
fn most_alone(window: f64, span: f64) -> f64 {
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
