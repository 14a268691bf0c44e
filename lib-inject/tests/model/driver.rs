//! A mock of the kernel driver. It reads requests in their real format, and its account is the truth.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_ulong, c_void};
use std::rc::Rc;

use gpuslice_limiter::Errno;

use crate::wire::{self, Struct};

pub const OK: u32 = 0;
pub const NO_MEMORY: u32 = 0x51;
const INVALID: u32 = 0x1f;
pub const CARD_BYTES: u64 = 1 << 36;

/// A client and a handle.
pub type ObjectId = (u32, u32);
/// The status of a request that went wrong.
type Answer = Result<(), u32>;

pub struct Memory {
    pub gpu: usize,
    pub bytes: u64,
}

#[derive(Clone)]
pub enum Kind {
    Device(usize),
    Subdevice(usize),
    Context(usize),
    Memory(Rc<Memory>),
    Other,
}

pub struct Object {
    pub parent: u32,
    pub kind: Kind,
}

/// What the driver does to the program's next request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mood {
    Fails,
    Declines,
    /// It gives so many bytes more than the limiter can foresee.
    Generous(u64),
}

#[derive(Default)]
pub struct Driver {
    pub objects: BTreeMap<ObjectId, Object>,
    /// By descriptor and place.
    pub exported: BTreeMap<(c_int, u16), Kind>,
    pub mood: Option<Mood>,
    pub declines_frees: bool,
    /// Runs in the middle of each request.
    pub interruption: Option<Rc<dyn Fn()>>,
    handles_made: u32,
}

thread_local! {
    pub static DRIVER: RefCell<Driver> = RefCell::default();
}

/// # Safety
/// `argument` is the struct that `request` names.
pub unsafe fn ioctl(_: c_int, request: c_ulong, argument: *mut c_void) -> Result<c_int, Errno> {
    if let Some(interruption) = DRIVER.with_borrow(|driver| driver.interruption.clone()) {
        interruption();
    }
    // SAFETY: the caller's promise.
    let mut block = unsafe { Struct::at(argument.cast()) };
    let (mut number, mut size) = (request & 0xff, request >> 16 & 0x3fff);
    if number == wire::TRANSFER {
        (number, size, block) = (block.u32(0).into(), block.u32(4).into(), block.follow(8));
    }
    DRIVER.with_borrow_mut(|driver| {
        let is_the_limiters = match number {
            wire::ALLOC => block.u32(12) == wire::SUBDEVICE,
            wire::CONTROL => block.u32(8) == wire::UUID,
            wire::FREE => matches!(driver.kind((block.u32(0), block.u32(8))), Ok(Kind::Subdevice(_))),
            _ => false,
        };
        let answer = match driver.mood.take_if(|_| !is_the_limiters) {
            Some(Mood::Fails) => return Err(Errno::EIO),
            Some(Mood::Declines) => Err(INVALID),
            Some(Mood::Generous(extra)) => driver.serve(number, block, extra),
            None => driver.serve(number, block, 0),
        };
        block.set(wire::status_offset(number, size), answer.err().unwrap_or(OK));
        Ok(0)
    })
}

impl Driver {
    pub fn used(&self, gpu: usize) -> u64 {
        let kinds = self.objects.values().map(|object| &object.kind).chain(self.exported.values());
        let sizes = kinds.filter_map(|kind| match kind {
            Kind::Memory(memory) if memory.gpu == gpu => Some((Rc::as_ptr(memory), memory.bytes)),
            _ => None,
        });
        sizes.collect::<BTreeMap<_, _>>().values().sum()
    }

    pub fn kind(&self, name: ObjectId) -> Result<Kind, u32> {
        self.objects.get(&name).map(|object| object.kind.clone()).ok_or(INVALID)
    }

    /// As in the real driver, a name that nothing has is no error.
    pub fn free(&mut self, (client, handle): ObjectId) {
        self.objects.remove(&(client, handle));
        let children = self.objects.iter().filter(|(name, object)| name.0 == client && object.parent == handle);
        for child in children.map(|(&name, _)| name).collect::<Vec<_>>() {
            self.free(child);
        }
    }

    fn serve(&mut self, number: u64, block: Struct, extra: u64) -> Answer {
        let (client, parent) = (block.u32(0), block.u32(4));
        match number {
            wire::ALLOC => self.alloc(block, extra),
            wire::HEAP => self.heap(block, extra),
            wire::CONTROL => self.control(block.u32(8), (client, parent), block.follow(16)),
            wire::DUPLICATE => self.make((client, parent), block, 8, self.kind((block.u32(12), block.u32(16)))?),
            wire::SHARE => self.kind((client, parent)).map(drop),
            wire::FREE if self.declines_frees => Err(INVALID),
            wire::FREE => {
                self.free((client, block.u32(8)));
                Ok(())
            }
            _ => panic!("no request has the number {number:#x}"),
        }
    }

