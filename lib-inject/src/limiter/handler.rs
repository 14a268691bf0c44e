//! Serving one request: charge, pass it on, and note what the driver did.

use gpuslice_region::ledger::Charge;
use syscalls::Errno;

use crate::account::{Account, Need, Refused, Stop};
use crate::driver::{Alloc, Class, Field, Ioctl, Link, ObjectId, VideoMemory, abi};
use crate::gate::{CardHandle, Gate};
use crate::memory::{Blocks, Managed, ObjectKind, Objects};
use crate::swap::{CpuMaps, PAGE, Swap};
use crate::sys::Mutex;

/// What the driver has granted this process.
#[derive(Default)]
pub struct Tables {
    pub objects: Objects,
    pub blocks: Blocks,
}

pub struct Handler<'a> {
    pub account: &'a Account,
    pub gate: &'a Gate,
    pub managed: &'a Mutex<Managed>,
    pub cpu_maps: &'a Mutex<CpuMaps>,
    pub tables: &'a mut Tables,
    pub swap: &'a mut Swap,
    pub ioctl: &'a Ioctl<'a>,
    pub link: Link,
    pub status: Field<'a, u32>,
}

/// From the driver's figure in bytes to the slice's.
pub type Figure<'a> = &'a dyn Fn(u64) -> u64;

/// Why a request did not go through.
pub enum CallError {
    /// The call itself failed.
    Failed(Errno),
    /// The driver said no, and has set the status.
    Declined,
    /// The limiter says no, with this status.
    Refused(u32),
    /// Nothing has changed, and the request is to be served again.
    Waits(Need),
}

impl From<Stop> for CallError {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Refused => Refused.into(),
            Stop::Waits(need) => Self::Waits(need),
        }
    }
}

impl From<Refused> for CallError {
    /// CUDA reports this status as out of memory, and the context lives on.
    fn from(_: Refused) -> Self {
        Self::Refused(abi::NO_MEMORY)
    }
}

