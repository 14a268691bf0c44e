//! Moving this process's memory to the host and back, where the program cannot tell. `docs/internals/swap.md` has the
//! rules and the facts behind them.
//!
//! Every process keeps a [`Swap`] in step with its requests, since `update` can make any slice a borrower. Only a
//! borrower's has engines, and a thread that uses them.

mod blocks;
mod channels;
mod cpu_maps;
mod engine;
mod idleness;
mod lane;
mod moves;
mod owned;
mod rdma;
mod thread;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use gpuslice_region::ledger::Charge;
use gpuslice_region::{GpuUuid, LogLevel};

use crate::account::{Account, Need, Stop};
use crate::driver::{ControlError, CopyRecipe, Link, ObjectId, Uvm, UvmLayout, abi};
use crate::sys::Fd;
use blocks::Blocks;
pub use blocks::{PAGE, Place};
use channels::Channels;
pub use channels::{Channel, PutCounter};
pub use cpu_maps::{CpuMapping, CpuMaps};
use engine::{Engine, Failure, Way};
use owned::Site;
pub use thread::run;

/// A lane each way.
const LANES: usize = 2;
/// An engine takes 20 ms to make and prove, so the swap thread does that beside the program. A process takes no more than
/// this, a context and a little, before it has one.
const MAX_UNPROVED_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct Swap {
    /// CUDA's client. With none, the process has made no context, or the driver's layouts are not known.
    uvm: Option<Uvm>,
    pub blocks: Blocks,
    pub channels: Channels,
    /// Those on which CUDA's client has a context, by their position in the policy.
    cards: BTreeMap<usize, Card>,
    /// How libcuda made each of its groups for copies, as far as it has.
    pub recipes: BTreeMap<ObjectId, CopyRecipe>,
    /// Each with its subdevice, oldest first.
    pub doorbells: Vec<(ObjectId, ObjectId)>,
    pub has_thread: bool,
    /// Something that the limiter cannot close may reach the memory, so none of it moves.
    keeps_all: bool,
    /// While it is set, all channels are closed. Only then can a block be out, or have a copy.
    halt: Option<Halt>,
}

struct Card {
    uuid: GpuUuid,
    /// Known once a group for copies is ready.
    model: Option<Model>,
    /// The context has made all of its groups.
    is_model_whole: bool,
    engine: Option<Engine>,
    has_failed: bool,
}

/// What the program has, that an engine is made after.
pub struct Model {
    pub device: ObjectId,
    pub subdevice: ObjectId,
    pub doorbell: CpuMapping,
    pub userd_flags: u32,
    pub recipes: Vec<CopyRecipe>,
}

#[derive(Clone, Copy, Default)]
struct Halt {
    since: u64,
    /// From when it has had work to do.
    wanted_since: Option<u64>,
    has_left: bool,
    has_looked_for_rdma: bool,
}

impl Swap {
    pub fn layout(&self) -> Option<UvmLayout> {
        self.uvm.map(|uvm| uvm.layout)
    }

    pub fn is_cudas(&self, id: ObjectId) -> bool {
        self.uvm.is_some_and(|uvm| uvm.client == id.client)
    }

    pub fn is_cudas_uvm(&self, fd: Fd) -> bool {
        self.uvm.is_some_and(|uvm| uvm.fd == fd)
    }

    pub fn is_halted(&self) -> bool {
        self.halt.is_some()
    }

    /// Whether a halted process has work that its channels hold back.
    pub fn is_wanted(&self) -> bool {
        self.halt.is_some_and(|halt| halt.wanted_since.is_some())
    }

    /// Whether this process would swap out its blocks on a card.
    pub fn can_move(&self, account: &Account, gpu: usize) -> bool {
        let awaits_engine =
            |card: &Card| self.has_thread && card.awaits_engine() && self.blocks.bytes(gpu) <= MAX_UNPROVED_BYTES;
        self.cards.get(&gpu).is_some_and(|card| card.engine.is_some() || awaits_engine(card))
            && !self.keeps_all
            && account.swaps(gpu)
            && self.channels.can_be_watched()
    }

    /// For a request that needs every block on its card, or that would start work.
    pub fn awake(&self) -> Result<(), Stop> {
        if self.is_halted() { Err(Stop::Waits(Need::default())) } else { Ok(()) }
    }

    /// If the object is a block that can move, it stays on its card from now on.
    pub fn keep(&mut self, account: &Account, id: ObjectId) -> Result<(), Stop> {
        let Some(charge) = self.blocks.get(id).map(|block| block.charge) else { return Ok(()) };
        self.awake()?;
        if self.can_move(account, charge.gpu) {
            account.fix(charge)?;
        }
        self.blocks.remove(id);
        Ok(())
    }

    /// All of this process's memory stays from now on.
    pub fn keep_all(&mut self, account: &Account) -> Result<(), Stop> {
        self.awake()?;
        if !self.keeps_all {
            let mut cards = self.cards.keys().filter(|&&gpu| self.can_move(account, gpu));
            let outcome = cards.try_for_each(|&gpu| account.fix(Charge { gpu, bytes: self.blocks.bytes(gpu) }));
            self.keeps_all = outcome.is_ok();
            self.report(account);
            outcome?;
        }
        Ok(())
    }

    /// Writes what can move, and what has, into the slice's swap file.
    pub fn report(&self, account: &Account) {
        let Some(borrowing) = account.open_borrowing() else { return };
        for gpu in 0..account.region.policy().gpus.len() {
            borrowing.set_swapped(gpu, self.blocks.bytes_out(gpu));
            let movable = if self.can_move(account, gpu) { self.blocks.bytes(gpu) } else { 0 };
            borrowing.change_movable(gpu, |_| movable);
        }
    }

