//! The blocks that can be swapped out, with all that it takes to make them again. Pure.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use gpuslice_region::ledger::Charge;
use gpuslice_region::{GpuUuid, MAX_GPUS};

use crate::driver::{Access, AddressNote, BlockParams, GpuMapping, ObjectId};

/// The card's large page. Smaller blocks are few, and stay.
pub const PAGE: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    OnCard,
    /// On the card and whole, but a request has failed and some of its mappings may be missing.
    Unmapped,
    Out,
}

/// The part of a block that has been copied to the swap space since the process last ran.
#[derive(Clone, Copy, Debug)]
pub struct Saved {
    pub offset: u64,
    pub bytes: u64,
}

pub struct Block {
    pub charge: Charge,
    pub parent: ObjectId,
    pub params: Box<BlockParams>,
    pub notes: Vec<(ObjectId, AddressNote)>,
    pub saved: Option<Saved>,
    place: Place,
    addresses: Vec<(GpuUuid, u64)>,
}

impl Block {
    pub fn place(&self) -> Place {
        self.place
    }

    pub fn unsaved_bytes(&self) -> u64 {
        self.charge.bytes - self.saved.map_or(0, |saved| saved.bytes)
    }

    pub fn is_mapped(&self) -> bool {
        !self.addresses.is_empty()
    }
}

#[derive(Default)]
pub struct Blocks {
    blocks: BTreeMap<ObjectId, Block>,
    /// By card and address. They never overlap.
    mappings: BTreeMap<(GpuUuid, u64), (ObjectId, GpuMapping)>,
    /// UVM's ranges, each by its address with its length.
    ranges: BTreeMap<u64, u64>,
    bytes: [u64; MAX_GPUS],
    out: [u64; MAX_GPUS],
}

impl Blocks {
    pub fn add(&mut self, id: ObjectId, parent: ObjectId, charge: Charge, params: BlockParams) {
        let (notes, saved, addresses) = Default::default();
        let block = Block { charge, parent, params: Box::new(params), notes, saved, place: Place::OnCard, addresses };
        self.blocks.insert(id, block);
        self.bytes[charge.gpu] += charge.bytes;
    }

    /// The block is gone, or will never move.
    pub fn remove(&mut self, id: ObjectId) -> Option<Block> {
        self.set_place(id, Place::OnCard);
        let block = self.blocks.remove(&id)?;
        self.bytes[block.charge.gpu] -= block.charge.bytes;
        block.addresses.iter().for_each(|key| _ = self.mappings.remove(key));
        Some(block)
    }

    pub fn get(&self, id: ObjectId) -> Option<&Block> {
        self.blocks.get(&id)
    }

