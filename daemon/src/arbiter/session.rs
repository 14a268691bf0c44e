//! The arbiter at work, from when it takes the role until it loses it.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use gpuslice_host::devices::DeviceCache;
use gpuslice_host::store::{Store, ledger};
use gpuslice_host::{clock, disk, process};
use gpuslice_model::arbiter::{self, Cards, Tenant, World, lowers};
use gpuslice_model::moment::Moment;
use gpuslice_model::slice::Slice;
use gpuslice_model::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, WatchDescriptor};
use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;

use super::client::{Client, cpu_time};
use super::events::Events;
use super::gauge::Gauge;
use super::host_memory::SwapLimit;
use super::inbox::{Inbox, Message};
use super::records::Records;
use super::space::Allocator;
use crate::shared::{self, Daemon};

/// Deciding takes two or three rounds. After so many, whoever else has rung is heard first.
const MAX_ROUNDS: usize = 8;

pub struct Session<'a> {
    daemon: &'a Daemon,
    store: Store<'a>,
    /// The state folder that it watches.
    folder: File,
    inbox: Inbox,
    records: Records,
    cards: Cards,
    /// Each has the index of its tenant.
    clients: Vec<Client>,
    tenants: Vec<Tenant>,
    by_watch: HashMap<WatchDescriptor, usize>,
    /// The tenants that must be read before the next decision, and those of them that have rung.
    unread: BTreeSet<usize>,
    rung: BTreeSet<usize>,
    /// When the last decision wanted the next.
    next: Option<Moment>,
    gauge: Gauge,
    limit: SwapLimit,
    allocator: Allocator,
    events: Events,
}

impl<'a> Session<'a> {
    pub fn open(daemon: &'a Arc<Daemon>) -> Result<Self> {
        let (root, inbox) = (&daemon.config.state_dir, Inbox::open()?);
        Ok(Self {
            daemon,
            store: Store::new(root),
            folder: File::open(root).map_err(|error| disk::failure("open", root, &error))?,
            records: Records::default(),
            cards: Cards::default(),
            clients: Vec::new(),
            tenants: Vec::new(),
            by_watch: HashMap::new(),
            unread: BTreeSet::new(),
            rung: BTreeSet::new(),
            next: Some(Moment::ZERO),
            gauge: Gauge::start(daemon.clone(), inbox.address.clone())?,
            limit: SwapLimit::new(&daemon.config),
            allocator: Allocator::new(inbox.address.clone()),
            events: Events::start(root.clone())?,
            inbox,
        })
    }

    /// False once the state folder has been replaced.
    pub fn is_current(&self) -> bool {
        let identity = |folder: fs::Metadata| (folder.dev(), folder.ino());
        fs::metadata(self.store.root).map(identity).ok() == self.folder.metadata().map(identity).ok()
    }

    pub fn health(&self) -> Result<()> {
        self.allocator.failure.clone().map_or(Ok(()), Err)
    }

    pub fn work_until(&mut self, end: Moment) -> Result<()> {
        let began = clock::now();
        loop {
            let due = self.clients.iter().filter_map(Client::due).chain(self.next).chain(self.allocator.due()).min();
            let has_mail = self.inbox.wait(due.map_or(end, |due| due.min(end)));
            let now = clock::now();
            if has_mail || due.is_some_and(|due| due <= now) {
                self.wake(now)?;
            }
            if now >= end {
                let has_read_all = self.clients.iter().all(|client| client.swap_file().is_some());
                if has_read_all && self.next.is_none_or(|next| next > now) {
                    *shared::lock(&self.daemon.settled) = began;
                }
                return Ok(());
            }
        }
    }

    fn wake(&mut self, now: Moment) -> Result<()> {
        let began = cpu_time();
        for message in self.inbox.messages() {
            match message {
                Message::Measured { outsiders, asked } => {
                    self.cards.measure(|card| outsiders.get(&card).copied().unwrap_or_default(), asked, now);
                }
                Message::Space { job, bytes, outcome } => {
                    self.allocator.finish(job, bytes, outcome, &self.clients, &mut self.tenants, now);
                }
            }
        }
        self.hear(now);
        let is_due = |client: &Client| client.due().is_some_and(|due| due <= now);
        self.unread.extend((0..self.clients.len()).filter(|&index| is_due(&self.clients[index])));

        for _ in 0..MAX_ROUNDS {
            self.read(now)?;
            self.next = self.decide(now)?;
            if self.unread.is_empty() {
                break;
            }
        }
        if !self.unread.is_empty() {
            self.next = Some(now);
        }
        let rung = std::mem::take(&mut self.rung);
        let cost = (cpu_time() - began) / u32::try_from(rung.len().max(1)).unwrap_or(u32::MAX);
        for index in rung {
            let client = &mut self.clients[index];
            let watch = client.watch;
            client.charge(cost, &self.inbox, now);
            if let Some(watch) = watch.filter(|_| client.watch.is_none()) {
                self.by_watch.remove(&watch);
            }
        }
        Ok(())
    }

