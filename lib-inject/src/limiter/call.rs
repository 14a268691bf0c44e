//! Serving one request: charge, pass it on, and note what the driver did.

use gpuslice_region::ledger::Charge;
use syscalls::Errno;

use crate::account::{Account, Refused};
use crate::driver::{Alloc, Field, Ioctl, Link, Made, Name, VideoMemory, abi};
use crate::gate::{Gate, Place};
use crate::memory::{Blocks, Kind, Managed, Objects};
use crate::sys::Mutex;

/// What the driver has granted this process.
#[derive(Default)]
pub struct Held {
    pub objects: Objects,
    pub blocks: Blocks,
}

pub struct Call<'a> {
    pub account: &'a Account,
    pub gate: &'a Gate,
    pub managed: &'a Mutex<Managed>,
    pub held: &'a mut Held,
    pub ioctl: &'a Ioctl<'a>,
    pub link: Link,
    pub status: Field<'a, u32>,
}

/// Why a request did not go through.
pub enum Stop {
    /// The call itself failed.
    Failed(Errno),
    /// The driver said no, and has set the status.
    Declined,
    /// The limiter says no, with this status.
    Refused(u32),
}

impl From<Refused> for Stop {
    /// CUDA reports this status as out of memory, and the context lives on.
    fn from(_: Refused) -> Self {
        Self::Refused(abi::NO_MEMORY)
    }
}

