//! The guard: it holds slices to their memory limits by the driver's own figures, from the host.
//!
//! So it sees a program that went round the limiter. `verdict` decides, and this module says when to look and acts.

#![forbid(unsafe_code)]

mod evidence;
mod owners;
mod signal;
mod suspicion;
mod verdict;

use std::collections::{BTreeMap, HashSet};
use std::str::FromStr;
use std::time::Duration;

use evidence::Reading;
use owners::Owners;
use serde::{Deserialize, Serialize};
use suspicion::Suspicion;
use verdict::Excess;

use crate::config::Config;
use crate::driver::{Card, Nvml};
use crate::events::{Event, Figures, Kind};
use crate::slice::{GpuSlice, Slice};
use crate::text::excerpt;
use crate::units::{HostPid, Uuid};
use crate::{Result, log, system};

const PAUSE: Duration = Duration::from_millis(400);
/// One process can take exactly what another frees, so even a steady card's processes are listed this often.
const LIST_EVERY: u32 = 5;
const PAUSE_TO_CONFIRM: Duration = Duration::from_millis(80);

/// What the guard does about a slice that is over its limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Action {
    Off,
    #[default]
    Report,
    Kill,
}

impl FromStr for Action {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "report" => Ok(Self::Report),
            "kill" => Ok(Self::Kill),
            _ => Err(format!("the guard cannot \"{}\": write off, report or kill", excerpt(text))),
        }
    }
}

impl TryFrom<String> for Action {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A slice's key, and one of its cards.
pub type Place = (String, Uuid);

/// What the guard has found, for the metrics.
#[derive(Debug, Clone, Default)]
pub struct Findings {
    pub over_limit: HashSet<Place>,
    /// How many processes it has killed on each card.
    pub kills: BTreeMap<Uuid, u64>,
}

pub struct Guard<'a> {
    config: &'a Config,
    owners: Owners,
    last_readings: Vec<Reading>,
    /// How many looks in a row have found nothing new.
    steady_looks: u32,
    suspicions: BTreeMap<Place, Suspicion>,
    /// Killed, and still on NVML's list while the driver takes their memory back.
    dying: HashSet<HostPid>,
    pub findings: Findings,
}

impl<'a> Guard<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self {
            config,
            owners: Owners::default(),
            last_readings: Vec::new(),
            steady_looks: 0,
            suspicions: BTreeMap::new(),
            dying: HashSet::new(),
            findings: Findings::default(),
        }
    }

    /// How long to wait before the next look.
    pub fn pause(&self) -> Duration {
        if self.is_confirming() { PAUSE_TO_CONFIRM } else { PAUSE }
    }

    fn is_confirming(&self) -> bool {
        self.suspicions.values().any(Suspicion::is_open)
    }

    /// Looks at each card once. A card that does not answer is an error, after the others have been looked at.
    pub fn look(&mut self, nvml: &Nvml, cards: &[Card]) -> Result<()> {
        if self.config.guard == Action::Off {
            return Ok(());
        }
        nvml.check_process_list()?;
        let (mut readings, mut outcome) = (Vec::new(), Ok(()));
        let steady = if self.steady_looks.is_multiple_of(LIST_EVERY) { &[][..] } else { &self.last_readings };
        for card in cards.iter().filter(|card| card.unusable.is_none()) {
            match Reading::take(nvml, card, steady) {
                Ok(reading) => readings.push(reading),
                Err(error) => outcome = Err(error),
            }
        }
        let pids: HashSet<HostPid> = readings.iter().flat_map(|reading| reading.processes.keys()).copied().collect();
        self.dying.retain(|pid| pids.contains(pid));
        if self.is_confirming() {
            self.owners.forget();
        }
        if self.owners.refresh(self.config, &(&pids - &self.dying))? || readings != self.last_readings {
            self.judge(&readings);
            (self.last_readings, self.steady_looks) = (readings, 0);
        } else {
            self.steady_looks = self.steady_looks.wrapping_add(1);
        }
        outcome
    }

    fn judge(&mut self, readings: &[Reading]) {
        let mut earlier = std::mem::take(&mut self.suspicions);
        self.findings.over_limit.clear();
        for reading in readings {
            let Some((slices, card)) = reading.examine(self.config, &self.owners) else { continue };
            for (slice, excess) in slices.into_iter().zip(card.excesses()) {
                let (Some(excess), Some(gpu)) = (excess, slice.on(reading.card)) else { continue };
                let place = (slice.key.clone(), gpu.uuid);
                let mut suspicion = earlier.remove(&place).unwrap_or_default();
                if suspicion.calls_for_action(excess.culprit)
                    && let Some(killed) = act(self.config, slice, gpu, excess)
                {
                    self.dying.insert(killed);
                    *self.findings.kills.entry(gpu.uuid).or_default() += 1;
                }
                if suspicion.is_confirmed() {
                    self.findings.over_limit.insert(place.clone());
                }
                self.suspicions.insert(place, suspicion);
            }
        }
    }
}

/// Kills or reports, and returns the process that it killed.
fn act(config: &Config, slice: &Slice, gpu: &GpuSlice, excess: Excess) -> Option<HostPid> {
    let (used, limit, index) = (excess.used, gpu.memory.unwrap_or_default(), gpu.nvml_index);
    let holds = format!("the slice holds {used} of its {limit} on GPU {index}");
    let (kind, message) = match excess.culprit {
        None => (Kind::OverLimit, format!("{holds}, unless its processes share memory; so none is blamed")),
        Some(pid) => {
            let name = system::name_and_pids(pid).map(|(name, _)| format!(" ({name})")).unwrap_or_default();
            let blame = format!("host PID {pid}{name} went round the limiter: {holds}");
            match (config.guard == Action::Kill).then(|| signal::kill(slice, pid)) {
                Some(Ok(true)) => (Kind::Killed, blame),
                None | Some(Ok(false)) => (Kind::OverLimit, blame),
                Some(Err(error)) => (Kind::OverLimit, format!("{blame}; it is not killed: {error}")),
            }
        }
    };
    log!(Warn, "{kind}: {}: {message}", slice.id);
    let figures = Figures {
        nvml_index: Some(index),
        memory_limit_bytes: gpu.memory,
        memory_used_bytes: Some(used),
        host_pid: excess.culprit,
        refusals: None,
    };
    Event::of(slice, kind, &message).with(figures).record(config);
    excess.culprit.filter(|_| kind == Kind::Killed)
}
