//! The thread that asks the driver what the cards hold beyond the tenants' word. No decision waits for it.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use gpuslice_host::snapshot::Driver;
use gpuslice_host::store::Store;
use gpuslice_host::{clock, devices};
use gpuslice_model::units::{Bytes, Uuid};
use gpuslice_model::{Context, Result};

use super::inbox::{Address, Message};
use crate::health::ErrorLog;
use crate::shared::{Daemon, lock};

const EVERY: Duration = Duration::from_secs(1);
/// The least time between two readings. A reading goes through all ledgers, so it also gets only a part of the time.
const SOON: Duration = Duration::from_millis(100);
const SHARE: u32 = 20;

/// Dropping it ends the thread.
pub struct Gauge {
    wake: SyncSender<()>,
    wishes: Arc<Mutex<Wishes>>,
}

#[derive(Default, Clone, Copy)]
struct Wishes {
    has_tenants: bool,
    /// Since the last reading. A tenant that only claims to have left changes no figure of the card's.
    has_lent: bool,
    is_urgent: bool,
}

impl Gauge {
    pub fn start(daemon: Arc<Daemon>, address: Address) -> Result<Self> {
        let ((wake, woken), wishes) = (mpsc::sync_channel(1), Arc::<Mutex<Wishes>>::default());
        let gauge = Self { wake, wishes: wishes.clone() };
        let work = move || run(&daemon, &address, &woken, &wishes);
        thread::Builder::new().name("gauge".into()).spawn(work).context(|| "cannot start a thread")?;
        Ok(gauge)
    }

    pub fn note(&self, has_tenants: bool, has_lent: bool, is_urgent: bool) {
        let mut wishes = lock(&self.wishes);
        let is_first = has_tenants && !wishes.has_tenants;
        *wishes = Wishes {
            has_tenants,
            has_lent: wishes.has_lent || has_lent,
            is_urgent: wishes.is_urgent || is_urgent || is_first,
        };
        if wishes.is_urgent {
            let _ = self.wake.try_send(());
        }
    }
}

fn run(daemon: &Daemon, address: &Address, woken: &Receiver<()>, wishes: &Mutex<Wishes>) {
    let (store, mut errors) = (Store::new(&daemon.config.state_dir), ErrorLog::default());
    let (mut used, mut told, mut pause) = (Vec::new(), None::<BTreeMap<Uuid, Bytes>>, EVERY);
    while woken.recv_timeout(pause) != Err(RecvTimeoutError::Disconnected) {
        let Some(Driver { nvml, cache }) = daemon.driver.get().filter(|_| lock(wishes).has_tenants) else { continue };
        let cards = &cache.inventory.cards;
        let before = std::mem::replace(&mut used, cards.iter().map(|card| nvml.memory_used(card.nvml_index)).collect());
        let Wishes { has_lent, is_urgent, .. } = {
            let mut wishes = lock(wishes);
            let kept = Wishes { has_tenants: wishes.has_tenants, ..Wishes::default() };
            std::mem::replace(&mut *wishes, kept)
        };
        // A ledger can catch up with the card unheard, so what outsiders seem to hold is asked about until it is gone.
        if before == used && !has_lent && !is_urgent && told.as_ref().is_some_and(BTreeMap::is_empty) {
            continue;
        }
        let (asked, began) = (clock::now(), Instant::now());
        let outcome = measure(|| devices::outsiders(store, nvml, cards), told.as_ref());
        errors.note(&outcome);
        if let Some(outsiders) = outcome.ok().filter(|outsiders| is_urgent || Some(outsiders) != told.as_ref()) {
            told = Some(outsiders.clone());
            address.send(Message::Measured { outsiders, asked });
        }
        pause = EVERY.max(began.elapsed().min(EVERY / 2) * SHARE);
        thread::sleep(SOON);
    }
}

/// Memory that is on its way in or out can look like an outsider's, so a rise counts as far as a second reading agrees.
fn measure(
    read: impl Fn() -> Result<BTreeMap<Uuid, Bytes>>,
    told: Option<&BTreeMap<Uuid, Bytes>>,
) -> Result<BTreeMap<Uuid, Bytes>> {
    let first = read()?;
    if first.iter().all(|(card, bytes)| told.and_then(|told| told.get(card)) >= Some(bytes)) {
        return Ok(first);
    }
    thread::sleep(SOON);
    Ok(read()?.into_iter().filter_map(|(card, bytes)| Some((card, bytes.min(*first.get(&card)?)))).collect())
}
