//! Changes a running slice.

use crate::config::Config;
use crate::driver::Survey;
use crate::events::{self, Event, Kind};
use crate::placement::{Host, check_most};
use crate::request::{Memory, PerGpu, Request};
use crate::slice::Slice;
use crate::state::{self, Store, queue};
use crate::system::Moment;
use crate::units::{Bytes, Percent};
use crate::{Error, Result, log};

pub struct Updated {
    pub before: Slice,
    pub after: Slice,
}

/// Sets the keys that `change` has, of memory, compute, weight and priority, on the slice that `name` means. Growth is
/// admitted like a new request. When this returns, the slice's limiters and its neighbours' have been woken.
pub fn update(config: &Config, name: &str, change: &Request) -> Result<Updated> {
    if change.devices.is_some() || change.count.is_some() || change.wait.is_some() {
        return Err(Error::Refused("only memory, compute, weight and priority can change in a running slice".into()));
    }
    let arrived = Moment::now();
    let survey = if change.memory.is_some() { Survey::fresh(config) } else { Survey::any(config) }?;
    Store::new(config).transact(|transaction| {
        let before = state::find(transaction.slices(), name)?.clone();
        let host = Host::new(config, &survey.inventory, &survey.outside, transaction.slices())
            .with_queue(&queue::awaited_before(transaction, arrived)?);
        let used = state::ledger::Reader::new(transaction.store).usage(&before).unwrap_or_default();
        let after = changed(&before, change, &host, config, &used.gpus.map(|gpu| Bytes(gpu.used_bytes)))
            .inspect_err(|why| Event::of(&before, Kind::Refused, &format!("update: {why}")).record(config))?;
        // Refusals so far were under the old limit, and their event comes first.
        events::note_refusals(transaction.store, [&before]);
        transaction.save(after.clone())?;
        if let Some(changes) = after.changes_since(&before) {
            Event::of(&after, Kind::Changed, &changes).record(config);
            log!(Info, "changed {}: {}", after.id, after.summary());
        }
        Ok(Updated { before, after })
    })
}

fn changed(slice: &Slice, change: &Request, host: &Host, config: &Config, used: &[Bytes]) -> Result<Slice> {
    fn listed<T>(values: impl Iterator<Item = T>) -> Option<PerGpu<T>> {
        Some(PerGpu { listed: values.map(Some).collect(), rest: None })
    }
    let request = change.clone().or(&Request {
        memory: listed(slice.gpus.iter().map(|gpu| gpu.memory.map_or(Memory::Unlimited, Memory::Size))),
        compute: listed(slice.gpus.iter().map(|gpu| gpu.compute.unwrap_or(Percent(100)))),
        cap_only_when_shared: slice.cap_only_when_shared,
        weight: Some(slice.weight),
        priority: Some(slice.priority),
        ..Request::default()
    });
    request.check_lists(slice.gpus.len())?;
    check_most(&request, slice.gpus.len(), &config.max_request.request)?;

    let mut after = slice.clone();
    after.earlier_memory.resize(slice.gpus.len(), Bytes(0));
    for (position, gpu) in after.gpus.iter_mut().enumerate() {
        let room = host.room(gpu.uuid)?;
        let part = host.part(&request, position, room.card)?;
        // What a slice with no limit holds is counted as outside memory, and its first limit takes that over.
        let held = gpu.memory.unwrap_or(used[position].min(room.outside));
        let growth = part.memory.unwrap_or_default() - held;
        if !room.admits(growth) {
            let free = room.describe();
            return Err(Error::NoRoom(format!(
                "no room for {growth} more ({free}); ask for less, or shrink another slice"
            )));
        }
        let earlier = &mut after.earlier_memory[position];
        *earlier = gpu.memory.unwrap_or(room.card.memory).max(*earlier);
        *gpu = part;
    }
    after.cap_only_when_shared = request.cap_only_when_shared;
    after.weight = request.weight.unwrap_or(slice.weight);
    after.priority = request.priority.unwrap_or(slice.priority);
    Ok(after)
}
