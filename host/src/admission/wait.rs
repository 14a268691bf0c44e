//! A request's time in the queue.

use std::os::fd::AsFd;
use std::time::Duration;

use gpuslice_model::application::Application;
use gpuslice_model::moment::Moment;
use gpuslice_model::process::Process;
use gpuslice_model::units::{HostPid, Uuid};
use gpuslice_model::{Error, ErrorKind, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::store::Transaction;
use crate::store::queue::{self, Ticket};
use crate::store::watch::Watch;
use crate::{clock, process};

/// However often the host changes, a waiter rests this long between two looks.
const LEAST_REST: Duration = Duration::from_millis(100);
/// Nothing gives notice when memory outside slices is freed, or when the driver answers again.
pub const ASK_DRIVER_EVERY: Duration = Duration::from_secs(2);
/// For a change that gave no notice, such as that of a writer which was killed half-way.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

pub struct Waiting<'a> {
    application: &'a Application,
    limit: Duration,
    /// Nobody else would use the container: the engine's shim, `gpuslice run`, or for a hook the runtime.
    parent: Option<Process>,
    /// Its ticket, and the cards that could take it.
    place: Option<(Ticket, Vec<Uuid>)>,
    /// What it last waited for.
    why: Option<Error>,
}

/// What can end one sleep.
pub struct Sleep {
    watch: Watch,
    end: Moment,
}

impl<'a> Waiting<'a> {
    /// `None` if the request does not wait.
    pub fn of(application: &'a Application) -> Option<Self> {
        let limit = application.requests.iter().filter_map(|wanted| wanted.request.wait).max()?;
        let parent = process::find(HostPid(std::os::unix::process::parent_id())).ok();
        Some(Self { application, limit, parent, place: None, why: None })
    }

    fn deadline(&self) -> Moment {
        self.application.arrived + self.limit
    }

    pub fn is_queued(&self) -> bool {
        self.place.is_some()
    }

    /// Fails once the wait is over, so that room which comes after that goes to somebody else.
    pub fn check(&self) -> Result<()> {
        let Some(why) = &self.why else { return Ok(()) };
        if clock::now() >= self.deadline() {
            return Err(match why.kind {
                ErrorKind::NoRoom => Error::no_room(format!("{} after waiting {:?}", why.cause, self.limit))
                    .with_cure("ask for less, or wait longer"),
                _ => why.clone(),
            });
        }
        self.check_is_wanted()
    }

    /// Fails once nobody would use the container.
    pub fn check_is_wanted(&self) -> Result<()> {
        let ended = |how| Err(Error::refused(format!("the wait for room has ended: {how}")));
        if self.place.as_ref().is_some_and(|(ticket, _)| ticket.is_cancelled()) {
            return ended("the container was killed or deleted");
        }
        if self.owners().any(|owner| !process::lives(owner)) || has_lost_its_reader() {
            return ended("the program that asked for the container is gone");
        }
        Ok(())
    }

    fn owners(&self) -> impl Iterator<Item = &Process> {
        self.parent.iter().chain([&self.application.holder])
    }

    /// Notes what it waits for, and says so if that is of another kind than before.
    pub fn note(&mut self, why: Error) -> Result<()> {
        let before = self.why.replace(why.clone());
        self.check()?;
        if before.is_none_or(|before| before.kind != why.kind) {
            log::warn!("{} waits: {why}", self.application.container.id);
        }
        Ok(())
    }

    /// Joins the queue, unless it has, and prepares to sleep until something changes on its cards.
    pub fn queue(&mut self, transaction: &Transaction, cards: impl FnOnce() -> Vec<Uuid>) -> Result<Sleep> {
        let (Application { container, arrived, .. }, deadline) = (self.application, self.deadline());
        let place = match self.place.take() {
            Some(place) => place,
            None => {
                let cards = cards();
                (Ticket::take(transaction, container, (*arrived, deadline), cards.clone())?, cards)
            }
        };
        let cards = self.place.insert(place).1.clone();
        let ahead = queue::waiting_before(transaction, *arrived)?;
        let mut watch = Watch::new(transaction.store, ahead.len());
        self.owners().for_each(|owner| watch.add_process(owner));
        let slices = transaction.slices().iter().filter(|slice| cards.iter().any(|&card| slice.on(card).is_some()));
        slices.flat_map(|slice| &slice.members).for_each(|member| watch.add_member(member));
        ahead.iter().filter_map(|waiter| waiter.process.as_ref()).for_each(|process| watch.add_process(process));
        let ends = ahead.iter().filter_map(|waiter| waiter.deadline).chain([clock::now() + LONGEST_SLEEP]);
        Ok(Sleep { watch, end: ends.fold(deadline, Moment::min) })
    }

    /// Sleeps where there is nothing to watch.
    pub fn rest(&self) {
        std::thread::sleep(clock::until(self.deadline()).min(ASK_DRIVER_EVERY / 2));
    }
}

impl Sleep {
    /// Says whether it was a change that ended it.
    pub fn take(self, longest: Option<Duration>) -> bool {
        let began = clock::now();
        let has_changed = self.watch.sleep_until(longest.map_or(self.end, |longest| self.end.min(began + longest)));
        std::thread::sleep(clock::until((began + LEAST_REST).min(self.end)));
        has_changed
    }
}

/// A parent that died before this process could note it shows only as a broken pipe on stderr.
fn has_lost_its_reader() -> bool {
    poll(&mut [PollFd::new(std::io::stderr().as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}