    /// Makes an object under the handle at `offset`, or under one of its own choice if that is zero.
    fn make(&mut self, parent: ObjectId, block: Struct, offset: usize, kind: Kind) -> Answer {
        let parent = if parent.1 == 0 { (parent.0, parent.0) } else { parent };
        self.kind(parent)?;
        if block.u32(offset) == 0 {
            self.handles_made += 1;
            block.set(offset, 0xcaf0_0000 + self.handles_made);
        }
        let name = (parent.0, block.u32(offset));
        if self.objects.contains_key(&name) {
            return Err(INVALID);
        }
        self.objects.insert(name, Object { parent: parent.1, kind });
        Ok(())
    }

    fn gpu(&self, name: ObjectId) -> Result<usize, u32> {
        match self.kind(name)? {
            Kind::Device(gpu) | Kind::Subdevice(gpu) => Ok(gpu),
            _ => Err(INVALID),
        }
    }

    fn alloc(&mut self, block: Struct, extra: u64) -> Answer {
        let (parent, params) = ((block.u32(0), block.u32(4)), block.follow(16));
        let kind = match block.u32(12) {
            wire::CLIENT => {
                self.objects.insert((block.u32(8), block.u32(8)), Object { parent: 0, kind: Kind::Other });
                return Ok(());
            }
            wire::DEVICE => Kind::Device(params.u32(0) as usize),
            wire::SUBDEVICE => Kind::Subdevice(self.gpu(parent)?),
            wire::GROUP => Kind::Context(self.gpu(parent)?),
            wire::VIDEO_MEMORY => self.memory(parent, params, [8, 24, 64], extra)?,
            _ => Kind::Other,
        };
        self.make(parent, block, 8, kind)
    }

    fn memory(
        &self,
        parent: ObjectId,
        block: Struct,
        [flags, attr, size]: [usize; 3],
        extra: u64,
    ) -> Result<Kind, u32> {
        if block.u32(flags) & wire::VIRTUAL != 0 || block.u32(attr) & wire::ANYWHERE != 0 {
            return Ok(Kind::Other);
        }
        let bytes = block.u64(size).next_multiple_of(wire::PAGE) + extra;
        block.set(size, bytes);
        Ok(Kind::Memory(Rc::new(Memory { gpu: self.gpu(parent)?, bytes })))
    }

    fn heap(&mut self, block: Struct, extra: u64) -> Answer {
        let parent = (block.u32(0), block.u32(4));
        match block.u32(8) {
            wire::HEAP_FREE => self.free((parent.0, block.u32(44))),
            wire::HEAP_INFO => {
                block.set(24, CARD_BYTES);
                block.set(32, CARD_BYTES - self.used(self.gpu(parent)?));
            }
            function => {
                let kind = self.memory(parent, block, wire::heap_fields(function), extra)?;
                self.make(parent, block, 44, kind)?;
            }
        }
        Ok(())
    }

    fn control(&mut self, command: u32, object: ObjectId, params: Struct) -> Answer {
        match (command, self.kind(object)?) {
            (wire::UUID, Kind::Subdevice(gpu)) => params.set(12, wire::uuid(gpu).0),
            (wire::EXPORT_ONE, _) => self.export(params.u32(16), 0, &[(object.0, params.u32(12))])?,
            (wire::EXPORT, _) => {
                let names = (0..params.u16(2124)).map(|index| (object.0, params.u32(76 + 4 * usize::from(index))));
                self.export(params.u32(0), params.u16(2126), &names.collect::<Vec<_>>())?;
            }
            (wire::IMPORT_ONE, _) => {
                let kind = self.exported.get(&(params.u32(0).cast_signed(), 0)).ok_or(INVALID)?;
                self.make((object.0, params.u32(12)), params, 16, kind.clone())?;
            }
            (wire::IMPORT, _) => self.import(object.0, params)?,
            _ => return Err(INVALID),
        }
        Ok(())
    }

    fn export(&mut self, fd: u32, first: u16, names: &[ObjectId]) -> Answer {
        let kinds = names.iter().map(|&name| (name.1 != 0).then(|| self.kind(name)).transpose());
        for (place, kind) in (first..).zip(kinds.collect::<Result<Vec<_>, _>>()?) {
            self.exported.remove(&(fd.cast_signed(), place));
            self.exported.extend(kind.map(|kind| ((fd.cast_signed(), place), kind)));
        }
        Ok(())
    }

    /// Empty places are skipped, and a failure takes back what was made.
    fn import(&mut self, client: u32, params: Struct) -> Answer {
        let mut made = Vec::new();
        for index in 0..params.u16(648) {
            let Some(kind) = self.exported.get(&(params.u32(0).cast_signed(), params.u16(650) + index)) else {
                continue;
            };
            let handle = 8 + 4 * usize::from(index);
            if let Err(status) = self.make((client, params.u32(4)), params, handle, kind.clone()) {
                made.into_iter().for_each(|name| self.free(name));
                return Err(status);
            }
            made.push((client, params.u32(handle)));
        }
        Ok(())
    }
}
