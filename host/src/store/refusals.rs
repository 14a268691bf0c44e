//! Out-of-memory events. A limiter cannot reach the store, so they are made from the counters in its ledger.
//!
//! A file beside the slice's record says how many refusals have had their event. So whoever looks first makes the
//! event, and a program that is refused a million times makes one for each look.

use std::fs;

use gpuslice_model::Result;
use gpuslice_model::slice::{GpuSlice, Member, Slice};
use gpuslice_model::units::Bytes;
use gpuslice_region::ledger::{GpuUsage, Usage};
use serde::{Deserialize, Serialize};

use super::layout::Store;
use super::ledger;
use crate::disk;
use crate::events::{Event, Figures, Kind, Writer};

const VERSION: u32 = 1;
const FILE: &str = "refusals.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct Counts {
    version: u32,
    /// By the GPU's position in the slice.
    refusals: Vec<u64>,
}

impl Counts {
    fn of(slice: &Slice, usage: &Usage) -> Self {
        Self { version: VERSION, refusals: usage.gpus.iter().take(slice.gpus.len()).map(|gpu| gpu.refusals).collect() }
    }

    fn reported(store: Store, slice: &Slice) -> Self {
        let stored = fs::read(store.folder(slice).join(FILE)).ok().and_then(|file| serde_json::from_slice(&file).ok());
        stored.unwrap_or_else(|| Self::of(slice, &Usage::default()))
    }
}

/// Records an event for each slice and card with refusals that have had none.
pub fn note_refusals<'a>(store: Store, slices: impl IntoIterator<Item = &'a Slice>) {
    let ledgers = ledger::Reader::new(store);
    for slice in slices {
        let is_news = ledgers.usage(slice).is_some_and(|usage| {
            usage.gpus.iter().any(|gpu| gpu.refusals > 0) && Counts::of(slice, &usage) != Counts::reported(store, slice)
        });
        if is_news && let Err(error) = report(store, slice, &ledgers) {
            log::info!("the refusals of {} have no event: {error}", slice.id);
        }
    }
}

fn report(store: Store, slice: &Slice, ledgers: &ledger::Reader) -> Result<()> {
    // Both counts are read again under the lock: somebody else may have come first.
    let journal = Writer::lock(store.root)?;
    let Some(usage) = ledgers.usage(slice) else { return Ok(()) };
    let reported = Counts::reported(store, slice);
    // This fails if the slice was released meanwhile, and then its release has made the event.
    disk::write_json(&store.folder(slice).join(FILE), &Counts::of(slice, &usage))?;
    for ((gpu, usage), reported) in slice.gpus.iter().zip(&usage.gpus).zip(reported.refusals) {
        // A count that went down is that of a new ledger.
        match usage.refusals.checked_sub(reported).unwrap_or(usage.refusals) {
            0 => {}
            refusals => journal.append(&event(slice, gpu, usage, refusals))?,
        }
    }
    Ok(())
}

fn event(slice: &Slice, gpu: &GpuSlice, usage: &GpuUsage, refusals: u64) -> Event {
    let (last, peak, index) = (Bytes(usage.last_refused_bytes), Bytes(usage.peak_bytes), gpu.nvml_index);
    let what = if refusals == 1 { last.to_string() } else { format!("{refusals} allocations, the last of {last},") };
    let tightens = |member: &Member| member.own_limits.gpus.iter().any(|(memory, _)| memory.is_some());
    // The ledger counts the driver's refusals with the limiter's, so only the figures tell them apart.
    let limit = match gpu.memory {
        Some(limit) if peak + last <= limit && !slice.tenants().any(tightens) => {
            let or_swap = if gpu.is_borrower() { " or the swap space" } else { "" };
            format!(", and its limit is {limit}, so the card itself{or_swap} may have been full")
        }
        Some(limit) => format!(", and its limit is {limit}"),
        None => ", and with no memory of its own it gets only what is unreserved and free".into(),
    };
    let message = format!("refused {what} on GPU {index}; the slice's peak is {peak}{limit}");
    Event::of(slice, Kind::OutOfMemory, &message).with(Figures {
        nvml_index: Some(index),
        memory_limit_bytes: gpu.memory,
        refusals: Some(refusals),
        ..Figures::default()
    })
}
