//! Changes a running slice.

use gpuslice_model::find::find;
use gpuslice_model::moment::Moment;
use gpuslice_model::placement::Placement;
use gpuslice_model::request::Request;
use gpuslice_model::rules::check_max_request;
use gpuslice_model::slice::{self, Slice};
use gpuslice_model::terms::Terms;
use gpuslice_model::units::Bytes;
use gpuslice_model::{Error, Result};

use super::commit;
use crate::clock;
use crate::config::Paths;
use crate::devices::DeviceCache;
use crate::events::{Event, Kind};
use crate::store::{self, Store, Transaction, ledger, queue};

pub struct Updated {
    pub before: Slice,
    pub after: Slice,
}

/// Sets the keys that `change` has, of memory, compute, weight and priority, on the slice that `name` means. Growth is
/// admitted like a new request. When this returns, the slice's limiters and its neighbours' have been woken.
pub fn update(paths: Paths, terms: &Terms, name: &str, change: &Request) -> Result<Updated> {
    if change.devices.is_some() || change.count.is_some() || change.wait.is_some() {
        return Err(Error::refused("only memory, compute, weight and priority can change in a running slice"));
    }
    let arrived = clock::now();
    // Only growth depends on the driver's figures, so any other change works while NVML does not.
    let mut cache = DeviceCache::known(paths)?;
    loop {
        let mut needed = arrived;
        let updated = Store::new(paths.state_dir).transact(|transaction| {
            needed = needed.max(slice::last_shrink(transaction.slices(), clock::now()));
            let is_outdated = cache.taken < needed && may_grow(transaction, name, change, &cache)?;
            (!is_outdated).then(|| apply(transaction, terms, name, change, &cache, arrived)).transpose()
        })?;
        match updated {
            Some(updated) => return Ok(updated),
            None => cache = DeviceCache::since(paths, needed)?,
        }
    }
}

/// Whether the change asks for more memory on some card than the slice has reserved there.
fn may_grow(transaction: &Transaction, name: &str, change: &Request, cache: &DeviceCache) -> Result<bool> {
    let slice = find(transaction.slices(), name)?;
    Ok(slice.gpus.iter().enumerate().any(|(position, gpu)| {
        let Ok(card) = cache.inventory.card(gpu.uuid) else { return true };
        change.memory_at(position).and_then(|memory| memory.on(card.memory)) > gpu.memory
    }))
}

fn apply(
    transaction: &mut Transaction,
    terms: &Terms,
    name: &str,
    change: &Request,
    cache: &DeviceCache,
    arrived: Moment,
) -> Result<Updated> {
    let state_dir = transaction.store.root;
    let before = find(transaction.slices(), name)?.clone();
    let cache = &commit::with_ledgers(transaction, cache);
    let placement = Placement::new(terms, &cache.inventory, &cache.unmanaged_bytes, transaction.slices())
        .with_queue(&queue::awaited_before(transaction, arrived)?);
    let used = ledger::Reader::new(transaction.store).usage(&before).unwrap_or_default();
    let after = changed(&before, change, &placement, terms, &used.gpus.map(|gpu| Bytes(gpu.used_bytes)))
        .inspect_err(|why| Event::of(&before, Kind::Refused, &format!("update: {why}")).record(state_dir))?;
    // Refusals so far were under the old limit, and their event comes first.
    store::note_refusals(transaction.store, [&before]);
    commit::save(transaction, terms, cache, std::slice::from_ref(&after))?;
    if let Some(changes) = after.changes_since(&before) {
        Event::of(&after, Kind::Changed, &changes).record(state_dir);
        log::info!("changed {}: {}", after.id, after.summary());
    }
    Ok(Updated { before, after })
}

fn changed(slice: &Slice, change: &Request, placement: &Placement, terms: &Terms, used: &[Bytes]) -> Result<Slice> {
    let request = change.clone().or(&slice.as_request());
    request.check_lists(slice.gpus.len())?;
    check_max_request(&request, slice.gpus.len(), &terms.max_request)?;

    let mut after = slice.clone();
    after.earlier_memory.resize(slice.gpus.len(), Bytes(0));
    for (position, gpu) in after.gpus.iter_mut().enumerate() {
        if change.memory.is_none() {
            // Its memory was admitted once, under rules that may have been others.
            gpu.compute = request.compute_at(position);
            continue;
        }
        let capacity = placement.capacity(gpu.uuid)?;
        let part = placement.part(&request, position, capacity.card)?;
        let earlier = &mut after.earlier_memory[position];
        *earlier = gpu.memory.unwrap_or(capacity.card.memory).max(*earlier);
        // What the slice holds beyond its limit, or with none, is counted as outside memory. A limit takes that over.
        let limit = gpu.memory.unwrap_or_default();
        let held = limit + (used[position].min(*earlier) - limit).min(capacity.unmanaged_bytes);
        let growth = part.memory.unwrap_or_default() - held;
        if !capacity.admits(growth) {
            let free = capacity.describe();
            return Err(Error::no_room(format!("no room for {growth} more ({free})"))
                .with_cure("ask for less, or shrink another slice"));
        }
        if part.memory.unwrap_or_default() < limit || (gpu.memory.is_none() && part.memory.is_some()) {
            after.shrunk = Some(clock::now());
        }
        *gpu = part;
    }
    after.cap_only_when_shared = request.cap_only_when_shared;
    after.weight = request.weight.unwrap_or(slice.weight);
    after.priority = request.priority.unwrap_or(slice.priority);
    Ok(after)
}