impl Handler<'_> {
    pub fn send(&self) -> Result<(), CallError> {
        self.ioctl.send(self.link.kernel).map_err(CallError::Failed)?;
        if self.status.get() == abi::OK { Ok(()) } else { Err(CallError::Declined) }
    }

    /// Notes an object that the driver has made. Whatever had its ID before must have been freed unseen.
    pub fn note(&mut self, id: ObjectId, parent: ObjectId, kind: Option<ObjectKind>) {
        self.forget(id);
        if let Some(kind) = kind {
            self.tables.objects.insert(id, parent.handle, kind);
        }
    }

    pub fn alloc(&mut self, alloc: &Alloc) -> Result<(), CallError> {
        let recipe = self.prepare_alloc(alloc)?;
        match alloc.class {
            Class::Memory(memory) => return self.alloc_memory(alloc, memory),
            Class::Context => return self.alloc_context(alloc),
            Class::Channel { class } => self.alloc_channel(alloc, class)?,
            Class::Device => self.alloc_plain(alloc, Some(ObjectKind::Device(None)))?,
            Class::Subdevice => self.alloc_plain(alloc, Some(ObjectKind::Subdevice(None)))?,
            Class::OtherGroup => self.alloc_plain(alloc, Some(ObjectKind::OtherGroup))?,
            Class::Doorbell => self.alloc_plain(alloc, Some(ObjectKind::Doorbell))?,
            Class::CopyEngine { .. } | Class::Other => self.alloc_plain(alloc, None)?,
        }
        self.follow_alloc(alloc, recipe);
        Ok(())
    }

    fn alloc_plain(&mut self, alloc: &Alloc, kind: Option<ObjectKind>) -> Result<(), CallError> {
        self.send()?;
        self.note(alloc.id(), alloc.parent, kind);
        Ok(())
    }

    fn alloc_channel(&mut self, alloc: &Alloc, class: u32) -> Result<(), CallError> {
        let (gate, parent) = (self.gate, self.tables.objects.kind(alloc.parent));
        if parent.is_none() {
            gate.admit_foreign_channel(self.account).map_err(|Refused| CallError::Refused(abi::NO_PERMISSION))?;
        }
        self.send()?;
        let is_gated = parent == Some(ObjectKind::Context);
        self.note(
            alloc.id(),
            alloc.parent,
            Some(if is_gated { ObjectKind::Channel } else { ObjectKind::OtherChannel }),
        );
        if is_gated {
            gate.add_channel(self.account, alloc.parent, alloc.handle.get(), class);
        }
        Ok(())
    }

    fn alloc_memory(&mut self, alloc: &Alloc, memory: VideoMemory) -> Result<(), CallError> {
        let (account, gpu) = (self.account, self.own_card(alloc.parent)?);
        let charge = |bytes| Charge { gpu, bytes };
        let forecast = memory.bytes();
        self.swap.prepare_for(account, charge(forecast));
        let params = self.swap.is_cudas(alloc.parent).then(|| alloc.block_params()).flatten();
        account.charge(charge(forecast), params.is_some() && forecast >= PAGE && self.swap.can_move(account, gpu))?;
        self.send().map_err(|stop| {
            account.credit(charge(forecast));
            // The card itself is full, as it can be where the config overcommits it.
            if matches!(stop, CallError::Declined) && self.status.get() == abi::NO_MEMORY {
                if account.swaps(gpu) {
                    return CallError::Waits(Need::of_driver(charge(forecast)));
                }
                account.region.ledger.note_refusal(charge(forecast));
            }
            stop
        })?;

        // The driver rounds up by less than a page, which is not worth asking the arbiter for.
        let bytes = memory.bytes();
        if bytes < forecast {
            account.credit(charge(forecast - bytes));
        } else if bytes > forecast && account.charge_within_limit(charge(bytes - forecast)).is_err() {
            if self.link.free(alloc.parent, alloc.handle.get()).is_ok() {
                account.credit(charge(forecast));
                self.forget(alloc.id());
                return Err(Refused.into());
            }
            // The card keeps it, so the program may as well have it and free it.
            account.force(charge(bytes - forecast));
        }
        let kind = (bytes > 0).then(|| ObjectKind::Memory(self.tables.blocks.add(charge(bytes))));
        self.note(alloc.id(), alloc.parent, kind);
        if let Some(params) = params.filter(|_| bytes > 0 && bytes.is_multiple_of(PAGE)) {
            self.swap.blocks.add(alloc.id(), alloc.parent, charge(bytes), params);
        }
        account.confirm(gpu);
        Ok(())
    }

    fn alloc_context(&mut self, alloc: &Alloc) -> Result<(), CallError> {
        let gpu = self.own_card(alloc.parent)?;
        let card = CardHandle { gpu, link: self.link, subdevice: self.tables.objects.subdevice(alloc.parent) };
        self.gate.admit(self.account, card).map_err(|Refused| CallError::Refused(abi::NO_PERMISSION))?;
        self.managed.lock().extend_to(self.account, gpu)?;
        self.send()?;
        self.note(alloc.id(), alloc.parent, Some(ObjectKind::Context));
        self.gate.add_context(self.account, alloc.id(), card);
        Ok(())
    }

    pub fn free(&mut self, id: ObjectId) -> Result<(), CallError> {
        // First, so that the gate never acts on a channel that is gone, and no channel is freed while it is closed.
        let doomed = self.tables.objects.subtree(id);
        let gated = doomed.iter().filter(|(_, kind)| matches!(kind, ObjectKind::Context | ObjectKind::Channel));
        if self.prepare_free(id, &doomed)? {
            self.gate.opened_for(self.account, gated.map(|&(id, _)| id), || self.send())?;
        } else {
            self.status.set(abi::OK);
        }
        self.forget(id);
        Ok(())
    }

    fn forget(&mut self, id: ObjectId) {
        self.forget_cpu_mapping(id);
        self.swap.forget_client(id);
        for (id, kind) in self.tables.objects.subtree(id) {
            self.tables.objects.remove(id);
            self.forget_cpu_mapping(id);
            self.swap.forget(self.account, id);
            match kind {
                ObjectKind::Memory(block) => self.tables.blocks.free_object(self.account, block, id),
                ObjectKind::Context | ObjectKind::Channel => self.gate.remove(self.account, id),
                _ => {}
            }
        }
    }

    /// The program has set a context's time slice, as libcuda does once. The slice's own goes over it.
    pub fn restore_time_slice(&self, group: ObjectId) -> Result<(), CallError> {
        self.gate.restore_time_slice(self.account, group).map_err(|Refused| CallError::Refused(abi::NO_PERMISSION))
    }

    /// Has `rewrite` change the driver's totals by the first function, and its figures of free memory by the second.
    pub fn show_slice(&mut self, object: ObjectId, rewrite: impl FnOnce(Figure, Figure)) -> Result<(), CallError> {
        self.send()?;
        let account = self.account;
        if let Some(gpu) = self.card(object)
            && let Some(limit) = account.region.gpu(gpu).memory_limit
        {
            account.sweep(gpu);
            let room = limit.saturating_sub(account.region.ledger.used(gpu));
            // A borrower's neighbours make room for it.
            let is_borrower = account.swaps(gpu);
            rewrite(&|total| total.min(limit), &|free| if is_borrower { room } else { free.min(room) });
        }
        Ok(())
    }

    /// The card on which something is to be made, which must be one of the slice's.
    fn own_card(&mut self, parent: ObjectId) -> Result<usize, CallError> {
        if self.gate.has_failed() {
            return Err(CallError::Refused(abi::NO_PERMISSION));
        }
        self.card(parent).ok_or_else(|| {
            self.account.region.error(format_args!("refused a GPU that is not part of this slice"));
            Refused.into()
        })
    }

    /// The position in the policy of the card that a device or a subdevice stands for.
    pub fn card(&mut self, id: ObjectId) -> Option<usize> {
        let objects = &mut self.tables.objects;
        if let Some(ObjectKind::Device(Some(gpu)) | ObjectKind::Subdevice(Some(gpu))) = objects.kind(id) {
            return Some(gpu);
        }
        let uuid = match objects.subdevice(id) {
            Some(subdevice) => self.link.uuid(subdevice),
            // Either kind: a forked child may go on using objects that only its parent saw made.
            None => self.link.uuid(id).or_else(|_| self.link.device_uuid(id)),
        };
        let gpu = self.account.region.policy().gpus.iter().position(|gpu| Ok(gpu.uuid) == uuid)?;
        objects.set_card(id, gpu);
        Some(gpu)
    }
}
