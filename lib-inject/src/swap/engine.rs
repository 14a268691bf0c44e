//! What moves a process's memory on one card: a lane each way, and the swap space that it has pinned.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt;

use gpuslice_region::swap::{CHUNK, Loan};
use syscalls::Errno;

use super::blocks::PAGE;
use super::lane::{self, Lane, Wiring};
use super::owned::{Object, Pinned, Site, View};
use crate::account::Claim;
use crate::driver::push::Piece;
use crate::driver::{ControlError, CopyRecipe};
use crate::sys::{Mapping, Registers, Reservation};

/// A ring's entries have 40 bits for an address.
const RING_LIMIT: u64 = 1 << 40;
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    In,
    Out,
}

/// Why there is no engine.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Driver(ControlError),
    WrongData,
    HidesWork,
}

impl From<ControlError> for Failure {
    fn from(error: ControlError) -> Self {
        Self::Driver(error)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Driver(errno.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(error) => write!(f, "the driver fails a request ({error})"),
            Self::WrongData => f.write_str("a test block came back changed"),
            Self::HidesWork => f.write_str("the card does not show work that waits"),
        }
    }
}

/// The fields of these two drop in the order in which they must.
struct Chunk {
    pinned: Pinned,
    _addresses: Reservation,
    claim: Claim,
}

pub struct Engine {
    /// Two engines of the card, where it has them, so that one process can leave while another comes.
    lanes: Vec<Lane>,
    /// Blocks that copies under way reach at addresses of the limiter's own.
    views: BTreeMap<u32, View>,
    chunks: Vec<Chunk>,
    /// So much of the chunks, taken end to end, has been given to blocks since the process last ran.
    used: u64,
    _userd: (Mapping, Object),
    _host: (Pinned, Mapping),
    pub site: Site,
}

impl Engine {
    /// Makes the lane inwards, and then the one outwards, after at least one recipe. Each first takes a block of the
    /// limiter's own out and back. `userd_flags` are those with which the program has mapped its own USERD.
    pub fn new(
        site: Site,
        doorbell: Registers,
        userd_flags: u32,
        recipes: impl ExactSizeIterator<Item = CopyRecipe>,
    ) -> Result<Self, Failure> {
        let bytes = recipes.len() as u64 * lane::MEMORY;
        let host = Mapping::below(RING_LIMIT, bytes)?;
        let pinned = site.pin(&host, bytes)?;
        let (userd, (node, _)) = (site.page()?, site.open_node()?);
        site.link().ready_for_mmap(site.subdevice, userd.handle, PAGE, userd_flags, *node)?;
        let userd_mapping = Mapping::of_file(*node, 0, PAGE)?;
        let mut lanes = Vec::new();
        for (index, recipe) in (0..).zip(recipes) {
            let userd_offset = index * lane::USERD;
            let memory = host.registers().part(index * lane::MEMORY, lane::MEMORY).ok_or(Errno::EINVAL)?;
            let registers = userd_mapping.registers().part(userd_offset, lane::USERD).ok_or(Errno::EINVAL)?;
            let wiring = Wiring { memory, userd: registers, userd_handle: userd.handle, userd_offset, doorbell };
            lanes.push(Lane::new(site, recipe, wiring)?);
        }
        lanes.iter_mut().try_for_each(|lane| prove(site, lane))?;
        let (views, chunks, used) = Default::default();
        Ok(Self { lanes, views, chunks, used, _userd: (userd_mapping, userd), _host: (pinned, host), site })
    }

    pub fn lane(&mut self, way: Way) -> &mut Lane {
        let index = (way as usize).min(self.lanes.len() - 1);
        &mut self.lanes[index]
    }

    /// An address for a block that has no plain one. It lasts until [`finish`](Self::finish).
    pub fn view(&mut self, handle: u32, bytes: u64) -> Result<u64, ControlError> {
        if let Some(view) = self.views.get(&handle) {
            return Ok(view.range.address);
        }
        let view = self.site.view(handle, bytes)?;
        Ok(self.views.entry(handle).or_insert(view).range.address)
    }

    pub fn end_view(&mut self, handle: u32) {
        self.views.remove(&handle);
    }

