//! Makes the slices that a container needs, at once or when there is room.

use super::wait::{ASK_DRIVER_EVERY, Sleep, Waiting};
use super::{Applicant, NO_ROOM_CURE, commit, plan};
use crate::bundle::Role;
use crate::config::Config;
use crate::driver::{Inventory, Survey};
use crate::events::{Event, Kind};
use crate::slice::{self, Slice};
use crate::state::{Store, Transaction, queue};
use crate::system::Moment;
use crate::text::excerpt;
use crate::{Error, ErrorKind, Result, log};

pub struct Reservation {
    pub inventory: Inventory,
    /// One for a tenant; any number for a sandbox.
    pub slices: Vec<Slice>,
}

enum Attempt {
    Placed(Vec<Slice>),
    NeedsSurveySince(Moment),
    Waits {
        sleep: Sleep,
        /// It would fit if memory that no reservation covers were freed.
        for_outsiders: bool,
    },
}

/// Finds or makes each slice that the container needs, or none. Under `wait` it blocks until there is room.
pub fn reserve(config: &Config, applicant: &Applicant) -> Result<Reservation> {
    let mut waiting = Waiting::of(applicant);
    let mut survey = Survey::any(config)?;
    // How new the driver's figures must be, if they decide anything.
    let mut since = applicant.arrived;
    loop {
        let looked = Store::new(config).transact(|it| look(it, applicant, &survey, since, waiting.as_mut()));
        let outcome = match looked {
            Ok(Attempt::Placed(slices)) => return Ok(Reservation { inventory: survey.inventory, slices }),
            Ok(Attempt::NeedsSurveySince(moment)) => Survey::since(config, moment).map(|newer| survey = newer),
            Ok(Attempt::Waits { sleep, for_outsiders }) => {
                let has_changed = sleep.take(for_outsiders.then_some(ASK_DRIVER_EVERY));
                // Those that only poll the driver share its answers.
                since = if has_changed { Moment::now() } else { since.max(Moment::now() - ASK_DRIVER_EVERY) };
                Ok(())
            }
            Err(error) => Err(error),
        };
        match (outcome, &mut waiting) {
            (Err(why), Some(waiting)) if why.kind == ErrorKind::Unavailable => {
                waiting.note(why)?;
                if !waiting.is_queued() {
                    // With a ticket it keeps its turn, and can be cancelled.
                    let cards = || plan::usable_cards(config, applicant, &survey.inventory);
                    let _ = Store::new(config).tidy(|transaction| waiting.queue(transaction, cards).map(drop));
                }
                waiting.rest();
                since = since.max(Moment::now() - ASK_DRIVER_EVERY);
            }
            (outcome, _) => outcome?,
        }
    }
}

/// One attempt, and what follows if it finds no room.
fn look(
    transaction: &mut Transaction,
    applicant: &Applicant,
    survey: &Survey,
    since: Moment,
    waiting: Option<&mut Waiting>,
) -> Result<Attempt> {
    let config = transaction.store.config;
    waiting.as_deref().map(Waiting::check).transpose()?;
    let survey = &commit::with_ledgers(transaction, survey);
    let is_old = survey.taken < since;
    match (attempt(transaction, applicant, survey, since, waiting.is_none()), waiting) {
        (Err(why), Some(waiting)) if why.kind == ErrorKind::NoRoom => {
            // While reservations alone keep it out, the driver is not asked.
            let for_outsiders = !survey.outside.is_empty() && {
                let mut without = survey.clone();
                without.outside.clear();
                without.borrowed.clear();
                let awaited = queue::awaited_before(transaction, applicant.arrived)?;
                plan::plan(config, applicant, &without, transaction.slices(), &awaited).is_ok()
            };
            if is_old && (for_outsiders || !waiting.is_queued()) {
                return Ok(Attempt::NeedsSurveySince(since));
            }
            let sleep = waiting.queue(transaction, || plan::usable_cards(config, applicant, &survey.inventory))?;
            waiting.note(why)?;
            Ok(Attempt::Waits { sleep, for_outsiders })
        }
        // Nothing is refused on old figures.
        (Err(Error { kind: ErrorKind::NoRoom | ErrorKind::Refused, .. }), _) if is_old => {
            Ok(Attempt::NeedsSurveySince(since))
        }
        (Err(why), None) if why.kind == ErrorKind::NoRoom => Err(why.with_cure(NO_ROOM_CURE)),
        (outcome, _) => outcome,
    }
}

/// No memory is reserved on a survey from before `since`, unless it `may_hurry` and leave the check to the hook.
fn attempt(
    transaction: &mut Transaction,
    applicant: &Applicant,
    survey: &Survey,
    since: Moment,
    may_hurry: bool,
) -> Result<Attempt> {
    let config = transaction.store.config;
    if !config.allow_unchecked_driver {
        survey.inventory.check_driver()?;
    }
    let mut members = transaction.slices().iter().flat_map(|slice| &slice.members);
    if members.any(|member| member.container.is(&applicant.container) && member.container.root.is_some()) {
        let id = excerpt(&applicant.container.id);
        return Err(Error::refused(format!("a container with the ID {id} already exists"))
            .with_cure("delete it, or use another ID"));
    }
    let awaited = queue::awaited_before(transaction, applicant.arrived)?;
    let mut plan = plan::plan(config, applicant, survey, transaction.slices(), &awaited)?;
    let needed = since.max(slice::last_shrink(transaction.slices()));
    if plan.needs_new_survey() && survey.taken < needed {
        // With no card to choose, a new figure can only refuse. So the driver is asked while the runtime works.
        let alone = matches!(applicant.role, Role::Tenant(demand) if demand.pod.is_none());
        if !plan.can_be_provisional() || !may_hurry || !alone || needed > applicant.arrived {
            return Ok(Attempt::NeedsSurveySince(needed));
        }
        plan.slices.iter_mut().for_each(|slice| slice.provisional = true);
        Survey::start(config);
    }
    let is_known =
        |slice: &Slice| transaction.slices().iter().any(|old| old.key == slice.key && old.gpus == slice.gpus);
    let news: Vec<bool> = plan.slices.iter().map(|slice| !is_known(slice)).collect();
    commit::save(transaction, survey, &plan.slices)?;
    for (slice, is_news) in plan.slices.iter().zip(news) {
        log!(Info, "placed {}: {}", slice.id, slice.summary());
        if is_news {
            Event::of(slice, Kind::Placed, &slice.summary()).record(config);
        }
    }
    Ok(Attempt::Placed(plan.slices))
}
