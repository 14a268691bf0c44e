//! The stand-in kernel's account as JSON.
//!
//! A card's `memory_used_bytes` is all that it holds, managed and exported memory included. A process's is NVML's
//! figure, which leaves out its `managed_bytes`. `busy_ns` is work done, as of `monotonic_ns`, and `queued_ns` work
//! still to do. `faults` counts work that found its memory missing or wrong, and `holding` says whether a thread waits
//! at the step that `hold` named.

use std::sync::atomic::Ordering::SeqCst;

use gpuslice_sim_kernel::machine::{Card, Machine};
use gpuslice_sim_kernel::pids::View;
use serde_json::{Value, json};

pub fn report(machine: &Machine) -> Value {
    let mut view = View::of_caller();
    let cards: Vec<_> = machine.cards().iter().map(|card| card_report(machine, card, &mut view)).collect();
    json!({
        "version": 1,
        "driver_version": machine.driver_version(),
        "opens_to_fail": machine.opens_to_fail().load(SeqCst),
        "faults": machine.faults().load(SeqCst),
        "holding": machine.hold().is_holding(),
        "cards": cards,
    })
}

fn card_report(machine: &Machine, card: &Card, view: &mut View) -> Value {
    let used = machine.settled_use(card);
    let schedule = machine.schedule(card);
    let mut processes = Vec::new();
    for slot in machine.processes() {
        let (usage, used) = (&slot.cards[card.index], machine.used_by(slot, card));
        if usage.contexts.load(SeqCst) == 0 && used == 0 {
            continue;
        }
        let queued_ns = schedule.remaining_ns(slot.ticket());
        processes.push(json!({
            "host_pid": view.pid(slot),
            "container_pid": slot.pid.load(SeqCst),
            "pid_namespace": slot.pid_namespace.load(SeqCst),
            "memory_used_bytes": used,
            "managed_bytes": usage.managed.load(SeqCst),
            "contexts": usage.contexts.load(SeqCst),
            "closed_contexts": usage.closed_contexts.load(SeqCst),
            "times_closed": usage.times_closed.load(SeqCst),
            "time_slice_us": usage.time_slice_us.load(SeqCst),
            "busy_ns": usage.submitted_ns.load(SeqCst).saturating_sub(queued_ns),
            "queued_ns": queued_ns,
        }));
    }
    json!({
        "uuid": card.uuid_text(),
        "nvml_index": card.index,
        "cuda_ordinal": card.slowness,
        "minor": card.minor,
        "memory_total_bytes": card.memory,
        "memory_used_bytes": used,
        "memory_peak_bytes": machine.peak(card),
        "monotonic_ns": schedule.time_ns,
        "busy_ns": schedule.busy_ns,
        "processes": processes,
    })
}