    pub fn get_mut(&mut self, id: ObjectId) -> Option<&mut Block> {
        self.blocks.get_mut(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ObjectId, &Block)> {
        self.blocks.iter().map(|(&id, block)| (id, block))
    }

    pub fn on(&self, gpu: usize) -> impl Iterator<Item = &Block> {
        self.blocks.values().filter(move |block| block.charge.gpu == gpu)
    }

    /// With those that are out.
    pub fn bytes(&self, gpu: usize) -> u64 {
        self.bytes[gpu]
    }

    pub fn bytes_out(&self, gpu: usize) -> u64 {
        self.out[gpu]
    }

    pub fn set_place(&mut self, id: ObjectId, place: Place) {
        if let Some(block) = self.blocks.get_mut(&id) {
            let out = |place| if place == Place::Out { block.charge.bytes } else { 0 };
            self.out[block.charge.gpu] = self.out[block.charge.gpu] + out(place) - out(block.place);
            block.place = place;
        }
    }

    /// The card's copies are outdated, or gone. None of its blocks is out.
    pub fn forget_copies(&mut self, gpu: usize) {
        self.blocks.values_mut().filter(|block| block.charge.gpu == gpu).for_each(|block| block.saved = None);
    }

    pub fn mappings_of(&self, id: ObjectId) -> Vec<GpuMapping> {
        let addresses = self.get(id).into_iter().flat_map(|block| &block.addresses);
        addresses.filter_map(|key| Some(self.mappings.get(key)?.1)).collect()
    }

    /// An address at which the card can read and write the whole block as it lies in memory.
    pub fn plain_address(&self, id: ObjectId) -> Option<u64> {
        let bytes = self.get(id)?.charge.bytes;
        let is_plain =
            |it: &GpuMapping| (it.offset, it.length, it.access) == (0, bytes, Access::full(it.access.card()));
        self.mappings_of(id).into_iter().find(is_plain).map(|mapping| mapping.address)
    }

    /// The blocks that are mapped anywhere in a span.
    pub fn mapped_in(&self, card: GpuUuid, address: u64, length: u64) -> Vec<(ObjectId, GpuMapping)> {
        let before_end = self.mappings.range((card, 0)..(card, address.saturating_add(length))).rev();
        before_end.map(|(_, &entry)| entry).take_while(|(_, it)| it.address + it.length > address).collect()
    }

    /// The driver has made the mapping, of any object, over whatever lay there.
    pub fn map(&mut self, id: ObjectId, mapping: GpuMapping) {
        let key = (mapping.access.card(), mapping.address);
        self.unmap(key.0, mapping.address, mapping.length);
        if let Some(block) = self.blocks.get_mut(&id) {
            block.addresses.push(key);
            self.mappings.insert(key, (id, mapping));
        }
    }

    pub fn unmap(&mut self, card: GpuUuid, address: u64, length: u64) {
        let end = address.saturating_add(length);
        for (id, old) in self.mapped_in(card, address, length) {
            self.mappings.remove(&(card, old.address));
            self.blocks.entry(id).and_modify(|block| block.addresses.retain(|&key| key != (card, old.address)));
            if old.address < address {
                self.map(id, GpuMapping { length: address - old.address, ..old });
            }
            if let Some(length @ 1..) = (old.address + old.length).checked_sub(end) {
                self.map(id, GpuMapping { address: end, length, offset: old.offset + (end - old.address), ..old });
            }
        }
    }

    pub fn add_range(&mut self, address: u64, length: u64) {
        self.ranges.insert(address, length);
    }

    pub fn free_range(&mut self, address: u64, cards: impl Iterator<Item = GpuUuid>) {
        if let Some(length) = self.ranges.remove(&address) {
            cards.for_each(|card| self.unmap(card, address, length));
        }
    }

    /// The blocks to swap out of a card to free `excess` bytes, and few more. Those that need no copy come first, and
    /// then the largest: whoever takes their room then ends with small ones, and so soon after this process.
    pub fn choose(&self, gpu: usize, excess: u64) -> Vec<ObjectId> {
        let here = self.iter().filter(|(_, block)| block.charge.gpu == gpu && block.place == Place::OnCard);
        let mut blocks: Vec<_> =
            here.map(|(id, block)| (block.unsaved_bytes() > 0, Reverse(block.charge.bytes), id)).collect();
        blocks.sort_unstable();
        let mut left = excess;
        let (mut chosen, passed): (Vec<_>, Vec<_>) = blocks
            .into_iter()
            .partition(|&(_, Reverse(bytes), _)| left.checked_sub(bytes).map(|rest| left = rest).is_some());
        if let Some(last) =
            passed.into_iter().min_by_key(|&(needs_copy, Reverse(bytes), _)| (bytes, needs_copy)).filter(|_| left > 0)
        {
            // It overshoots, and so may make others needless.
            let mut spare = last.1.0 - left;
            chosen.reverse();
            chosen.retain(|&(_, Reverse(bytes), _)| spare.checked_sub(bytes).map(|rest| spare = rest).is_none());
            chosen.push(last);
            chosen.sort_unstable();
        }
        chosen.into_iter().map(|(.., id)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::plain_block;

    const CARD: GpuUuid = GpuUuid([7; 16]);

    fn id(handle: u32) -> ObjectId {
        ObjectId { client: 1, handle }
    }

    /// Each block's handle is its size.
    fn of_sizes(sizes: &[u32]) -> Blocks {
        let mut blocks = Blocks::default();
        for &size in sizes {
            blocks.add(id(size), id(0), Charge { gpu: 0, bytes: size.into() }, plain_block(1, size.into()));
        }
        blocks
    }

    fn mapping(address: u64, length: u64, offset: u64) -> GpuMapping {
        GpuMapping { address, length, offset, access: Access::full(CARD) }
    }

    fn chosen(blocks: &Blocks, excess: u64) -> Vec<u32> {
        blocks.choose(0, excess).into_iter().map(|id| id.handle).collect()
    }

    #[test]
    fn no_more_blocks_leave_than_are_needed() {
        let blocks = of_sizes(&[2, 4, 10, 100]);
        assert_eq!(chosen(&blocks, 14), [10, 4]);
        assert_eq!(chosen(&blocks, 11), [10, 2]);
        assert_eq!(chosen(&blocks, 40), [100]);
        assert_eq!(chosen(&blocks, 1000), [100, 10, 4, 2]);
        assert_eq!(chosen(&blocks, 0), []);
    }

    #[test]
    fn blocks_that_were_copied_ahead_leave_first() {
        let mut blocks = of_sizes(&[2, 4, 6]);
        blocks.get_mut(id(2)).unwrap().saved = Some(Saved { offset: 0, bytes: 2 });
        assert_eq!(chosen(&blocks, 8), [2, 6]);
        assert_eq!(chosen(&blocks, 6), [2, 4]);
    }

    #[test]
    fn a_hole_in_a_mapping_leaves_both_ends_at_their_offsets() {
        let mut blocks = of_sizes(&[30]);
        blocks.map(id(30), mapping(100, 30, 0));
        assert_eq!(blocks.plain_address(id(30)), Some(100));
        blocks.unmap(CARD, 110, 10);
        assert_eq!(blocks.mappings_of(id(30)), [mapping(100, 10, 0), mapping(120, 10, 20)]);
        assert_eq!(blocks.plain_address(id(30)), None);
    }

    #[test]
    fn a_mapping_replaces_another_only_on_its_own_card() {
        let mut blocks = of_sizes(&[30]);
        blocks.map(id(30), mapping(100, 30, 0));
        blocks.map(id(99), GpuMapping { access: Access::full(GpuUuid([8; 16])), ..mapping(100, 30, 0) });
        assert_eq!(blocks.mappings_of(id(30)).len(), 1);
        blocks.map(id(99), mapping(90, 50, 0));
        assert_eq!(blocks.mappings_of(id(30)), []);
    }

    #[test]
    fn freeing_a_range_ends_each_mapping_in_it() {
        let mut blocks = of_sizes(&[10, 20]);
        blocks.add_range(100, 50);
        [(10, 100), (20, 120), (10, 150)]
            .into_iter()
            .for_each(|(size, at)| blocks.map(id(size), mapping(at, size.into(), 0)));
        blocks.free_range(100, [CARD].into_iter());
        assert_eq!((blocks.mappings_of(id(10)), blocks.mappings_of(id(20))), ([mapping(150, 10, 0)].into(), [].into()));
    }
}
