//! Video memory objects: allocating, sharing and freeing them.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::abi::{Duplicate, Handle, Migration, Status, status};
use crate::account::Usage;
use crate::contents::Contents;
use crate::host_memory::Window;
use crate::machine::{Card, Machine};
use crate::objects::{Kind, Objects, Place};
use crate::sharing::{Hold, Shared};
use crate::{MIB, PAGE};

/// It stays on the card until its handle is freed and its last mapping is gone.
pub(crate) struct Memory {
    machine: &'static Machine,
    usage: &'static Usage,
    pub card: Card,
    pub bytes: u64,
    /// Set once other references can reach it. Its contents are then one byte in the shared table.
    hold: OnceLock<Hold>,
    contents: Mutex<Contents>,
    /// Whether other devices' drivers could find it by its address.
    is_noted: AtomicBool,
    /// What the CPU sees of it, once it is mapped.
    pub window: OnceLock<Window>,
}

impl Memory {
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets a byte if one is given, and returns it.
    pub fn access(&self, offset: u64, new: Option<u8>) -> u8 {
        if let Some(Hold { memory, .. }) = self.hold.get() {
            new.inspect(|byte| memory.contents.store(*byte, SeqCst));
            return memory.contents.load(SeqCst);
        }
        let mut contents = self.contents();
        let byte = contents.byte(offset);
        *byte = new.unwrap_or(*byte);
        *byte
    }

    pub fn handle_freed(&self, client: Handle, handle: Handle) {
        if let Some(hold) = self.hold.get() {
            hold.memory.withdraw(client, handle);
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match self.hold.take() {
            None => self.machine.release(&self.usage.private, self.bytes),
            Some(hold) => self.machine.let_go(hold),
        }
    }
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
        Ok(self.add_charged(place, card, bytes, OnceLock::new()))
    }

    fn add_charged(&mut self, place: Place, card: Card, bytes: u64, hold: OnceLock<Hold>) -> Handle {
        let contents = Mutex::new(Contents::new(self.next_page_name, bytes));
        self.next_page_name += bytes.div_ceil(PAGE);
        let (machine, usage) = (self.machine, self.usage(&card));
        let memory =
            Memory { machine, usage, card, bytes, hold, contents, is_noted: false.into(), window: OnceLock::new() };
        self.add(place, Kind::Memory(Arc::new(memory)))
    }

    pub fn memory(&self, client: Handle, handle: Handle) -> Result<&Arc<Memory>, Status> {
        match &self.get(client, handle)?.kind {
            Kind::Memory(memory) => Ok(memory),
            _ => Err(status::NOT_SUPPORTED),
        }
    }

    /// libcuda only forgets what it has noted, so a block that was made again must have been noted again.
    pub fn note_address(&self, client: Handle, handle: Handle, is_noted: bool) -> Result<(), Status> {
        if self.memory(client, handle)?.is_noted.swap(is_noted, SeqCst) == is_noted {
            self.report_fault(&format!("the address of block {handle:#x} was noted twice, or its note was lost"));
        }
        Ok(())
    }

    /// Moves memory to where other references can reach it.
    pub fn share(&mut self, client: Handle, handle: Handle) -> Result<&'static Shared, Status> {
        let memory = self.memory(client, handle)?;
        if let Some(hold) = memory.hold.get() {
            return Ok(hold.memory);
        }
        let private = &memory.usage.private;
        // In this order it is never counted twice, which would raise the peak.
        self.machine.release(private, memory.bytes);
        let hold = self.machine.share(self.slot.ticket(), &memory.card, memory.bytes).inspect_err(|_| {
            private.fetch_add(memory.bytes, SeqCst);
        })?;
        hold.memory.contents.store(memory.access(0, None), SeqCst);
        Ok(memory.hold.get_or_init(|| hold).memory)
    }

    pub fn add_reference(&mut self, place: Place, memory: &'static Shared) -> Result<Handle, Status> {
        let card = place.card.filter(|card| card.index == memory.card()).ok_or(status::INVALID_OBJECT_PARENT)?;
        let hold = memory.hold(self.slot.ticket())?;
        Ok(self.add_charged(place, card, memory.bytes(), hold.into()))
    }

    pub fn duplicate(&mut self, request: &Duplicate) -> Result<Handle, Status> {
        let place = self.place(request.client, request.parent, request.handle)?;
        let memory = match self.share(request.source_client, request.source) {
            Err(status::INVALID_CLIENT) => self.machine.shared_as(request.source_client, request.source)?,
            own => own?,
        };
        self.add_reference(place, memory)
    }

    pub fn migrate(&self, card: &Card, pages: &Migration) -> Result<(), Status> {
        let managed = &self.usage(card).managed;
        self.machine.release(managed, pages.leaving);
        if self.machine.charge(card, managed, pages.arriving) { Ok(()) } else { Err(status::NO_MEMORY) }
    }
}
