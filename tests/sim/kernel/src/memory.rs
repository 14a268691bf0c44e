//! Video memory objects: allocating, sharing and freeing them.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{Contents, Duplicate, Handle, Migration, Status, status};
use crate::machine::Card;
use crate::objects::{Kind, Objects, Place};
use crate::sharing::{Hold, Shared};
use crate::{MIB, PAGE};

pub(crate) enum Memory {
    Private { bytes: u64, contents: u8 },
    Shared(Hold),
}

impl Objects {
    /// Allocates video memory, and leaves in `size` what the card gave.
    pub fn add_memory(&mut self, place: Place, size: &mut u64) -> Result<Handle, Status> {
        let card = place.card.ok_or(status::INVALID_OBJECT_PARENT)?;
        let page = if *size > MIB { PAGE } else { 4096 };
        let bytes = size.checked_next_multiple_of(page).filter(|bytes| *bytes > 0).ok_or(status::INVALID_ARGUMENT)?;
        if !self.machine.charge(&card, &self.usage(&card).private, bytes) {
            return Err(status::NO_MEMORY);
        }
        *size = bytes;
        Ok(self.add(place, Kind::Memory(Memory::Private { bytes, contents: 0 })))
    }

    pub fn memory_freed(&self, card: &Card, client: Handle, handle: Handle, memory: Memory) {
        match memory {
            Memory::Private { bytes, .. } => self.machine.release(&self.usage(card).private, bytes),
            Memory::Shared(hold) => self.machine.let_go(hold, client, handle),
        }
    }

    fn memory(&mut self, client: Handle, handle: Handle) -> Result<&mut Memory, Status> {
        match &mut self.get_mut(client, handle)?.kind {
            Kind::Memory(memory) => Ok(memory),
            _ => Err(status::NOT_SUPPORTED),
        }
    }

    /// Moves memory to where other references can reach it.
    pub fn share(&mut self, client: Handle, handle: Handle) -> Result<&'static Shared, Status> {
        let (bytes, contents) = match *self.memory(client, handle)? {
            Memory::Private { bytes, contents } => (bytes, contents),
            Memory::Shared(hold) => return Ok(hold.memory),
        };
        let card = self.card_of(client, handle)?;
        let private = &self.usage(&card).private;
        // In this order it is never counted twice, which would raise the peak.
        self.machine.release(private, bytes);
        let hold = self.machine.share(self.slot.ticket(), &card, bytes).inspect_err(|_| {
            private.fetch_add(bytes, SeqCst);
        })?;
        hold.memory.contents.store(contents, SeqCst);
        *self.memory(client, handle)? = Memory::Shared(hold);
        Ok(hold.memory)
    }

    pub fn add_reference(&mut self, place: Place, memory: &'static Shared) -> Result<Handle, Status> {
        if place.card.is_none_or(|card| card.index != memory.card()) {
            return Err(status::INVALID_OBJECT_PARENT);
        }
        Ok(self.add(place, Kind::Memory(Memory::Shared(memory.hold(self.slot.ticket())?))))
    }

    pub fn duplicate(&mut self, request: &Duplicate) -> Result<Handle, Status> {
        let place = self.place(request.client, request.parent, request.handle)?;
        let memory = match self.share(request.source_client, request.source) {
            Err(status::INVALID_CLIENT) => self.machine.shared_as(request.source_client, request.source)?,
            own => own?,
        };
        self.add_reference(place, memory)
    }

    pub fn contents(&mut self, client: Handle, handle: Handle, request: &mut Contents) -> Result<(), Status> {
        match (self.memory(client, handle)?, request.write != 0) {
            (Memory::Private { contents, .. }, true) => *contents = request.byte,
            (Memory::Private { contents, .. }, false) => request.byte = *contents,
            (Memory::Shared(hold), true) => hold.memory.contents.store(request.byte, SeqCst),
            (Memory::Shared(hold), false) => request.byte = hold.memory.contents.load(SeqCst),
        }
        Ok(())
    }

    pub fn migrate(&self, card: &Card, pages: &Migration) -> Result<(), Status> {
        let managed = &self.usage(card).managed;
        self.machine.release(managed, pages.leaving);
        if self.machine.charge(card, managed, pages.arriving) { Ok(()) } else { Err(status::NO_MEMORY) }
    }
}
