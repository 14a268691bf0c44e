//! Keeping what swapping knows in step with the program's requests, and holding back those that need it awake.

use alloc::vec::Vec;

use super::dispatch::Answer;
use super::handler::{CallError, Handler};
use crate::driver::{AddressNote, Alloc, Class, CopyRecipe, CpuMap, GpuMapping, Link, ObjectId, UvmCall, abi};
use crate::memory::ObjectKind;
use crate::swap::{Channel, Model, Place, PutCounter};

impl Handler<'_> {
    /// Comes before the request. Gives its group's recipe for copy channels, with what the request adds to that.
    pub fn prepare_alloc(&mut self, alloc: &Alloc) -> Result<Option<CopyRecipe>, CallError> {
        if matches!(alloc.class, Class::Memory(_) | Class::Context | Class::OtherGroup | Class::Channel { .. }) {
            self.swap.awake()?;
        }
        if !self.swap.is_cudas(alloc.parent) {
            return Ok(None);
        }
        if matches!(alloc.class, Class::Other) {
            alloc.may_use().into_iter().try_for_each(|id| self.swap.keep(self.account, id))?;
        }
        if matches!(alloc.class, Class::Channel { .. }) && self.put_counter(alloc).is_none() {
            self.swap.keep_all(self.account)?;
        }
        let so_far = self.group_of(alloc).and_then(|group| self.swap.recipes.get(&group)).copied();
        Ok(match alloc.class {
            Class::OtherGroup => alloc.params().map(|group| CopyRecipe { group, ..CopyRecipe::default() }),
            Class::Channel { class } => {
                so_far.and_then(|so_far| Some(CopyRecipe { channel_class: class, channel: alloc.params()?, ..so_far }))
            }
            Class::CopyEngine { class } => {
                so_far.and_then(|so_far| Some(CopyRecipe { engine_class: class, engine: alloc.params()?, ..so_far }))
            }
            _ => None,
        })
    }

    /// The driver has made the object.
    pub fn follow_alloc(&mut self, alloc: &Alloc, recipe: Option<CopyRecipe>) {
        let (id, objects) = (alloc.id(), &self.tables.objects);
        if let Some((group, recipe)) = self.group_of(alloc).zip(recipe) {
            self.swap.recipes.insert(group, recipe);
        }
        match alloc.class {
            Class::Doorbell => self.swap.doorbells.push((id, alloc.parent)),
            Class::Channel { .. } if self.swap.is_cudas(id) => {
                let subdevice =
                    objects.subdevice(alloc.parent).or_else(|| objects.subdevice(objects.parent(alloc.parent)?));
                let counter = self.put_counter(alloc);
                self.swap.channels.add(id, Channel { group: alloc.parent, subdevice, counter, last_count: 0 });
            }
            _ => {}
        }
    }

    /// Says whether the driver has the object: it has none of a block that is swapped out.
    pub fn prepare_free(&mut self, id: ObjectId, doomed: &[(ObjectId, ObjectKind)]) -> Result<bool, CallError> {
        if self.swap.is_halted() {
            let block = self.swap.blocks.get(id).map(|block| (block.place(), block.is_mapped()));
            // A mapping keeps its block, and freeing a channel may wait for work that is held back.
            let ends_channels = doomed.iter().any(|&(id, _)| self.swap.channels.get(id).is_some());
            if matches!(block, Some((_, true)))
                || ends_channels && (self.swap.is_wanted() || self.swap.channels.show_new_work())
                || self.swap.finish_copies().is_err()
            {
                self.swap.awake()?;
            }
            if matches!(block, Some((Place::Out, _))) {
                return Ok(false);
            }
        }
        self.swap.cards_that_need(id).into_iter().try_for_each(|gpu| self.swap.remove_card(gpu))?;
        Ok(true)
    }

    pub fn schedule(&mut self, object: ObjectId, enable: bool, size: usize) -> Result<(), CallError> {
        self.swap.awake()?;
        self.send()?;
        self.gate.scheduled(self.account, object);
        if self.swap.is_cudas(object) {
            self.swap.channels.set_scheduled(object, enable);
        }
        if let Some((gpu, model)) = self.model(object, size).and_then(|model| Some((self.card(model.device)?, model))) {
            self.swap.add_model(gpu, model);
        }
        Ok(())
    }

    pub fn map_for_cpu(&mut self, request: CpuMap) -> Result<(), CallError> {
        self.swap.keep(self.account, request.object)?;
        self.send().map(|()| self.cpu_maps.lock().await_mmap(request))
    }

    pub fn forget_cpu_mapping(&mut self, id: ObjectId) {
        if self.cpu_maps.lock().forget(id) {
            self.swap.channels.forget_counters_in(id);
        }
    }

    /// The driver drops a block's notes with the block.
    pub fn note_address(&mut self, notes: ObjectId, id: ObjectId, note: Option<AddressNote>) -> Result<(), CallError> {
        match (self.swap.blocks.get(id).map(|block| block.place()), note) {
            (Some(Place::Out), None) => self.status.set(abi::OK),
            (Some(Place::Out), Some(_)) => self.swap.awake()?,
            _ => self.send()?,
        }
        if let Some(block) = self.swap.blocks.get_mut(id) {
            block.notes.retain(|&(other, _)| other != notes);
            block.notes.extend(note.map(|note| (notes, note)));
        }
        Ok(())
    }

    pub fn serve_uvm(mut self, call: &UvmCall) -> Answer {
        let outcome = self.follow_uvm(call);
        self.answer(outcome)
    }

    fn follow_uvm(&mut self, call: &UvmCall) -> Result<(), CallError> {
        let position = |card| self.account.region.policy().gpus.iter().position(|gpu| gpu.uuid == card);
        if matches!(call, UvmCall::FreeRange(_) | UvmCall::Unmap { .. }) && self.swap.finish_copies().is_err() {
            self.swap.awake()?;
        }
        match *call {
            UvmCall::RegisterSpace { card, control, client } => {
                self.send()?;
                if let Some(gpu) = position(card) {
                    self.swap.add_card(gpu, card, Link { fd: control, ..self.link }, client, self.link.fd);
                }
            }
            UvmCall::UnregisterSpace(card) if self.swap.is_cudas_uvm(self.link.fd) => {
                position(card).map_or(Ok(()), |gpu| self.swap.remove_card(gpu))?;
                self.send()?;
                self.swap.blocks.unmap(card, 0, u64::MAX);
            }
            UvmCall::RegisterChannel { client } if !self.swap.is_cudas(ObjectId { client, handle: client }) => {
                self.swap.keep_all(self.account)?;
                self.send()?;
            }
            UvmCall::Map { object, ref mappings } => self.map_for_cards(object, mappings)?,
            UvmCall::CreateRange { address, length } => {
                self.send().map(|()| self.swap.blocks.add_range(address, length))?
            }
            UvmCall::FreeRange(address) => {
                self.send()?;
                let policy = self.account.region.policy();
                self.swap.blocks.free_range(address, policy.gpus.iter().map(|gpu| gpu.uuid));
            }
            UvmCall::Unmap { card, address, length } => {
                self.send().map(|()| self.swap.blocks.unmap(card, address, length))?
            }
            UvmCall::UnregisterSpace(_) | UvmCall::RegisterChannel { .. } => self.send()?,
        }
        Ok(())
    }

    fn map_for_cards(&mut self, object: ObjectId, mappings: &[GpuMapping]) -> Result<(), CallError> {
        let covered = |it: &GpuMapping| self.swap.blocks.mapped_in(it.access.card(), it.address, it.length);
        let replaced: Vec<_> = mappings.iter().flat_map(covered).collect();
        let card = self.swap.blocks.get(object).map(|block| self.account.region.gpu(block.charge.gpu).uuid);
        if card.is_some() || !replaced.is_empty() {
            self.swap.awake()?;
        }
        if !self.swap.is_cudas_uvm(self.link.fd) || mappings.iter().any(|it| Some(it.access.card()) != card) {
            self.swap.keep(self.account, object)?;
        }
        // A request that fails may have unmapped any of what lay there.
        self.send().inspect_err(|_| replaced.iter().for_each(|&(id, _)| _ = self.swap.blocks.remove(id)))?;
        mappings.iter().for_each(|&mapping| self.swap.blocks.map(object, mapping));
        Ok(())
    }

    fn put_counter(&self, channel: &Alloc) -> Option<PutCounter> {
        let (memory, offset) = channel.put_counter()?;
        PutCounter::new(self.cpu_maps.lock().get(memory)?, offset)
    }

    /// The group that the new object is, or belongs to.
    fn group_of(&self, alloc: &Alloc) -> Option<ObjectId> {
        match alloc.class {
            Class::OtherGroup => Some(alloc.id()),
            Class::CopyEngine { .. } => self.tables.objects.parent(alloc.parent),
            _ => Some(alloc.parent),
        }
    }

    /// If this is a group for copies, and all else that an engine needs is known.
    fn model(&self, group: ObjectId, schedule_size: usize) -> Option<Model> {
        let recipe = *self.swap.recipes.get(&group).filter(|recipe| recipe.engine_class != 0)?;
        let (device, channel) = (self.tables.objects.parent(group)?, self.swap.channels.in_group(group)?);
        let subdevice = channel.subdevice?;
        // libcuda makes two on newer cards, and rings the last.
        let mut doorbells = self.swap.doorbells.iter().rev().filter(|&&(_, parent)| parent == subdevice);
        Some(Model {
            device,
            subdevice,
            doorbell: doorbells.find_map(|&(id, _)| self.cpu_maps.lock().get(id))?,
            userd_flags: channel.counter?.memory.request.flags,
            recipes: [CopyRecipe { schedule_size, ..recipe }].into(),
        })
    }
}
