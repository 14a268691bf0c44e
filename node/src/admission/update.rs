//! Changes a running slice.

use super::commit;
use crate::config::Config;
use crate::driver::Survey;
use crate::events::{self, Event, Kind};
use crate::placement::{Host, check_most};
use crate::request::Request;
use crate::slice::{self, Slice};
use crate::state::{self, Store, Transaction, queue};
use crate::system::Moment;
use crate::units::Bytes;
use crate::{Error, Result, log};

pub struct Updated {
    pub before: Slice,
    pub after: Slice,
}

/// Sets the keys that `change` has, of memory, compute, weight and priority, on the slice that `name` means. Growth is
/// admitted like a new request. When this returns, the slice's limiters and its neighbours' have been woken.
pub fn update(config: &Config, name: &str, change: &Request) -> Result<Updated> {
    if change.devices.is_some() || change.count.is_some() || change.wait.is_some() {
        return Err(Error::refused("only memory, compute, weight and priority can change in a running slice"));
    }
    let arrived = Moment::now();
    // Only growth depends on the driver's figures, so any other change works while NVML does not.
    let mut survey = Survey::known(config)?;
    loop {
        let mut needed = arrived;
        let updated = Store::new(config).transact(|transaction| {
            needed = needed.max(slice::last_shrink(transaction.slices()));
            let is_outdated = survey.taken < needed && may_grow(transaction, name, change, &survey)?;
            (!is_outdated).then(|| apply(transaction, name, change, &survey, arrived)).transpose()
        })?;
        match updated {
            Some(updated) => return Ok(updated),
            None => survey = Survey::since(config, needed)?,
        }
    }
}

/// Whether the change asks for more memory on some card than the slice has reserved there.
fn may_grow(transaction: &Transaction, name: &str, change: &Request, survey: &Survey) -> Result<bool> {
    let slice = state::find(transaction.slices(), name)?;
    Ok(slice.gpus.iter().enumerate().any(|(position, gpu)| {
        let Ok(card) = survey.inventory.card(gpu.uuid) else { return true };
        change.memory_at(position).and_then(|memory| memory.on(card.memory)) > gpu.memory
    }))
}

fn apply(
    transaction: &mut Transaction,
    name: &str,
    change: &Request,
    survey: &Survey,
    arrived: Moment,
) -> Result<Updated> {
    let config = transaction.store.config;
    let before = state::find(transaction.slices(), name)?.clone();
    let survey = &commit::with_ledgers(transaction, survey);
    let host = Host::new(config, &survey.inventory, &survey.outside, transaction.slices())
        .with_queue(&queue::awaited_before(transaction, arrived)?);
    let used = state::ledger::Reader::new(transaction.store).usage(&before).unwrap_or_default();
    let after = changed(&before, change, &host, config, &used.gpus.map(|gpu| Bytes(gpu.used_bytes)))
        .inspect_err(|why| Event::of(&before, Kind::Refused, &format!("update: {why}")).record(config))?;
    // Refusals so far were under the old limit, and their event comes first.
    events::note_refusals(transaction.store, [&before]);
    commit::save(transaction, survey, std::slice::from_ref(&after))?;
    if let Some(changes) = after.changes_since(&before) {
        Event::of(&after, Kind::Changed, &changes).record(config);
        log!(Info, "changed {}: {}", after.id, after.summary());
    }
    Ok(Updated { before, after })
}

fn changed(slice: &Slice, change: &Request, host: &Host, config: &Config, used: &[Bytes]) -> Result<Slice> {
    let request = change.clone().or(&slice.as_request());
    request.check_lists(slice.gpus.len())?;
    check_most(&request, slice.gpus.len(), &config.max_request.request)?;

    let mut after = slice.clone();
    after.earlier_memory.resize(slice.gpus.len(), Bytes(0));
    for (position, gpu) in after.gpus.iter_mut().enumerate() {
        if change.memory.is_none() {
            // Its memory was admitted once, under rules that may have been others.
            gpu.compute = request.compute_at(position);
            continue;
        }
        let room = host.room(gpu.uuid)?;
        let part = host.part(&request, position, room.card)?;
        let earlier = &mut after.earlier_memory[position];
        *earlier = gpu.memory.unwrap_or(room.card.memory).max(*earlier);
        // What the slice holds beyond its limit, or with none, is counted as outside memory. A limit takes that over.
        let limit = gpu.memory.unwrap_or_default();
        let held = limit + (used[position].min(*earlier) - limit).min(room.outside);
        let growth = part.memory.unwrap_or_default() - held;
        if !room.admits(growth) {
            let free = room.describe();
            return Err(Error::no_room(format!("no room for {growth} more ({free})"))
                .with_cure("ask for less, or shrink another slice"));
        }
        if part.memory.unwrap_or_default() < limit || (gpu.memory.is_none() && part.memory.is_some()) {
            after.shrunk = Some(Moment::now());
        }
        *gpu = part;
    }
    after.cap_only_when_shared = request.cap_only_when_shared;
    after.weight = request.weight.unwrap_or(slice.weight);
    after.priority = request.priority.unwrap_or(slice.priority);
    Ok(after)
}
