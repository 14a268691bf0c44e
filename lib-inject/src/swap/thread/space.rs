//! How much swap space the process wants, and pinning it.

use alloc::vec::Vec;

use gpuslice_region::swap::CHUNK;

use super::step::{MS, Next, Step, YIELD_NS};
use crate::account::{Account, Borrowing};
use crate::driver::ControlError;
use crate::swap::Swap;
use crate::swap::engine::Engine;
use crate::sys::Mutex;

/// Pinning slows the program's own mappings, so with no hurry it waits until its memory has kept its size for this long.
const STEADY_NS: u64 = 300 * MS;

/// Says whether there was a chunk to pin.
pub fn pin(account: &Account, borrowing: &'static Borrowing, swap: &Mutex<Swap>, gpu: usize) -> bool {
    let Some(claim) = borrowing.claim() else { return false };
    let pinned = claim.map().map_err(ControlError::from).and_then(|mapping| {
        mapping.populate();
        let mut swap = swap.lock();
        let engine = swap.cards.get_mut(&gpu).and_then(|card| card.engine.as_mut());
        engine.map_or(Ok(()), |engine| engine.add_chunk(claim, mapping))
    });
    pinned.inspect_err(|why| account.region.error(format_args!("cannot pin swap space: {why}"))).is_ok()
}

impl Step<'_> {
    pub fn plan_space(&mut self) {
        let size = self.swap.cards.keys().map(|&gpu| self.swap.blocks.bytes(gpu)).sum();
        if self.watch.size.0 != size {
            self.watch.size = (size, self.now);
        }
        if self.is_steady() || self.loan.crowded || self.loan.must_leave || self.loan.suspended {
            let wanted = |&gpu: &usize| self.space_for(gpu).min(self.most_space(gpu));
            self.watch.space_wanted = self.swap.cards.keys().map(wanted).sum();
        }
    }

    /// Pins or gives up one chunk.
    pub fn tend_space(&mut self) -> Option<Next> {
        let (is_steady, cards) = (self.is_steady(), self.swap.cards.keys().copied().collect::<Vec<_>>());
        cards.into_iter().find_map(|gpu| {
            let wanted = self.space_for(gpu);
            let engine = self.swap.cards.get_mut(&gpu)?.engine.as_mut()?;
            if engine.drop_a_chunk(&self.loan, if is_steady { wanted } else { u64::MAX }) {
                self.borrowing.wake_arbiter();
                return Some(Next::Sleep(YIELD_NS));
            }
            let is_due = (is_steady || self.loan.crowded) && !self.watch.lacks_space;
            (is_due && engine.space() < wanted).then_some(Next::Pin(gpu))
        })
    }

    /// After a free, the host may want back space that holds copies, or the holes may leave none for further ones.
    /// Coming back is what packs them anew.
    pub fn must_repack(&self, gpu: usize) -> bool {
        let engine = self.swap.cards.get(&gpu).and_then(|card| card.engine.as_ref());
        engine.is_some_and(|engine| engine.holds_copies_outside(&self.loan))
            || self.space_for(gpu) > self.most_space(gpu) && self.swap.blocks.on(gpu).any(|it| it.saved.is_none())
    }

    pub fn is_steady(&self) -> bool {
        self.now - self.watch.size.1 >= STEADY_NS
    }

    /// A slice within its reserve is never asked to leave.
    fn space_for(&self, gpu: usize) -> u64 {
        let reserve = self.account.region.gpu(gpu).lending.map_or(u64::MAX, |lending| lending.reserve);
        let may_leave = self.loan.suspended || self.borrowing.rows.standing(gpu).total > reserve;
        let used = self.swap.cards.get(&gpu).and_then(|card| card.engine.as_ref()).map_or(0, Engine::used_space);
        let more = match (may_leave && self.swap.can_move(self.account, gpu), used) {
            (false, _) => 0,
            (true, 0) => self.swap.blocks.bytes(gpu),
            (true, _) => self.swap.blocks.on(gpu).filter(|it| it.saved.is_none()).map(|it| it.charge.bytes).sum(),
        };
        (used + more).next_multiple_of(CHUNK)
    }

    /// The host grants no more than the blocks take, whatever holes their copies have left.
    fn most_space(&self, gpu: usize) -> u64 {
        self.swap.blocks.bytes(gpu).next_multiple_of(CHUNK)
    }
}
