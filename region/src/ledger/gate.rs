//! What a slice's gates keep in the ledger: who has a context, the meters, and the time held back.

use super::layout::{self, AMOUNT, GpuWord, MAX_METERS, METER_STATE_WORDS, MeterWord, with_amount};
use super::slots::{Ledger, SlotId, contexts_word};
use crate::{MAX_GPUS, Words};

/// No reading or count is set further ahead than this. A time beyond it is from before the clock was set back.
const MAX_AHEAD_NS: u64 = 2_000_000_000;
/// A meter that nobody has read for this long may be given to another card or cap.
const ABANDONED_NS: u64 = 60_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MeterId(usize);

impl<W: Words> Ledger<W> {
    pub fn set_contexts(&self, slot: SlotId, gpu: usize, contexts: u64) {
        self.0.update(contexts_word(slot, gpu), |word| with_amount(word, contexts));
    }

    /// How many contexts the slice has on a card, with those of the dead until they are [swept](Self::sweep).
    pub fn contexts(&self, gpu: usize) -> u64 {
        self.slots().map(|slot| self.0.load(contexts_word(slot, gpu)) & AMOUNT).sum()
    }

    /// The PID and the PID namespace of each process that has a context on a card.
    pub fn context_owners(&self, gpu: usize) -> impl Iterator<Item = (u64, u64)> {
        let owners = self.slots().filter(move |&slot| self.0.load(contexts_word(slot, gpu)) & AMOUNT != 0);
        owners.map(|slot| {
            let start = layout::slot(slot.0);
            (self.0.load(start + layout::SLOT_PID), self.0.load(start + layout::SLOT_PID_NAMESPACE))
        })
    }

    pub fn note_context_made(&self) {
        self.0.update(layout::CONTEXTS_MADE, |made| made.wrapping_add(1));
    }

    pub fn contexts_made(&self) -> u64 {
        self.0.load(layout::CONTEXTS_MADE)
    }

    pub fn note_pending_work(&self, gpu: usize) {
        self.0.update(layout::SHOWS_PENDING_WORK, |cards| cards | 1 << (gpu % MAX_GPUS));
    }

    /// NVIDIA's headers do not promise that a closed channel shows work that it has not begun.
    pub fn shows_pending_work(&self, gpu: usize) -> bool {
        self.0.load(layout::SHOWS_PENDING_WORK) >> (gpu % MAX_GPUS) & 1 == 1
    }

    /// The meter for a cap on a card. A new one has a state of zeros. `None` if all are in use.
    pub fn meter_for(&self, gpu: usize, cap_percent: u8, now: u64) -> Option<MeterId> {
        let key = (gpu as u64) << 8 | u64::from(cap_percent);
        let key_of = |meter: MeterId| self.0.load(layout::meter(meter.0, MeterWord::Key));
        let meters = || (0..MAX_METERS).map(MeterId);
        loop {
            if let Some(meter) = meters().find(|&meter| key_of(meter) == key) {
                return Some(meter);
            }
            let is_abandoned = |&meter: &MeterId| self.next_reading(meter).abs_diff(now) > ABANDONED_NS;
            let meter = meters().find(|&meter| key_of(meter) == 0).or_else(|| meters().find(is_abandoned))?;
            // If another process was first, it may have wanted the same key.
            let old = key_of(meter);
            if (old == 0 || is_abandoned(&meter)) && self.0.replace(layout::meter(meter.0, MeterWord::Key), old, key) {
                self.0.store(layout::meter(meter.0, MeterWord::NextReading), now);
                self.set_meter_state(meter, [0; METER_STATE_WORDS]);
                return Some(meter);
            }
        }
    }

    /// The words are not read or written as one.
    pub fn meter_state(&self, meter: MeterId) -> [u64; METER_STATE_WORDS] {
        core::array::from_fn(|index| self.0.load(layout::meter(meter.0, MeterWord::State) + index))
    }

    pub fn set_meter_state(&self, meter: MeterId, words: [u64; METER_STATE_WORDS]) {
        for (index, word) in words.into_iter().enumerate() {
            self.0.store(layout::meter(meter.0, MeterWord::State) + index, word);
        }
    }

    /// In hundredths of a percent.
    pub fn set_utilisation(&self, gpu: usize, utilisation: Option<u16>) {
        self.0.store(layout::gpu(gpu, GpuWord::Utilisation), utilisation.map_or(0, |figure| u64::from(figure) + 1));
    }

    pub fn next_reading(&self, meter: MeterId) -> u64 {
        self.0.load(layout::meter(meter.0, MeterWord::NextReading))
    }

    /// Takes a reading for the caller alone, if one is due by the time `by`, and sets the time of the one after it.
    pub fn take_reading(&self, meter: MeterId, by: u64, next: u64) -> bool {
        let due = self.next_reading(meter);
        unless_ahead(due, by) <= by && self.0.replace(layout::meter(meter.0, MeterWord::NextReading), due, next)
    }

    pub fn wanted_ns(&self, meter: MeterId) -> u64 {
        self.0.load(layout::meter(meter.0, MeterWord::WantedNs))
    }

    /// Counts a span of time as wanted, less what another process has counted already. `open` gives the part of so
    /// many nanoseconds in which the slice could run.
    pub fn note_wanted(&self, meter: MeterId, from: u64, to: u64, open: impl Fn(u64) -> u64) {
        let span = open(self.uncounted(layout::meter(meter.0, MeterWord::WantedUntil), from, to));
        self.0.update(layout::meter(meter.0, MeterWord::WantedNs), |wanted| wanted.wrapping_add(span));
    }

    /// Counts a span of time as held back, less what another process has counted already.
    pub fn note_held(&self, gpu: usize, from: u64, to: u64) {
        let span = self.uncounted(layout::gpu(gpu, GpuWord::HeldUntil), from, to);
        self.0.update(layout::gpu(gpu, GpuWord::HeldNs), |held| held.saturating_add(span));
    }

    /// Moves the time in the word `until` on to `to`, and gives how much of the span that added.
    fn uncounted(&self, until: usize, from: u64, to: u64) -> u64 {
        let word = self.0.load(until);
        let counted = unless_ahead(word, to);
        if counted < to && self.0.replace(until, word, to) { to.saturating_sub(from.max(counted)) } else { 0 }
    }
}

fn unless_ahead(time: u64, now: u64) -> u64 {
    if time.saturating_sub(now) > MAX_AHEAD_NS { 0 } else { time }
}
