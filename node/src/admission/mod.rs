//! A slice's life: reserved, attached to a container, changed, released. The shim and the hook both come here.

#![forbid(unsafe_code)]

pub mod commit;
mod plan;
mod role;
mod update;

use std::time::{Duration, Instant};

pub use commit::follow;
pub use plan::Applicant;
pub use role::role;
pub use update::{Updated, update};

use crate::bundle::Role;
use crate::config::Config;
use crate::driver::{Inventory, Survey};
use crate::events::{Event, Kind};
use crate::placement::Host;
use crate::slice::{self, Attachment, Container, Member, Slice};
use crate::state::queue::{self, Ticket};
use crate::state::{Store, Transaction, ledger};
use crate::system::{Moment, Process};
use crate::text::excerpt;
use crate::{Error, Result, log};

/// How often a waiting request looks for room, and how often it asks the driver again.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const SURVEY_EVERY_NS: u64 = 2_000_000_000;

pub struct Reservation {
    pub inventory: Inventory,
    /// One for a tenant; any number for a sandbox.
    pub slices: Vec<Slice>,
}

/// Finds or makes each slice that the container needs, or none. Under `wait` it blocks until there is room.
pub fn reserve(config: &Config, applicant: &Applicant) -> Result<Reservation> {
    let wait = applicant.role.demands().iter().filter_map(|demand| demand.request.wait).max();
    let started = Instant::now();
    let mut survey = Survey::any(config)?;
    let mut ticket = None;
    loop {
        let fresh = survey.taken >= applicant.arrived;
        let may_wait = wait.is_some_and(|wait| started.elapsed() < wait);
        let outcome = Store::new(config).transact(|transaction| {
            let outcome = attempt(transaction, applicant, &survey, wait.is_none());
            if let Err(Error::NoRoom(why)) = &outcome
                && fresh
                && may_wait
                && ticket.is_none()
            {
                log!(Warn, "{} waits: {why}", applicant.container.id);
                let cards = plan::usable_cards(config, applicant, &survey.inventory);
                ticket = Some(Ticket::take(transaction, applicant.arrived, cards)?);
            }
            outcome
        });
        match outcome {
            Ok(Attempt::Placed(slices)) => return Ok(Reservation { inventory: survey.inventory, slices }),
            Ok(Attempt::NeedsSurveySince(moment)) => survey = Survey::since(config, moment)?,
            // Nothing is refused on old figures.
            Err(Error::NoRoom(_) | Error::Refused(_)) if !fresh => survey = Survey::since(config, applicant.arrived)?,
            Err(Error::NoRoom(_)) if may_wait => {
                std::thread::sleep(LOOK_EVERY);
                survey = Survey::since(config, Moment(Moment::now().0.saturating_sub(SURVEY_EVERY_NS)))?;
            }
            Err(Error::NoRoom(why)) => return Err(no_room(&why, wait)),
            Err(error) => return Err(error),
        }
    }
}

enum Attempt {
    Placed(Vec<Slice>),
    NeedsSurveySince(Moment),
}

fn attempt(transaction: &mut Transaction, applicant: &Applicant, survey: &Survey, may_hurry: bool) -> Result<Attempt> {
    let config = transaction.store.config;
    if !config.allow_unchecked_driver {
        survey.inventory.check_driver()?;
    }
    let mut members = transaction.slices().iter().flat_map(|slice| &slice.members);
    if members.any(|member| member.container.is(&applicant.container) && member.container.root.is_some()) {
        let id = excerpt(&applicant.container.id);
        return Err(Error::Refused(format!(
            "a container with the ID {id} already exists; delete it, or use another ID"
        )));
    }
    let awaited = queue::awaited_before(transaction, applicant.arrived)?;
    let mut plan = plan::plan(config, applicant, survey, transaction.slices(), &awaited)?;
    let needed = applicant.arrived.max(slice::last_shrink(transaction.slices()));
    if plan.needs_new_survey() && survey.taken < needed {
        // With no card to choose, a new figure can only refuse. So the driver is asked while the runtime works.
        let alone = matches!(applicant.role, Role::Tenant(demand) if demand.pod.is_none());
        if !plan.can_be_provisional() || !may_hurry || !alone || needed > applicant.arrived {
            return Ok(Attempt::NeedsSurveySince(needed));
        }
        plan.slices.iter_mut().for_each(|slice| slice.provisional = true);
        Survey::start(config);
    }
    for slice in &plan.slices {
        let is_news = !transaction.slices().iter().any(|old| old.key == slice.key && old.gpus == slice.gpus);
        if let Err(error) = transaction.save(slice.clone()) {
            transaction.drop_members(|member| member.holder == applicant.holder);
            return Err(error);
        }
        log!(Info, "placed {}: {}", slice.id, slice.summary());
        if is_news {
            Event::of(slice, Kind::Placed, &slice.summary()).record(config);
        }
    }
    Ok(Attempt::Placed(plan.slices))
}

fn no_room(why: &str, waited: Option<Duration>) -> Error {
    Error::NoRoom(match waited {
        Some(wait) => format!("{why} after waiting {wait:?}; ask for less, or wait longer"),
        None => format!("{why}; ask for less, or set wait=5m"),
    })
}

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
            return Err(Error::Refused(format!("GPU {} cannot be sliced: {why}; use another GPU", gpu.nvml_index)));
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
                let error = no_room(&format!("no GPU has {memory} free ({})", room.describe()), None);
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
    store.transact(|transaction| {
        // The transaction has dropped the dead. What is left to drop is a reservation that a runtime still holds.
        transaction.drop_members(|member| member.container.is(container) && member.attached.is_none());
        Ok(())
    })
}

/// Releases the slices whose containers are gone, and the tickets of requests that were killed while they waited.
pub fn reclaim(config: &Config) -> Result<()> {
    Store::new(config).transact(|transaction| queue::awaited_before(transaction, Moment::ZERO).map(drop))
}
