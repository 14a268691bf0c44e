//! What a slice's gates keep in the ledger: who has a context, the meter, and the time held back.

use super::account::{Ledger, SlotId, contexts_word};
use super::layout::{self, AMOUNT, GpuWord, METER_WORDS, with_amount};
use crate::Words;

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

    /// The words that the gate's meter keeps for a card. They are not read or written as one.
    pub fn meter(&self, gpu: usize) -> [u64; METER_WORDS] {
        core::array::from_fn(|index| self.0.load(layout::gpu(gpu, GpuWord::Meter) + index))
    }

    pub fn set_meter(&self, gpu: usize, words: [u64; METER_WORDS], utilisation: Option<u16>) {
        for (index, word) in words.into_iter().enumerate() {
            self.0.store(layout::gpu(gpu, GpuWord::Meter) + index, word);
        }
        self.0.store(layout::gpu(gpu, GpuWord::Utilisation), utilisation.map_or(0, |figure| u64::from(figure) + 1));
    }

    /// The monotonic time at which a card's meter is next to be read.
    pub fn next_reading(&self, gpu: usize) -> u64 {
        self.0.load(layout::gpu(gpu, GpuWord::NextReading))
    }

    /// Takes the reading that is `due` for the caller alone, and sets the time of the one after it.
    pub fn claim_reading(&self, gpu: usize, due: u64, next: u64) -> bool {
        self.0.replace(layout::gpu(gpu, GpuWord::NextReading), due, next)
    }

    /// Counts a span of monotonic time as held back, less what another process of the slice has counted already.
    pub fn note_held(&self, gpu: usize, from: u64, to: u64) {
        let until = layout::gpu(gpu, GpuWord::HeldUntil);
        let counted = self.0.load(until);
        if counted < to && self.0.replace(until, counted, to) {
            let span = to.saturating_sub(from.max(counted));
            self.0.update(layout::gpu(gpu, GpuWord::HeldNs), |held| held.saturating_add(span));
        }
    }
}
