//! One process's clients, each a tree of objects.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::abi::{Handle, Status, status};
use crate::account::{Slot, Usage};
use crate::addresses::Addresses;
use crate::channels::Group;
use crate::copy_engine::CopyEngine;
use crate::fifo::Channel;
use crate::host_memory::Pinned;
use crate::machine::{Card, MAX_CARDS, Machine};
use crate::memory::Memory;
use crate::needs::Needs;

pub(crate) enum Kind {
    Client,
    Device,
    Subdevice,
    /// A channel group of the compute engine.
    Group(Group),
    CopyGroup {
        scheduled: bool,
    },
    Channel(Channel),
    CopyObject {
        class: u32,
    },
    /// The registers by which a program rings the doorbell.
    Usermode,
    Memory(Arc<Memory>),
    Pinned(Arc<Pinned>),
    /// Holds nothing that is simulated.
    Other,
}

pub(crate) struct Object {
    pub parent: Handle,
    pub card: Option<Card>,
    pub kind: Kind,
    pub children: BTreeSet<Handle>,
}

pub(crate) struct Objects {
    pub machine: &'static Machine,
    pub slot: &'static Slot,
    /// By client and handle.
    objects: BTreeMap<(Handle, Handle), Object>,
    next_handle: Handle,
    pub reaped_at_ns: u64,
    /// Descriptors of cards' nodes that were tied to the control node.
    pub registered_nodes: BTreeSet<RawFd>,
    pub addresses: Addresses,
    pub needs: Needs,
    pub copy_engine: CopyEngine,
    pub next_page_name: u64,
    /// For each card, how many reads and writes it has done.
    pub accesses: [u64; MAX_CARDS],
}

impl Objects {
    pub fn new(machine: &'static Machine, slot: &'static Slot) -> Self {
        Self {
            machine,
            slot,
            objects: BTreeMap::new(),
            next_handle: 0xcaf0_0000,
            reaped_at_ns: 0,
            registered_nodes: BTreeSet::new(),
            addresses: Addresses::default(),
            needs: Needs::default(),
            copy_engine: CopyEngine::default(),
            // Other processes' pages, which a swap file may hold too, have other names.
            next_page_name: slot.ticket().0 << 32,
            accesses: [0; MAX_CARDS],
        }
    }

    pub fn usage(&self, card: &Card) -> &'static Usage {
        &self.slot.cards[card.index]
    }

    pub fn get(&self, client: Handle, handle: Handle) -> Result<&Object, Status> {
        self.objects.get(&(client, client)).ok_or(status::INVALID_CLIENT)?;
        self.objects.get(&(client, handle)).ok_or(status::OBJECT_NOT_FOUND)
    }

    pub fn get_mut(&mut self, client: Handle, handle: Handle) -> Result<&mut Object, Status> {
        self.get(client, handle)?;
        self.objects.get_mut(&(client, handle)).ok_or(status::OBJECT_NOT_FOUND)
    }

    pub fn card_of(&self, client: Handle, handle: Handle) -> Result<Card, Status> {
        self.get(client, handle)?.card.ok_or(status::INVALID_OBJECT_PARENT)
    }

    pub fn add_client(&mut self) -> Handle {
        let client = self.machine.new_client_handle();
        self.objects
            .insert((client, client), Object { parent: 0, card: None, kind: Kind::Client, children: BTreeSet::new() });
        client
    }

    /// Checks the place of a new object. The caller may choose its handle, or leave it to us with zero.
    pub fn place(&mut self, client: Handle, parent: Handle, handle: Handle) -> Result<Place, Status> {
        let card = self.get(client, parent)?.card;
        if handle == 0 {
            self.next_handle += 1;
            return self.place(client, parent, self.next_handle);
        }
        if self.objects.contains_key(&(client, handle)) {
            return Err(status::INSERT_DUPLICATE_NAME);
        }
        Ok(Place { client, parent, handle, card })
    }

    pub fn add(&mut self, place: Place, kind: Kind) -> Handle {
        let Place { client, parent, handle, card } = place;
        if let Some(parent) = self.objects.get_mut(&(client, parent)) {
            parent.children.insert(handle);
        }
        self.objects.insert((client, handle), Object { parent, card, kind, children: BTreeSet::new() });
        handle
    }

    pub fn add_device(&mut self, place: Place, instance: u32) -> Result<Handle, Status> {
        let card = self.machine.cards().iter().find(|card| card.minor == instance).ok_or(status::INVALID_ARGUMENT)?;
        if !self.machine.is_granted(card) {
            return Err(status::INSUFFICIENT_PERMISSIONS);
        }
        Ok(self.add(Place { card: Some(*card), ..place }, Kind::Device))
    }

    /// Frees an object and all below it.
    pub fn free(&mut self, client: Handle, handle: Handle) -> Result<(), Status> {
        for child in self.get(client, handle)?.children.clone() {
            self.free(client, child)?;
        }
        let object = self.objects.remove(&(client, handle)).ok_or(status::OBJECT_NOT_FOUND)?;
        if let Some(parent) = self.objects.get_mut(&(client, object.parent)) {
            parent.children.remove(&handle);
        }
        match (object.kind, object.card) {
            (Kind::Memory(memory), _) => memory.handle_freed(client, handle),
            (Kind::Group(_), Some(card)) => self.group_freed(&card, client, handle),
            (Kind::Channel(_), _) => self.channels_changed(client, object.parent),
            _ => {}
        }
        Ok(())
    }
}

/// A free handle under a parent that exists.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub client: Handle,
    pub parent: Handle,
    pub handle: Handle,
    pub card: Option<Card>,
}
