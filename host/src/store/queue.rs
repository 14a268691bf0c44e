//! The requests that wait for room. A ticket counts while its owner holds a lock on it and its time is not up, so a
//! killed or stopped one blocks nobody for good. A waiting request holds no reservation, so two can never wait for each
//! other.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use gpuslice_model::moment::Moment;
use gpuslice_model::process::Process;
use gpuslice_model::slice::Container;
use gpuslice_model::units::Uuid;
use gpuslice_model::{Error, Result};
use serde::{Deserialize, Serialize};

use super::layout::Store;
use super::transaction::Transaction;
use crate::process::{self, random_key};
use crate::{clock, disk, lock};

const VERSION: u32 = 1;

/// The first release's tickets have none of the optional fields.
#[derive(Serialize, Deserialize)]
pub struct Waiter {
    version: u32,
    arrived: Moment,
    /// The cards that could take the request.
    pub cards: Vec<Uuid>,
    pub deadline: Option<Moment>,
    container: Option<Container>,
    pub process: Option<Process>,
}

/// A place in the queue, kept until this is dropped.
pub struct Ticket {
    path: PathBuf,
    _lock: File,
}

impl Ticket {
    pub fn take(
        transaction: &Transaction,
        container: &Container,
        (arrived, deadline): (Moment, Moment),
        cards: Vec<Uuid>,
    ) -> Result<Self> {
        disk::make_folder(&folder(transaction.store))?;
        let path = folder(transaction.store).join(random_key());
        let (deadline, container, process) = (Some(deadline), Some(container.clone()), Some(process::this()?));
        disk::write_json(&path, &Waiter { version: VERSION, arrived, cards, deadline, container, process })?;
        let lock = lock::try_take(&path).ok_or_else(|| Error::host(format!("cannot lock {}", path.display())))?;
        Ok(Self { path, _lock: lock })
    }

    pub fn is_cancelled(&self) -> bool {
        !self.path.exists()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The requests that arrived before `moment` and still wait. It removes the tickets of the dead and the overdue.
pub fn waiting_before(transaction: &Transaction, moment: Moment) -> Result<Vec<Waiter>> {
    let mut waiters = Vec::new();
    for path in disk::list(&folder(transaction.store))? {
        let waiter = read(&path);
        let is_overdue = waiter.as_ref().and_then(|waiter| waiter.deadline).is_some_and(|end| end <= clock::now());
        if is_overdue || lock::try_take(&path).is_some() {
            let _ = fs::remove_file(path);
            continue;
        }
        waiters.extend(waiter.filter(|waiter| waiter.arrived < moment));
    }
    Ok(waiters)
}

/// The cards that requests which arrived before `moment` wait for.
pub fn awaited_before(transaction: &Transaction, moment: Moment) -> Result<BTreeSet<Uuid>> {
    Ok(waiting_before(transaction, moment)?.into_iter().flat_map(|waiter| waiter.cards).collect())
}

/// Takes the container's request out of the queue, and says whether it was waiting. It needs no lock.
pub fn cancel(store: Store, container: &Container) -> bool {
    let mut was_waiting = false;
    for path in disk::list(&folder(store)).unwrap_or_default() {
        let Some(Waiter { container: Some(theirs), process: Some(process), .. }) = read(&path) else { continue };
        was_waiting |= theirs.is(container) && fs::remove_file(path).is_ok() && process::lives(&process);
    }
    was_waiting
}

fn read(path: &Path) -> Option<Waiter> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub(super) fn folder(store: Store) -> PathBuf {
    store.root.join("queue")
}
