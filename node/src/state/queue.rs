//! The requests that wait for room. A ticket counts while its owner holds a lock on it, so a killed one blocks nobody.
//! A waiting request holds no reservation, so two can never wait for each other.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Transaction, disk};
use crate::system::{Moment, random_key};
use crate::units::Uuid;
use crate::{Error, Result};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Waiter {
    version: u32,
    arrived: Moment,
    /// The cards that could take the request.
    cards: Vec<Uuid>,
}

/// A place in the queue, kept until this is dropped.
pub struct Ticket {
    path: PathBuf,
    _lock: File,
}

impl Ticket {
    pub fn take(transaction: &Transaction, arrived: Moment, cards: Vec<Uuid>) -> Result<Self> {
        disk::make_folder(&folder(transaction))?;
        let path = folder(transaction).join(random_key());
        disk::write_json(&path, &Waiter { version: VERSION, arrived, cards })?;
        let lock = disk::try_lock(&path).ok_or_else(|| Error::Host(format!("cannot lock {}", path.display())))?;
        Ok(Self { path, _lock: lock })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The cards that requests which arrived before `moment` wait for. It removes the tickets of the dead.
pub fn awaited_before(transaction: &Transaction, moment: Moment) -> Result<BTreeSet<Uuid>> {
    let mut cards = BTreeSet::new();
    for path in disk::list(&folder(transaction))? {
        if disk::try_lock(&path).is_some() {
            let _ = fs::remove_file(path);
            continue;
        }
        let waiter = fs::read(path).ok().and_then(|bytes| serde_json::from_slice::<Waiter>(&bytes).ok());
        cards.extend(waiter.into_iter().filter(|waiter| waiter.arrived < moment).flat_map(|waiter| waiter.cards));
    }
    Ok(cards)
}

fn folder(transaction: &Transaction) -> PathBuf {
    transaction.store.config.state_dir.join("queue")
}
