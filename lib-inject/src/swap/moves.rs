//! Taking blocks off a card and bringing them back, while the process is halted.
//!
//! A block is freed only once its copy is whole, and its copy is given up only once the process runs again.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::cmp::Reverse;

use syscalls::Errno;

use super::blocks::{Blocks, Place, Saved};
use super::engine::{Engine, Way};
use super::lane::Ticket;
use crate::account::{Account, Borrowing};
use crate::driver::{ControlError, ObjectId};

/// Room is given up in pieces of about this size, so that a neighbour can come in while the rest is copied out.
const BATCH: u64 = 128 << 20;
/// So many batches are under way while the first is freed.
const BATCHES_AHEAD: usize = 8;

/// The blocks of one card, and what moves them.
pub struct Mover<'a> {
    pub account: &'a Account,
    pub borrowing: &'a Borrowing,
    pub gpu: usize,
    pub blocks: &'a mut Blocks,
    pub engine: &'a mut Engine,
}

impl Mover<'_> {
    /// Of these blocks, those that the pinned space has room for; and whether that is all of them.
    pub fn fitting(&self, blocks: &[ObjectId]) -> (Vec<ObjectId>, bool) {
        let mut room = self.engine.space() - self.engine.used_space();
        let needs =
            |id| self.blocks.get(id).filter(|block| block.saved.is_none()).map_or(0, |block| block.charge.bytes);
        let fitting: Vec<_> = blocks
            .iter()
            .copied()
            .filter(|&id| room.checked_sub(needs(id)).map(|rest| room = rest).is_some())
            .collect();
        let is_all = fitting.len() == blocks.len();
        (fitting, is_all)
    }

    /// Swaps these blocks out, which must fit.
    pub fn leave(&mut self, blocks: &[ObjectId]) -> Result<(), ControlError> {
        self.outwards(|mover| mover.save_and_release(blocks))
    }

    /// Whatever fails, no copy outwards is left under way.
    fn outwards<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, ControlError>) -> Result<T, ControlError> {
        self.engine.finish(Way::In)?;
        let outcome = work(self);
        self.engine.finish(Way::Out).and(outcome)
    }

    fn save_and_release(&mut self, blocks: &[ObjectId]) -> Result<(), ControlError> {
        let (mut rest, mut under_way) = (blocks, VecDeque::new());
        while !rest.is_empty() || !under_way.is_empty() {
            while !rest.is_empty() && under_way.len() < BATCHES_AHEAD {
                let mut sizes = rest.iter().scan(0, |sum, &id| {
                    *sum += self.blocks.get(id)?.charge.bytes;
                    Some(*sum)
                });
                let batch;
                (batch, rest) = rest.split_at(sizes.position(|sum| sum >= BATCH).map_or(rest.len(), |last| last + 1));
                let ticket = batch
                    .iter()
                    .try_fold(None, |last, &id| Ok::<_, ControlError>(self.save(id, u64::MAX)?.or(last)))?;
                under_way.push_back((batch, ticket));
            }
            if let Some((batch, ticket)) = under_way.pop_front() {
                ticket.map_or(Ok(()), |ticket| self.engine.lane(Way::Out).wait(ticket))?;
                batch.iter().try_for_each(|&id| self.release(id))?;
                self.borrowing.set_swapped(self.gpu, self.blocks.bytes_out(self.gpu));
                self.borrowing.wake_arbiter();
            }
        }
        Ok(())
    }

    /// Copies out one batch ahead of need. Says whether there was any.
    pub fn copy_ahead(&mut self) -> Result<bool, ControlError> {
        self.outwards(|mover| {
            let mut left = BATCH;
            for id in mover.fitting(&mover.blocks.choose(mover.gpu, u64::MAX)).0 {
                let bytes = mover.blocks.get(id).map_or(0, |block| block.unsaved_bytes()).min(left);
                mover.save(id, bytes)?;
                left -= bytes;
            }
            Ok(left < BATCH)
        })
    }

    /// Starts to bring back blocks, as far as the loan has room. Says whether that was all of them.
    pub fn come_back(&mut self) -> Result<bool, ControlError> {
        let away =
            self.blocks.iter().filter(|(_, block)| block.charge.gpu == self.gpu && block.place() != Place::OnCard);
        let mut away: Vec<_> = away.map(|(id, block)| (id, block.charge, block.place())).collect();
        // With a large block last, its whole copy would come after the neighbour's.
        away.sort_unstable_by_key(|&(_, charge, _)| Reverse(charge.bytes));
        for (id, charge, place) in away {
            if place == Place::Unmapped {
                self.map(id)?;
            } else if self.account.take_room(self.borrowing, charge, self.blocks.bytes_out(self.gpu)) {
                self.restore(id)
                    .inspect_err(|_| self.borrowing.set_swapped(self.gpu, self.blocks.bytes_out(self.gpu)))?;
            } else {
                return Ok(false);
            }
            self.blocks.set_place(id, Place::OnCard);
        }
        Ok(true)
    }

    /// Starts to copy out up to `most` bytes of what a block's copy lacks.
    fn save(&mut self, id: ObjectId, most: u64) -> Result<Option<Ticket>, ControlError> {
        let Some(block) = self.blocks.get(id).filter(|block| block.unsaved_bytes().min(most) > 0) else {
            return Ok(None);
        };
        let bytes = block.unsaved_bytes().min(most);
        let allotted = || self.engine.allot(block.charge.bytes).map(|offset| Saved { offset, bytes: 0 });
        let saved = block.saved.or_else(allotted).ok_or(Errno::ENOSPC)?;
        let address = self.address(id)? + saved.bytes;
        let pieces = self.engine.pieces(Way::Out, address, saved.offset + saved.bytes, bytes);
        let ticket = self.engine.lane(Way::Out).submit(&pieces)?;
        if let Some(block) = self.blocks.get_mut(id) {
            block.saved = Some(Saved { bytes: saved.bytes + bytes, ..saved });
        }
        Ok(Some(ticket))
    }

    /// The card keeps a block for as long as any mapping of it lasts.
    fn release(&mut self, id: ObjectId) -> Result<(), ControlError> {
        let (site, Some(parent)) = (self.engine.site, self.blocks.get(id).map(|block| block.parent)) else {
            return Ok(());
        };
        self.engine.end_view(id.handle);
        self.blocks.set_place(id, Place::Unmapped);
        self.blocks.mappings_of(id).into_iter().try_for_each(|mapping| site.uvm.unmap(mapping))?;
        site.link().free(parent, id.handle)?;
        self.blocks.set_place(id, Place::Out);
        Ok(())
    }

    /// Makes the block again under its handle, at its addresses, and starts its copy. If that fails, it is still out.
    fn restore(&mut self, id: ObjectId) -> Result<(), ControlError> {
        let link = self.engine.site.link();
        let (block, saved) = self.blocks.get(id).and_then(|block| Some((block, block.saved?))).ok_or(Errno::ENODATA)?;
        let parent = block.parent;
        link.make_block(parent, id.handle, *block.params)?;
        // Only another device's driver would miss these, and it would fail its own request.
        block.notes.iter().for_each(|&(notes, note)| _ = link.note_address(notes, note));
        let copy = self.map(id).and_then(|()| self.address(id)).and_then(|address| {
            let pieces = self.engine.pieces(Way::In, address, saved.offset, saved.bytes);
            self.engine.lane(Way::In).submit(&pieces)
        });
        copy.map(drop).inspect_err(|_| {
            self.engine.end_view(id.handle);
            self.blocks.mappings_of(id).into_iter().for_each(|mapping| _ = self.engine.site.uvm.unmap(mapping));
            let _ = link.free(parent, id.handle);
        })
    }

    fn map(&self, id: ObjectId) -> Result<(), ControlError> {
        self.blocks.mappings_of(id).into_iter().try_for_each(|mapping| self.engine.site.uvm.map(id.handle, mapping))
    }

    fn address(&mut self, id: ObjectId) -> Result<u64, ControlError> {
        let bytes = self.blocks.get(id).map_or(0, |block| block.charge.bytes);
        self.blocks.plain_address(id).map_or_else(|| self.engine.view(id.handle, bytes), Ok)
    }
}
