//! One process's clients, each a tree of objects.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{Handle, Status, status};
use crate::account::{Slot, Usage};
use crate::machine::{Card, Machine};
use crate::{MIB, PAGE};

pub(crate) enum Kind {
    Client,
    Device,
    Subdevice,
    Group {
        compute: bool,
    },
    Channel,
    Memory {
        bytes: u64,
    },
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
}

impl Objects {
    pub fn new(machine: &'static Machine, slot: &'static Slot) -> Self {
        Self { machine, slot, objects: BTreeMap::new(), next_handle: 0xcaf0_0000 }
    }

    pub fn usage(&self, card: &Card) -> &'static Usage {
        &self.slot.cards[card.index]
    }

    pub fn get(&self, client: Handle, handle: Handle) -> Result<&Object, Status> {
        self.objects.get(&(client, client)).ok_or(status::INVALID_CLIENT)?;
        self.objects.get(&(client, handle)).ok_or(status::OBJECT_NOT_FOUND)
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

    pub fn add_group(&mut self, place: Place, compute: bool) -> Result<Handle, Status> {
        let card = place.card.ok_or(status::INVALID_OBJECT_PARENT)?;
        self.usage(&card).contexts.fetch_add(compute.into(), SeqCst);
        Ok(self.add(place, Kind::Group { compute }))
    }

    /// Allocates video memory, and leaves in `size` what the card gave.
    pub fn add_memory(&mut self, place: Place, size: &mut u64) -> Result<Handle, Status> {
        let card = place.card.ok_or(status::INVALID_OBJECT_PARENT)?;
        let page = if *size > MIB { PAGE } else { 4096 };
        let bytes = size.checked_next_multiple_of(page).filter(|bytes| *bytes > 0).ok_or(status::INVALID_ARGUMENT)?;
        if !self.machine.charge(&card, &self.usage(&card).private, bytes) {
            return Err(status::NO_MEMORY);
        }
        *size = bytes;
        Ok(self.add(place, Kind::Memory { bytes }))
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
            (Kind::Memory { bytes }, Some(card)) => self.machine.release(&self.usage(&card).private, bytes),
            (Kind::Group { compute: true }, Some(card)) => _ = self.usage(&card).contexts.fetch_sub(1, SeqCst),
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
