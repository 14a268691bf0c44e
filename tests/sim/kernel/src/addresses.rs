//! The addresses by which a process's cards reach memory, as UVM keeps them.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::abi::{Status, UvmMapTail, status};
use crate::host_memory::Pinned;
use crate::machine::Card;
use crate::memory::Memory;
use crate::objects::{Kind, Objects};

#[derive(Clone)]
pub(crate) enum Target {
    Video(Arc<Memory>),
    Host(Arc<Pinned>),
}

#[derive(Clone)]
struct Mapping {
    length: u64,
    target: Target,
    offset: u64,
}

#[derive(Default)]
pub(crate) struct Addresses {
    /// The cards whose address spaces are registered.
    cards: BTreeSet<usize>,
    /// Lengths by base. Only these can be mapped.
    ranges: BTreeMap<u64, u64>,
    /// By card and address.
    mappings: BTreeMap<(usize, u64), Mapping>,
}

impl Addresses {
    pub fn has_card(&self, card: &Card) -> bool {
        self.cards.contains(&card.index)
    }

    /// What a card finds at an address, and the offset in that.
    pub fn resolve(&self, card: usize, address: u64) -> Option<(&Target, u64)> {
        let ((_, base), mapping) = self.mappings.range((card, 0)..=(card, address)).next_back()?;
        (address - base < mapping.length).then(|| (&mapping.target, mapping.offset + (address - base)))
    }

    /// Makes a mapping that lies across `address` two.
    fn split(&mut self, card: usize, address: u64) {
        let Some((&(_, base), head)) = self.mappings.range_mut((card, 0)..(card, address)).next_back() else { return };
        let before = address - base;
        if before < head.length {
            let tail = Mapping { length: head.length - before, offset: head.offset + before, ..head.clone() };
            head.length = before;
            self.mappings.insert((card, address), tail);
        }
    }

    fn check_range(&self, base: u64, length: u64) -> Result<(), Status> {
        let (start, size) = self.ranges.range(..=base).next_back().ok_or(status::INVALID_ADDRESS)?;
        let inside = length > 0 && (base - start).saturating_add(length) <= *size;
        if inside && (base | length).is_multiple_of(4096) { Ok(()) } else { Err(status::INVALID_ADDRESS) }
    }

    pub fn create_range(&mut self, base: u64, length: u64) -> Result<(), Status> {
        let end = base.checked_add(length).filter(|_| base > 0 && length > 0).ok_or(status::INVALID_ADDRESS)?;
        if self.ranges.range(..end).next_back().is_some_and(|(start, size)| start + size > base) {
            return Err(status::ADDRESS_IN_USE);
        }
        self.ranges.insert(base, length);
        Ok(())
    }
}

impl Objects {
    pub fn card_with(&self, uuid: [u8; 16]) -> Result<Card, Status> {
        self.machine.cards().iter().find(|card| card.uuid == uuid).copied().ok_or(status::INVALID_DEVICE)
    }

    pub fn registered_card(&self, uuid: [u8; 16]) -> Result<Card, Status> {
        Some(self.card_with(uuid)?).filter(|card| self.addresses.has_card(card)).ok_or(status::INVALID_DEVICE)
    }

    pub fn register_card(&mut self, uuid: [u8; 16]) -> Result<(), Status> {
        let card = self.card_with(uuid)?;
        if self.addresses.cards.insert(card.index) { Ok(()) } else { Err(status::INVALID_DEVICE) }
    }

    /// All of the card's mappings go with its address space.
    pub fn unregister_card(&mut self, uuid: [u8; 16]) -> Result<(), Status> {
        let card = self.registered_card(uuid)?;
        self.clear(card.index, 0, u64::MAX);
        self.addresses.cards.remove(&card.index);
        Ok(())
    }

    /// Maps `length` bytes of an object, from `offset`, in the place of whatever was there.
    pub fn map(&mut self, uuid: [u8; 16], [base, length, offset]: [u64; 3], of: &UvmMapTail) -> Result<(), Status> {
        let card = self.registered_card(uuid)?.index;
        self.addresses.check_range(base, length)?;
        let (target, size) = match &self.get(of.client, of.memory)?.kind {
            Kind::Memory(memory) => (Target::Video(memory.clone()), memory.bytes),
            Kind::Pinned(pinned) => (Target::Host(pinned.clone()), pinned.length()),
            // The simulated card never touches the host memory that the driver gives out.
            Kind::Other => return Ok(()),
            _ => return Err(status::INVALID_ARGUMENT),
        };
        if offset.saturating_add(length) > size {
            return Err(status::INVALID_OFFSET);
        }
        self.clear(card, base, base + length);
        if let Target::Video(memory) = &target {
            self.needs.note_mapped(card, base, memory, offset);
        }
        self.addresses.mappings.insert((card, base), Mapping { length, target, offset });
        Ok(())
    }

    pub fn unmap(&mut self, uuid: [u8; 16], base: u64, length: u64) -> Result<(), Status> {
        let card = self.registered_card(uuid)?;
        self.addresses.check_range(base, length)?;
        self.clear(card.index, base, base + length);
        Ok(())
    }

    /// Drivers before 590 want the range's length too.
    pub fn free_range(&mut self, base: u64, length: Option<u64>) -> Result<(), Status> {
        let size = self.addresses.ranges.get(&base).filter(|size| length.is_none_or(|length| length == **size));
        let end = base + size.ok_or(status::INVALID_ADDRESS)?;
        self.addresses.ranges.remove(&base);
        self.addresses.cards.clone().into_iter().for_each(|card| self.clear(card, base, end));
        Ok(())
    }

    fn clear(&mut self, card: usize, base: u64, end: u64) {
        self.addresses.split(card, base);
        self.addresses.split(card, end);
        while let Some((&key, mapping)) = self.addresses.mappings.range((card, base)..(card, end)).next() {
            let (address, length) = (key.1, mapping.length);
            self.addresses.mappings.remove(&key);
            self.note_unmapped(card, address, length);
        }
    }
}
