//! The last snapshot, and a short history of each card and slice.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use gpuslice_host::events::Event;
use gpuslice_model::units::{Bytes, Uuid};

use gpuslice_host::snapshot::Snapshot;

/// How many samples and events are kept.
pub const HISTORY: usize = 40;
const EVENTS: usize = 16;

pub struct Sample {
    pub snapshot: Snapshot,
    /// Those since the last sample.
    pub events: Vec<Event>,
    pub taken: Instant,
}

#[derive(Clone, Copy)]
pub struct Point {
    taken: Instant,
    /// On the card.
    pub used: Option<Bytes>,
    pub busy_percent: Option<f64>,
    held_back_seconds: f64,
    refusals: u64,
}

/// Oldest first.
#[derive(Default)]
pub struct History(pub VecDeque<Point>);

/// A card, and the key of a slice on it unless the whole card is meant.
type Subject = (Uuid, Option<String>);

pub struct Model {
    pub snapshot: Snapshot,
    pub events: Vec<Event>,
    /// What is wrong with the figures.
    pub fault: Option<String>,
    histories: HashMap<Subject, History>,
}

impl Model {
    pub fn new(first: Sample) -> Self {
        let mut model =
            Self { snapshot: Snapshot::default(), events: Vec::new(), fault: None, histories: HashMap::new() };
        model.add(first);
        model
    }

    pub fn add(&mut self, Sample { snapshot, events, taken }: Sample) {
        let cards = snapshot.cards.iter().map(|card| {
            let (used, busy_percent) = (card.used, card.utilisation_percent);
            ((card.status.uuid, None), Point { taken, used, busy_percent, held_back_seconds: 0.0, refusals: 0 })
        });
        let parts = snapshot.parts().map(|(slice, _, gpu)| {
            let point = Point {
                taken,
                used: (!slice.ledger_damaged).then_some(gpu.resident()),
                busy_percent: gpu.utilisation_percent,
                held_back_seconds: gpu.held_back_seconds,
                refusals: gpu.refusals,
            };
            ((gpu.uuid, Some(slice.key.clone())), point)
        });
        let mut earlier = std::mem::take(&mut self.histories);
        for (subject, point) in cards.chain(parts) {
            let mut history = earlier.remove(&subject).unwrap_or_default();
            if history.0.len() == HISTORY {
                history.0.pop_front();
            }
            history.0.push_back(point);
            self.histories.insert(subject, history);
        }
        self.events.extend(events);
        self.events.drain(..self.events.len().saturating_sub(EVENTS));
        (self.snapshot, self.fault) = (snapshot, None);
    }

    pub fn has_swap(&self) -> bool {
        self.snapshot.slices.iter().any(|slice| slice.swap.is_some())
    }

    pub fn history(&self, card: Uuid, slice_key: Option<&str>) -> &History {
        static NONE: History = History(VecDeque::new());
        self.histories.get(&(card, slice_key.map(String::from))).unwrap_or(&NONE)
    }
}

impl History {
    /// The part of the last few samples' time for which the gate was closed.
    pub fn held_percent(&self) -> Option<f64> {
        let (first, last) = self.recent()?;
        let seconds = Some((last.taken - first.taken).as_secs_f64()).filter(|&seconds| seconds > 0.0)?;
        Some((100.0 * (last.held_back_seconds - first.held_back_seconds) / seconds).clamp(0.0, 100.0))
    }

    pub fn was_just_refused(&self) -> bool {
        self.recent().is_some_and(|(first, last)| last.refusals > first.refusals)
    }

    fn recent(&self) -> Option<(&Point, &Point)> {
        self.0.get(self.0.len().saturating_sub(4)).zip(self.0.back())
    }
}