    /// Waits for the copies one way. None may be under way the other.
    pub fn finish(&mut self, way: Way) -> Result<(), ControlError> {
        self.lane(way).finish()?;
        self.views.clear();
        Ok(())
    }

    pub fn space(&self) -> u64 {
        self.chunks.len() as u64 * CHUNK
    }

    pub fn used_space(&self) -> u64 {
        self.used
    }

    pub fn add_chunk(&mut self, claim: Claim, mapping: Mapping) -> Result<(), ControlError> {
        let pinned = self.site.pin(&mapping, CHUNK)?;
        // The CPU never reads it, and its page tables would count against the container's memory.
        self.chunks.push(Chunk { pinned, _addresses: mapping.into_reservation()?, claim });
        Ok(())
    }

    /// Gives up one chunk that holds nothing, if one lies outside the loan or there is more space than `wanted`.
    pub fn drop_a_chunk(&mut self, loan: &Loan, wanted: u64) -> bool {
        let mut empty = (0..self.chunks.len()).rev().take_while(|&index| index as u64 * CHUNK >= self.used);
        let last = empty.clone().next().filter(|_| self.space() > wanted);
        let index = empty.find(|&index| !self.chunks[index].claim.lies_in(loan)).or(last);
        index.map(|index| self.chunks.remove(index)).is_some()
    }

    pub fn holds_copies_outside(&self, loan: &Loan) -> bool {
        (0..self.used.div_ceil(CHUNK)).zip(&self.chunks).any(|(_, chunk)| !chunk.claim.lies_in(loan))
    }

    /// The offset in the space for a block's copy, if there is room.
    pub fn allot(&mut self, bytes: u64) -> Option<u64> {
        let offset = Some(self.used).filter(|used| used + bytes <= self.space())?;
        self.used += bytes;
        Some(offset)
    }

    pub fn forget_copies(&mut self, loan: &Loan) {
        self.used = 0;
        self.chunks.retain(|chunk| chunk.claim.lies_in(loan));
    }

    /// The copy of so many bytes between an address of the card and an offset that was allotted.
    pub fn pieces(&self, way: Way, address: u64, offset: u64, bytes: u64) -> Vec<Piece> {
        let (first, end) = (usize::try_from(offset / CHUNK).unwrap_or(usize::MAX), offset + bytes);
        let chunks =
            (offset / CHUNK..end.div_ceil(CHUNK)).map(|index| index * CHUNK).zip(self.chunks.iter().skip(first));
        let piece = |(start, chunk): (u64, &Chunk)| {
            let (from, to) = (offset.max(start), end.min(start + CHUNK));
            piece(way, address + (from - offset), chunk.pinned.range.address + (from - start), to - from)
        };
        chunks.map(piece).collect()
    }
}

/// The steps of a swap, on a block with another value in each word. Its way in also shows whether new work would show.
fn prove(site: Site, lane: &mut Lane) -> Result<(), Failure> {
    let mapping = Mapping::below(RING_LIMIT, PAGE)?;
    let (host, _pinned, block) = (mapping.registers(), site.pin(&mapping, PAGE)?, site.page()?);
    let view = site.view(block.handle, PAGE)?;
    let piece = |way| [piece(way, view.range.address, host.address(), PAGE)];
    // The handle is new, so the block cannot hold these from an earlier proof.
    let words = || (0..PAGE).step_by(4).zip(block.handle..);
    words().for_each(|(offset, word)| host.write(offset, word));
    if !lane.shows_pending_work(&piece(Way::In))? {
        return Err(Failure::HidesWork);
    }
    words().for_each(|(offset, _)| host.write(offset, 0));
    lane.submit(&piece(Way::Out)).and_then(|_| lane.finish())?;
    site.uvm.unmap(view.range.mapping(site.card))?;
    if words().all(|(offset, word)| host.read(offset) == word) { Ok(()) } else { Err(Failure::WrongData) }
}

fn piece(way: Way, on_card: u64, on_host: u64, bytes: u64) -> Piece {
    let (from, to) = if way == Way::Out { (on_card, on_host) } else { (on_host, on_card) };
    Piece { from, to, length: u32::try_from(bytes).unwrap_or_default() }
}
