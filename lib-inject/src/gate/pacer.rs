//! When to close and open one process's channels, given its window. Pure: the caller brings the time.

/// The card's samples come each 200 ms, and this is that divided by the golden ratio, so they fall evenly over the
/// period. It is as long as it is because a closing and an opening cost 1 ms of CPU.
pub const PERIOD_NS: u64 = 123_607_000;
pub const PERIOD: i64 = PERIOD_NS.cast_signed();
/// Time lost to a late opening is made up only this far, since it is taken from the next neighbour's window.
const MIN_OVERRUN: i64 = -3_000_000;
const MAX_OVERRUN: i64 = 10_000_000_000;
/// Not worth opening for.
const MIN_RUN: i64 = 200_000;

/// A part of each period of the wall clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub start: i64,
    pub length: i64,
}

impl Span {
    #[allow(clippy::cast_possible_truncation, reason = "a share of the period")]
    pub fn new(start_percent: u8, opening: f64) -> Self {
        let length = (opening * PERIOD as f64) as i64;
        Self { start: i64::from(start_percent) * PERIOD / 100, length: length.clamp(0, PERIOD) }
    }

    pub fn is_whole(self) -> bool {
        self.length == PERIOD
    }

    /// The part of so many nanoseconds that lies in the span.
    pub fn part_of(self, ns: u64) -> u64 {
        (u128::from(ns) * u128::from(self.length.cast_unsigned()) / u128::from(PERIOD_NS)).try_into().unwrap_or(ns)
    }

    /// How much time the span has allowed up to `time`.
    fn allowed(self, time: i64) -> i64 {
        let since = time - self.start;
        since.div_euclid(PERIOD) * self.length + since.rem_euclid(PERIOD).min(self.length)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase {
    pub open: bool,
    /// When the phase ends.
    pub until: Option<u64>,
}

/// Keeps count of how much longer the gate was open than the window allows, and takes that from the next windows. So
/// neither the controls' own delay nor a thread that is short of CPU gains the tenant any time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pacer {
    overrun: i64,
    counted_until: i64,
    /// The span of the last phase, unless that left the gate open for good.
    span: Option<Span>,
}

impl Pacer {
    /// Counts the time since the last call, of which the process could use the share `open`.
    #[allow(clippy::cast_possible_truncation, reason = "a share of a time")]
    pub fn count(&mut self, now: u64, open: f64) {
        let (from, now) = (self.counted_until, now.cast_signed());
        self.counted_until = now;
        if let Some(span) = self.span.filter(|_| now > from) {
            let taken = ((now - from) as f64 * open) as i64;
            self.overrun =
                (self.overrun + taken - (span.allowed(now) - span.allowed(from))).clamp(MIN_OVERRUN, MAX_OVERRUN);
        }
    }

    /// For how long the gate has gone untended, if that is far longer than any phase: the process was stopped.
    pub fn stall(&self, now: u64) -> Option<u64> {
        let since = now.saturating_sub(self.counted_until.cast_unsigned());
        Some(since).filter(|&since| self.span.is_some() && since > 4 * PERIOD_NS)
    }

    /// What the gate should do from the time of the last [`count`](Self::count).
    pub fn phase(&mut self, span: Span) -> Phase {
        self.span = Some(span).filter(|span| !span.is_whole());
        if span.is_whole() {
            self.overrun = 0;
            return Phase { open: true, until: None };
        }
        let now = self.counted_until;
        let into = (now - span.start).rem_euclid(PERIOD);
        let left = span.length - into - self.overrun;
        let open = into < span.length && left > MIN_RUN;
        Phase { open, until: Some((now + if open { left } else { PERIOD - into }).cast_unsigned()) }
    }
}
