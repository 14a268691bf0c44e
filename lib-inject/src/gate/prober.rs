//! When to ask a process's channels whether they want the card. Pure: the caller brings the time.
//!
//! Time is cut into rounds, and one answer stands for its whole round. Its moment moves about in the time for which the
//! gate is open, alike in all processes, so no rhythm of work, starts or exits is missed on average.

use super::pacer::{PERIOD, Span};

/// Rounds that were missed for longer than this, by a process that was stopped or starved, count as wanted.
const MAX_GAP: i64 = 5 * PERIOD;

/// The time that one answer stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub from: u64,
    pub to: u64,
    /// It counts as wanted, and the channels are spared the question.
    pub is_assumed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Prober {
    /// The span, and the length of a round.
    rounds: Option<(Span, i64)>,
    /// The end of the last round that has had its answer.
    answered_until: Option<i64>,
    /// At the end of its last window it had no work left. One that had is taken to fill the next too.
    ended_idle: bool,
    windows: u8,
}

impl Prober {
    /// Sets the rounds from now on, and gives the time of the next probe.
    pub fn schedule(&mut self, span: Span, periods: Option<u8>, now: u64) -> Option<u64> {
        let now = now.cast_signed();
        self.rounds = periods.map(|periods| (span, i64::from(periods) * PERIOD));
        // The second is for a clock that was set back.
        self.answered_until.take_if(|until| periods.is_none() || *until > now + MAX_GAP);
        self.ended_idle &= !span.is_whole();
        let (_, moment, _) = self.round_at(now.max(self.answered_until.unwrap_or(now)))?;
        Some(moment.cast_unsigned())
    }

    /// The probe that is due, once.
    pub fn take(&mut self, now: u64) -> Option<Probe> {
        let now = now.cast_signed();
        let (start, moment, end) = self.round_at(now)?;
        let from = self.answered_until.unwrap_or(start);
        // A late thread may find itself in the next round, with the last one unanswered.
        let to = if now >= moment { end } else { start };
        (to > from).then(|| {
            self.answered_until = Some(to);
            let is_assumed = self.fills_window() || start - from > MAX_GAP;
            Probe { from: from.cast_unsigned(), to: to.cast_unsigned(), is_assumed }
        })
    }

    /// The gate has closed. A process that fills its windows is asked only after every fourth, to save its CPU time.
    pub fn window_ended(&mut self, wants_card: impl FnOnce() -> bool) {
        if self.ended_idle || self.windows.is_multiple_of(4) {
            self.ended_idle = !wants_card();
        }
        self.windows = self.windows.wrapping_add(1);
    }

    fn fills_window(&self) -> bool {
        !self.ended_idle && self.rounds.is_some_and(|(span, _)| !span.is_whole())
    }

    /// The round's start, the moment of its probe, and its end.
    fn round_at(&self, time: i64) -> Option<(i64, i64, i64)> {
        let (span, length) = self.rounds?;
        let number = (time - span.start).div_euclid(length);
        let start = span.start + number * length;
        let open = if span.is_whole() { length } else { span.length };
        // Steps of the square root of two fall evenly, and keep no step with the samples.
        let part = (number.cast_unsigned().wrapping_mul(0x6a09_e667_f3bc_c908) >> 48).cast_signed();
        Some((start, start + if self.fills_window() { 0 } else { (open * part) >> 16 }, start + length))
    }
}