impl Call<'_> {
    pub fn send(&self) -> Result<(), Stop> {
        self.ioctl.send(self.link.kernel).map_err(Stop::Failed)?;
        if self.status.get() == abi::OK { Ok(()) } else { Err(Stop::Declined) }
    }

    /// Notes an object that the driver has made. Whatever had its name before must have been freed unseen.
    pub fn note(&mut self, name: Name, parent: Name, kind: Option<Kind>) {
        self.forget(name);
        if let Some(kind) = kind {
            self.held.objects.insert(name, parent.handle, kind);
        }
    }

    pub fn alloc(&mut self, alloc: &Alloc) -> Result<(), Stop> {
        let kind = match alloc.made {
            Made::Memory(memory) => return self.alloc_memory(alloc, memory),
            Made::Context => return self.alloc_context(alloc),
            Made::Device => Some(Kind::Device(None)),
            Made::Subdevice => Some(Kind::Subdevice(None)),
            Made::Channel { class } => return self.alloc_channel(alloc, class),
            Made::OtherGroup => Some(Kind::OtherGroup),
            Made::Other => None,
        };
        self.send()?;
        self.note(alloc.name(), alloc.parent, kind);
        Ok(())
    }

    fn alloc_channel(&mut self, alloc: &Alloc, class: u32) -> Result<(), Stop> {
        let (gate, parent) = (self.gate, self.held.objects.kind(alloc.parent));
        if parent.is_none() {
            gate.admit_foreign_channel(self.account).map_err(|Refused| Stop::Refused(abi::NO_PERMISSION))?;
        }
        self.send()?;
        let is_gated = parent == Some(Kind::Context);
        self.note(alloc.name(), alloc.parent, is_gated.then_some(Kind::Channel));
        if is_gated {
            gate.add_channel(self.account, alloc.parent, alloc.handle.get(), class);
        }
        Ok(())
    }

    fn alloc_memory(&mut self, alloc: &Alloc, memory: VideoMemory) -> Result<(), Stop> {
        let (account, gpu) = (self.account, self.own_card(alloc.parent)?);
        let charge = |bytes| Charge { gpu, bytes };
        let forecast = memory.bytes();
        account.charge(charge(forecast))?;
        self.send().inspect_err(|stop| {
            account.credit(charge(forecast));
            // The card itself is full, as it can be where the config overcommits it.
            if matches!(stop, Stop::Declined) && self.status.get() == abi::NO_MEMORY {
                account.slice.ledger.note_refusal(charge(forecast));
            }
        })?;

        let bytes = memory.bytes();
        if bytes < forecast {
            account.credit(charge(forecast - bytes));
        } else if bytes > forecast && account.charge(charge(bytes - forecast)).is_err() {
            if self.link.free(alloc.parent, alloc.handle.get()).is_ok() {
                account.credit(charge(forecast));
                self.forget(alloc.name());
                return Err(Refused.into());
            }
            // The card keeps it, so the program may as well have it and free it.
            account.force(charge(bytes - forecast));
        }
        let kind = (bytes > 0).then(|| Kind::Memory(self.held.blocks.add(charge(bytes))));
        self.note(alloc.name(), alloc.parent, kind);
        account.confirm(gpu);
        Ok(())
    }

    fn alloc_context(&mut self, alloc: &Alloc) -> Result<(), Stop> {
        let gpu = self.own_card(alloc.parent)?;
        let place = Place { gpu, link: self.link, subdevice: self.held.objects.subdevice(alloc.parent) };
        self.gate.admit(self.account, place).map_err(|Refused| Stop::Refused(abi::NO_PERMISSION))?;
        self.managed.lock().extend_to(self.account, gpu)?;
        self.send()?;
        self.note(alloc.name(), alloc.parent, Some(Kind::Context));
        self.gate.add_context(self.account, alloc.name(), place);
        Ok(())
    }

    pub fn free(&mut self, name: Name) -> Result<(), Stop> {
        // First, so that the gate never acts on a channel that is gone, and no channel is freed while it is closed.
        let doomed = self.held.objects.subtree(name);
        let gated = doomed.iter().filter(|(_, kind)| matches!(kind, Kind::Context | Kind::Channel));
        self.gate.opened_for(self.account, gated.map(|&(name, _)| name), || self.send())?;
        self.forget(name);
        Ok(())
    }

    fn forget(&mut self, name: Name) {
        for (name, kind) in self.held.objects.subtree(name) {
            self.held.objects.remove(name);
            match kind {
                Kind::Memory(block) => self.held.blocks.free_name(self.account, block, name),
                Kind::Context | Kind::Channel => self.gate.remove(self.account, name),
                Kind::Device(_) | Kind::Subdevice(_) | Kind::OtherGroup => {}
            }
        }
    }

    /// The program has set a context's time slice, as libcuda does once. The slice's own goes over it.
    pub fn restore_time_slice(&self, group: Name) -> Result<(), Stop> {
        self.gate.restore_time_slice(self.account, group).map_err(|Refused| Stop::Refused(abi::NO_PERMISSION))
    }

    /// Has `rewrite` cut the driver's figures to the slice's limit and its room.
    pub fn show_slice(&mut self, object: Name, rewrite: impl FnOnce(u64, u64)) -> Result<(), Stop> {
        self.send()?;
        let account = self.account;
        if let Some(gpu) = self.card(object)
            && let Some(limit) = account.slice.gpu(gpu).memory_limit
        {
            account.sweep(gpu);
            rewrite(limit, limit.saturating_sub(account.slice.ledger.used(gpu)));
        }
        Ok(())
    }

    /// The card on which something is to be made, which must be one of the slice's.
    fn own_card(&mut self, parent: Name) -> Result<usize, Stop> {
        if self.gate.has_failed() {
            return Err(Stop::Refused(abi::NO_PERMISSION));
        }
        self.card(parent).ok_or_else(|| {
            self.account.slice.error(format_args!("refused a GPU that is not part of this slice"));
            Refused.into()
        })
    }

    /// The position in the policy of the card that a device or a subdevice stands for.
    fn card(&mut self, name: Name) -> Option<usize> {
        let objects = &mut self.held.objects;
        if let Some(Kind::Device(Some(gpu)) | Kind::Subdevice(Some(gpu))) = objects.kind(name) {
            return Some(gpu);
        }
        let uuid = match objects.subdevice(name) {
            Some(subdevice) => self.link.uuid(subdevice),
            // Either kind: a forked child may go on using objects that only its parent saw made.
            None => self.link.uuid(name).or_else(|_| self.link.device_uuid(name)),
        };
        let gpu = self.account.slice.policy().gpus.iter().position(|gpu| Ok(gpu.uuid) == uuid)?;
        objects.set_card(name, gpu);
        Some(gpu)
    }
}