    pub fn add_card(&mut self, gpu: usize, uuid: GpuUuid, link: Link, client: u32, fd: Fd) {
        if self.uvm.is_none() {
            self.uvm = link.driver_release().and_then(UvmLayout::of).map(|layout| Uvm { link, client, fd, layout });
        }
        if self.uvm.is_some_and(|uvm| uvm.client == client) {
            self.cards.entry(gpu).or_insert(Card {
                uuid,
                model: None,
                is_model_whole: false,
                engine: None,
                has_failed: false,
            });
        }
    }

    /// Ends the card's engine, once nothing is out.
    pub fn remove_card(&mut self, gpu: usize) -> Result<(), Stop> {
        if self.blocks.on(gpu).any(|block| block.place() != Place::OnCard) || self.finish_copies().is_err() {
            self.awake()?;
        }
        self.cards.remove(&gpu);
        self.blocks.forget_copies(gpu);
        Ok(())
    }

    /// Adds to what an engine on this card is made after.
    pub fn add_model(&mut self, gpu: usize, mut model: Model) {
        if let Some(card) = self.cards.get_mut(&gpu).filter(|card| !card.is_model_whole) {
            let mut recipes = card.model.take().map_or(Vec::new(), |earlier| earlier.recipes);
            recipes.append(&mut model.recipes);

            card.model = Some(Model { recipes, ..model });
        }
    }

    /// Comes before the program takes more memory.
    pub fn prepare_for(&mut self, account: &Account, Charge { gpu, bytes }: Charge) {
        if let Some(card) = self.cards.get_mut(&gpu).filter(|card| card.model.is_some() && card.engine.is_none()) {
            // A context makes its groups one after another. An engine made before the last would have other lanes than
            // the neighbours' have, and one's way in would take turns with another's way out.
            card.is_model_whole = true;
            if self.blocks.bytes(gpu).saturating_add(bytes) > MAX_UNPROVED_BYTES {
                self.make_engines(account);
            }
        }
    }

    fn awaits_engines(&self, account: &Account) -> bool {
        !self.keeps_all && self.cards.iter().any(|(&gpu, card)| card.awaits_engine() && account.swaps(gpu))
    }

    /// The cards whose engines could not outlast the object.
    pub fn cards_that_need(&self, id: ObjectId) -> Vec<usize> {
        let needs = |model: &Model| [model.device, model.subdevice, model.doorbell.request.object].contains(&id);
        let is_client = id.is_client() && self.is_cudas(id);
        self.cards
            .iter()
            .filter(|(_, card)| is_client || card.model.as_ref().is_some_and(needs))
            .map(|(&gpu, _)| gpu)
            .collect()
    }

    /// The object is gone. Its block must stop counting as swapped out before it is credited.
    pub fn forget(&mut self, account: &Account, id: ObjectId) {
        let was_out = self.blocks.get(id).is_some_and(|block| block.place() == Place::Out);
        if let Some((block, borrowing)) = self.blocks.remove(id).filter(|_| was_out).zip(account.open_borrowing()) {
            borrowing.set_swapped(block.charge.gpu, self.blocks.bytes_out(block.charge.gpu));
        }
        self.channels.forget(id);
        self.recipes.remove(&id);
        self.doorbells.retain(|&(doorbell, _)| doorbell != id);
    }

    /// If that was CUDA's client, the next may be another.
    pub fn forget_client(&mut self, id: ObjectId) {
        if id.is_client() && self.is_cudas(id) {
            self.uvm = None;
        }
    }

    /// Makes the engines that a borrower lacks. If one fails, what is on that card stays there.
    fn make_engines(&mut self, account: &Account) {
        let Some(uvm) = self.uvm.filter(|_| self.has_thread && !self.keeps_all) else { return };
        for (&gpu, card) in self.cards.iter_mut().filter(|(gpu, card)| card.awaits_engine() && account.swaps(**gpu)) {
            let (ledger, index) = (&account.region.ledger, account.region.gpu(gpu).nvml_index);
            match card.make_engine(uvm) {
                Ok(()) => {
                    ledger.note_pending_work(gpu);
                    self.keeps_all |= rdma::may_have_memory();
                }
                // There may be room later.
                Err(Failure::Driver(ControlError::Status(abi::NO_MEMORY))) => {}
                Err(why) => {
                    card.has_failed = true;
                    account
                        .region
                        .log(LogLevel::Warn, format_args!("cannot swap this process out of GPU {index}: {why}"));
                }
            }
        }
    }

    /// Waits for the copies under way, before the program changes what they read or write.
    pub fn finish_copies(&mut self) -> Result<(), ControlError> {
        self.cards.values_mut().filter_map(|card| card.engine.as_mut()).try_for_each(|engine| engine.finish(Way::In))
    }
}

impl Card {
    fn awaits_engine(&self) -> bool {
        self.is_model_whole && self.engine.is_none() && !self.has_failed
    }

    fn make_engine(&mut self, uvm: Uvm) -> Result<(), Failure> {
        if let Some(Model { device, subdevice, doorbell, userd_flags, ref recipes }) = self.model {
            let site = Site { uvm, card: self.uuid, device, subdevice, node: doorbell.node };
            // The last ones: the driver wipes freed memory on the first engine, which would slow a swap-in.
            let recipes = recipes.iter().rev().take(LANES).copied();
            self.engine = Some(Engine::new(site, doorbell.registers, userd_flags, recipes)?);
        }
        Ok(())
    }
}
