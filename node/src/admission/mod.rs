//! A slice's life: reserved, attached to a container, changed, released. The shim and the hook both come here.

#![forbid(unsafe_code)]

mod commit;
mod plan;
mod reserve;
mod role;
mod update;
mod wait;

pub use commit::follow;
pub use plan::Applicant;
pub use reserve::{Reservation, reserve};
pub use role::role;
pub use update::{Updated, update};

use crate::config::Config;
use crate::driver::Survey;
use crate::placement::Host;
use crate::slice::{Attachment, Container, Member, Slice};
use crate::state::{Store, ledger, queue};
use crate::system::{Moment, Process};
use crate::{Error, Result};

const NO_ROOM_CURE: &str = "ask for less, or set wait=5m";

/// What the hook finds reserved for its container.
pub enum Attached {
    /// Nothing: there was no shim.
    Unreserved,
    /// There is nothing to mount: it is a sandbox, or another entry for this hook has already run.
    Done,
    Tenant {
        slice: Box<Slice>,
        member: Box<Member>,
        ledger: ledger::Found,
    },
}

/// Hands a reservation from the runtime to the container's first process.
pub fn attach(
    config: &Config,
    container: &Container,
    init: &Process,
    describe: impl Fn(&Slice) -> Result<Attachment>,
) -> Result<Attached> {
    let is_ours =
        |member: &Member| member.container.is(container) && (member.attached.is_none() || member.holder == *init);
    Store::new(config).transact(|transaction| {
        let slices = transaction.slices().iter();
        let ours =
            slices.filter_map(|slice| slice.members.iter().position(is_ours).map(|index| (slice.clone(), index)));
        let mut attached = Attached::Unreserved;
        for (mut slice, index) in ours.collect::<Vec<_>>() {
            attached = Attached::Done;
            if slice.members[index].attached.is_some() {
                continue;
            }
            let is_tenant = !slice.members[index].is_sandbox;
            let ledger = is_tenant.then(|| ledger::provide(transaction.store, &mut slice)).transpose()?;
            slice.members[index].attached = Some(describe(&slice)?);
            slice.members[index].holder = init.clone();
            transaction.save(slice.clone())?;
            if let Some(ledger) = ledger {
                attached =
                    Attached::Tenant { member: slice.members[index].clone().into(), slice: slice.into(), ledger };
            }
        }
        Ok(attached)
    })
}

/// Records why a container's program will not load the limiter.
pub fn note_unloadable(config: &Config, member: &Member, why: String) -> Result<()> {
    Store::new(config).transact(|transaction| {
        let is_it = |other: &Member| other.key == member.key;
        let Some(mut slice) = transaction.slices().iter().find(|slice| slice.members.iter().any(is_it)).cloned() else {
            return Ok(());
        };
        if let Some(attached) = slice.members.iter_mut().find(|other| is_it(other)).and_then(|it| it.attached.as_mut())
        {
            attached.unloadable = Some(why);
        }
        transaction.save(slice)
    })
}

/// Checks a provisional slice against the survey that was started with it, and releases it if it does not fit.
pub fn confirm(config: &Config, slice: &Slice) -> Result<()> {
    if !slice.provisional {
        return Ok(());
    }
    let survey = Survey::since(config, slice.arrived)?;
    if !config.allow_unchecked_driver {
        survey.inventory.check_driver()?;
    }
    for gpu in &slice.gpus {
        if let Some(why) = &survey.inventory.card(gpu.uuid)?.unusable {
            return Err(
                Error::refused(format!("GPU {} cannot be sliced: {why}", gpu.nvml_index)).with_cure("use another GPU")
            );
        }
    }
    if slice.gpus.iter().all(|gpu| survey.outside_on(gpu.uuid).0 == 0) {
        return Ok(());
    }
    Store::new(config).transact(|transaction| {
        let others = transaction.slices().iter().filter(|other| other.key != slice.key);
        let host = Host::new(config, &survey.inventory, &survey.outside, others);
        for gpu in &slice.gpus {
            let (room, memory) = (host.room(gpu.uuid)?, gpu.memory.unwrap_or_default());
            if !room.admits(memory) {
                let error =
                    Error::no_room(format!("no GPU has {memory} free ({})", room.describe())).with_cure(NO_ROOM_CURE);
                transaction.drop_members(|member| slice.members.iter().any(|ours| ours.key == member.key));
                return Err(error);
            }
        }
        Ok(())
    })
}

/// Whether any record, living or not, names the container.
pub fn is_recorded(config: &Config, container: &Container) -> bool {
    let names_it = |slice: &Slice| slice.members.iter().any(|member| member.container.is(container));
    Store::new(config).records().is_ok_and(|(slices, _)| slices.iter().any(names_it))
}

/// Releases what a container that has ended, or was never made, holds. One that still runs keeps its slice.
pub fn release(config: &Config, container: &Container) -> Result<()> {
    let store = Store::new(config);
    if store.is_empty() {
        return Ok(());
    }
    store.tidy(|transaction| {
        // The transaction has dropped the dead. What is left to drop is a reservation that a runtime still holds.
        transaction.drop_members(|member| member.container.is(container) && member.attached.is_none());
        Ok(())
    })
}

/// Releases the slices whose containers are gone, and the tickets of requests that were killed while they waited.
pub fn reclaim(config: &Config) -> Result<()> {
    Store::new(config).tidy(|transaction| queue::waiting_before(transaction, Moment::ZERO).map(drop))
}

/// Ends the container's wait for room, and says whether it was waiting.
pub fn cancel(config: &Config, container: &Container) -> bool {
    queue::cancel(Store::new(config), container)
}
