//! The cards and the slices at one moment, for the commands that keep looking: `serve` and `top`.

use gpuslice_node::Result;
use gpuslice_node::config::Config;
use gpuslice_node::driver::{Nvml, Survey};
use gpuslice_node::state::Store;
use gpuslice_node::status::{self, CardStatus, GpuStatus, Observer, SliceStatus};
use gpuslice_node::units::Bytes;

/// An open NVML, and the cards that it had when it was opened.
pub struct Driver {
    pub nvml: Nvml,
    pub survey: Survey,
}

#[derive(Debug)]
pub struct Snapshot {
    pub cards: Vec<Card>,
    pub slices: Vec<SliceStatus>,
}

/// A card's reservations, and the driver's own figures if it gives them.
#[derive(Debug)]
pub struct Card {
    pub status: CardStatus,
    pub used: Option<Bytes>,
    pub utilisation_percent: Option<f64>,
}

impl Driver {
    pub fn open(config: &Config) -> Result<Self> {
        let survey = Survey::any(config)?;
        Ok(Self { nvml: Nvml::open(&survey.inventory.location)?, survey })
    }

    pub fn snapshot(&self, config: &Config) -> Result<Snapshot> {
        let (records, observer) = (Store::new(config).slices()?, Observer::new(config));
        let mut slices: Vec<SliceStatus> = records.iter().map(|slice| observer.status(slice)).collect();
        status::add_utilisation(&mut slices, &self.nvml);
        let card = |status: CardStatus| {
            let rates = self.nvml.device(status.nvml_index).and_then(|device| device.utilization_rates());
            Card {
                used: self.nvml.memory_used(status.nvml_index),
                utilisation_percent: rates.ok().map(|rates| rates.gpu.into()),
                status,
            }
        };
        Ok(Snapshot { cards: status::cards(config, &self.survey, &records).into_iter().map(card).collect(), slices })
    }
}

impl Snapshot {
    /// Each slice's part of each of its cards, with that card's position in the slice.
    pub fn parts(&self) -> impl Iterator<Item = (&SliceStatus, usize, &GpuStatus)> {
        self.slices.iter().flat_map(|slice| slice.gpus.iter().enumerate().map(move |(at, gpu)| (slice, at, gpu)))
    }
}