    fn hear(&mut self, now: Moment) {
        for event in self.inbox.events() {
            if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                self.unread.extend(0..self.clients.len());
            }
            let Some(&index) = self.by_watch.get(&event.wd) else {
                self.records.hear(&event);
                continue;
            };
            if event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE) {
                self.clients[index].hear_close(now);
            }
            self.unread.insert(index);
            self.rung.insert(index);
        }
    }

    fn read(&mut self, now: Moment) -> Result<()> {
        let ledgers = ledger::Reader::new(self.store);
        for index in std::mem::take(&mut self.unread) {
            let (client, tenant) = (&mut self.clients[index], &mut self.tenants[index]);
            client.listen(self.store, &self.inbox, tenant, now)?;
            if tenant.read == Moment::ZERO {
                self.allocator.take_over(client, tenant, now);
            }
            self.by_watch.extend(client.watch.map(|watch| (watch, index)));
            client.read(&ledgers, tenant, now);
        }
        Ok(())
    }

    /// Decides and publishes, unless the records overtake that. Gives the time by which to decide again.
    fn decide(&mut self, now: Moment) -> Result<Option<Moment>> {
        if self.refresh_records(now)? == Some(true) {
            // A slice that has just begun to ask may take what it likes until the writer has published its policy.
            drop(self.lock()?);
            return Ok(Some(now));
        }
        let allocated = self.tenants.iter().map(|tenant| tenant.allocated).sum();
        let world = World {
            cards: self.cards.all(),
            swap_space: self.limit.at(&self.daemon.config, allocated, now),
            has_space_failed: self.allocator.failure.is_some(),
            now,
            wall_ns: wall_ns(),
        };
        let decision = arbiter::decide(&world, &mut self.tenants);
        for &(index, news) in &decision.news {
            self.events.tell(&self.clients, index, news, now);
        }

        // A reservation is judged by the loans, so none may rise between that and its record.
        let raises = decision.loans.iter().any(|(index, loan)| lowers(loan, &self.tenants[*index].loan));
        let lock = raises.then(|| self.lock()).transpose()?;
        if raises && self.refresh_records(now)?.is_some() {
            return Ok(Some(now));
        }
        for &(index, loan) in &decision.loans {
            if self.clients[index].publish(&mut self.tenants[index], loan, now) {
                self.unread.insert(index);
            }
        }
        drop(lock);

        self.unread.extend(&decision.reread);
        self.allocator.plan(&decision.space, &self.clients, &mut self.tenants, now);
        self.gauge.note(!self.tenants.is_empty(), !decision.loans.is_empty(), decision.measure);
        Ok(decision.next)
    }

    /// The store's. It is waited for in the kernel, and so comes before those of the commands, which poll.
    fn lock(&self) -> Result<File> {
        let root = self.store.root;
        let folder = File::open(root).map_err(|error| disk::failure("open", root, &error))?;
        let locked = retry_on_intr(|| flock(&folder, FlockOperation::LockExclusive));
        locked.map(|()| folder).context(|| format!("cannot lock {}", root.display()))
    }

    /// `None` if they are as they were, and else whether a tenant is new or changed.
    fn refresh_records(&mut self, now: Moment) -> Result<Option<bool>> {
        self.hear(now);
        Ok(self.records.refresh(self.store, &self.inbox)?.then(|| self.follow_records(now)))
    }

    /// Brings the cards and the tenants up to the records. Says whether there is a new tenant.
    fn follow_records(&mut self, now: Moment) -> bool {
        let slices: Vec<&Slice> = self.records.slices.values().map(Arc::as_ref).collect();
        let is_unknown = slices.iter().flat_map(|slice| &slice.gpus).any(|gpu| self.cards.index(gpu.uuid).is_none());
        // Whoever placed a slice has left the driver's word in the cache.
        if let Some(cache) = is_unknown.then(|| DeviceCache::last(self.daemon.config.paths())).flatten() {
            for card in &cache.inventory.cards {
                self.cards.add(card.uuid, card.memory, cache.unaccounted_on(card.uuid));
            }
        }
        let parts = self.cards.follow(&slices, now);

        let (unread, rung) = (std::mem::take(&mut self.unread), std::mem::take(&mut self.rung));
        let earlier = self.clients.drain(..).zip(self.tenants.drain(..)).enumerate();
        let identity = |slice: &Slice| (slice.key.clone(), slice.swap.map(|file| (file.0, file.1)));
        let mut earlier: HashMap<_, _> =
            earlier.map(|(index, both)| (identity(&both.0.slice), (index, both))).collect();
        let mut has_news = false;
        for (slice, parts) in self.records.slices.values().zip(parts) {
            // Each PID namespace has an arbiter of its own.
            let is_ours = slice.members.iter().all(|member| process::is_visible(&member.holder));
            if parts.is_empty() || slice.swap.is_none() || !is_ours {
                continue;
            }
            let known = earlier.remove(&identity(slice));
            let is_new = known.as_ref().is_none_or(|(_, (client, tenant))| {
                !Arc::ptr_eq(&client.slice, slice) || tenant.parts.len() != parts.len()
            });
            let was = |set: &BTreeSet<usize>| known.as_ref().is_some_and(|(index, _)| set.contains(index));
            self.unread.extend((is_new || was(&unread)).then_some(self.clients.len()));
            self.rung.extend(was(&rung).then_some(self.clients.len()));
            has_news |= is_new;
            let (mut client, tenant) = known.map_or_else(|| Client::new(self.store, slice.clone()), |(_, both)| both);
            client.slice = slice.clone();
            self.clients.push(client);
            self.tenants.push(Tenant { parts, priority: slice.priority, is_suspended: slice.is_suspended(), ..tenant });
        }
        for (_, (client, _)) in earlier.into_values() {
            client.watch.into_iter().for_each(|watch| self.inbox.unwatch(watch));
            self.events.forget(&client.slice);
            self.allocator.let_go(client);
        }
        let watches = self.clients.iter().enumerate().filter_map(|(index, client)| Some((client.watch?, index)));
        self.by_watch = watches.collect();
        has_news
    }
}

fn wall_ns() -> u64 {
    let since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
    since_1970.as_nanos().try_into().unwrap_or(u64::MAX)
}
