//! Reading the program's requests. Those that the limiter has no part in are [`DriverCall::Other`].

use alloc::vec::Vec;

use super::raw::{Field, Ioctl, Params};
use super::{ObjectId, abi};
use crate::sys::Fd;

/// More entries than the driver answers in one list of memory figures.
const MAX_INFO_ENTRIES: usize = 256;

pub enum DriverCall<'a> {
    Alloc(Alloc<'a>),
    Free(ObjectId),
    Duplicate {
        parent: ObjectId,
        handle: Field<'a, u32>,
        source: ObjectId,
    },
    /// Other processes may duplicate this object from now on.
    Share(ObjectId),
    /// Puts objects at indices of a descriptor. A handle of zero empties its index.
    Export {
        fd: Field<'a, i32>,
        objects: Vec<(u16, ObjectId)>,
    },
    Import {
        fd: Fd,
        parent: ObjectId,
        /// The driver fills in a handle that is zero.
        objects: Vec<(u16, Field<'a, u32>)>,
    },
    /// Asks for a card's totals and its free memory, each in KiB.
    MemoryInfo {
        subdevice: ObjectId,
        totals: Vec<Field<'a, u32>>,
        free: Vec<Field<'a, u32>>,
    },
    /// The same, the older way and in bytes.
    HeapInfo {
        device: ObjectId,
        total: Field<'a, u64>,
        free: Field<'a, u64>,
    },
    Schedule(ObjectId),
    TimeSlice(ObjectId),
    Other,
}

pub struct Alloc<'a> {
    pub parent: ObjectId,
    /// The driver fills this in if it is zero.
    pub handle: Field<'a, u32>,
    pub class: Class<'a>,
}

pub enum Class<'a> {
    Device,
    Subdevice,
    Memory(VideoMemory<'a>),
    /// A channel group on the compute engine: one for each CUDA context.
    Context,
    /// A channel group on a copy or a video engine.
    OtherGroup,
    Channel {
        class: u32,
    },
    Other,
}

#[derive(Clone, Copy)]
pub struct VideoMemory<'a> {
    bytes: Field<'a, u64>,
    attr: Field<'a, u32>,
}

impl Alloc<'_> {
    /// The new object's ID, once the driver has made it. A new client has no client but itself.
    pub fn id(&self) -> ObjectId {
        let handle = self.handle.get();
        if self.parent.client == 0 { ObjectId { client: handle, handle } } else { self.parent.sibling(handle) }
    }
}

impl VideoMemory<'_> {
    /// What it takes on the card: a forecast before the driver has answered, and the driver's own figure after.
    pub fn bytes(self) -> u64 {
        let attr = self.attr.get();
        let page = if attr >> abi::ATTR_PAGE_SIZE_SHIFT & 3 == abi::PAGE_SIZE_HUGE { 2 << 20 } else { 4096 };
        self.bytes.get().checked_next_multiple_of(page).unwrap_or(u64::MAX)
    }
}

impl<'a> DriverCall<'a> {
    /// The request, and where its status goes. `None` if it is of a kind that matters and its layout is not known.
    pub fn read(ioctl: &Ioctl<'a>) -> Option<(Self, Option<Field<'a, u32>>)> {
        let (mut number, mut args) = (ioctl.number(), ioctl.params());
        if number == abi::transfer::NUMBER {
            let outer = args.filter(|outer| outer.size() == abi::transfer::SIZE)?;
            number = outer.get(abi::transfer::INNER_NUMBER)?;
            args = outer.follow(abi::transfer::INNER, outer.get::<u32>(abi::transfer::INNER_SIZE)? as usize);
        }
        // The driver fails a request that has no struct.
        let Some(args) = args else { return Some((Self::Other, None)) };
        let (call, status) = match (number, args.size()) {
            (abi::alloc::NUMBER, abi::alloc::SIZE) => (alloc(args)?, abi::alloc::STATUS),
            (abi::alloc::NUMBER, abi::alloc::SHORT_SIZE) => (alloc(args)?, abi::alloc::SHORT_STATUS),
            (abi::heap::NUMBER, abi::heap::SIZE) => (heap(args)?, abi::heap::STATUS),
            (abi::control::NUMBER, abi::control::SIZE) => (control(args)?, abi::control::STATUS),
            (abi::duplicate::NUMBER, abi::duplicate::SIZE) => (duplicate(args)?, abi::duplicate::STATUS),
            (abi::free::NUMBER, abi::free::SIZE) => {
                (Self::Free(id(args, abi::free::CLIENT, abi::free::HANDLE)?), abi::free::STATUS)
            }
            (abi::share::NUMBER, abi::share::SIZE) => {
                (Self::Share(id(args, abi::share::CLIENT, abi::share::HANDLE)?), abi::share::STATUS)
            }
            (
                abi::alloc::NUMBER
                | abi::heap::NUMBER
                | abi::control::NUMBER
                | abi::duplicate::NUMBER
                | abi::free::NUMBER
                | abi::share::NUMBER,
                _,
            ) => return None,
            _ => return Some((Self::Other, None)),
        };
        Some((call, args.field(status)))
    }
}

fn id(args: Params, client: usize, handle: usize) -> Option<ObjectId> {
    Some(ObjectId { client: args.get(client)?, handle: args.get(handle)? })
}

fn alloc(args: Params<'_>) -> Option<DriverCall<'_>> {
    use abi::alloc::{CLASS, CLIENT, FLAGS, HANDLE, PARAMS, PARENT, SERIALISED};
    let plain = args.get::<u32>(FLAGS).is_none_or(|flags| flags & SERIALISED == 0);
    let params = |size| args.follow(PARAMS, size).filter(|_| plain);
    let class = match args.get(CLASS)? {
        abi::CLASS_DEVICE => Class::Device,
        abi::CLASS_SUBDEVICE => Class::Subdevice,
        abi::CLASS_VIDEO_MEMORY => {
            memory(params(abi::video::BYTES + 8)?, abi::video::FLAGS, abi::video::ATTR, abi::video::BYTES)?
        }
        abi::CLASS_CHANNEL_GROUP => match params(abi::GROUP_ENGINE + 4)?.get(abi::GROUP_ENGINE)? {
            // Before Ampere, a group that names no engine is on the first compute engine.
            abi::DEFAULT_ENGINE..=abi::LAST_COMPUTE_ENGINE => Class::Context,
            _ => Class::OtherGroup,
        },
        class if class & 0xff == abi::CLASS_CHANNEL_LOW_BYTE => Class::Channel { class },
        _ => Class::Other,
    };
    Some(DriverCall::Alloc(Alloc { parent: id(args, CLIENT, PARENT)?, handle: args.field(HANDLE)?, class }))
}

fn memory(args: Params<'_>, flags: usize, attr: usize, bytes: usize) -> Option<Class<'_>> {
    let attr = args.field::<u32>(attr)?;
    // The driver takes every other location, "any" too, as the host.
    let on_host = attr.get() >> abi::ATTR_LOCATION_SHIFT & 3 != abi::LOCATION_CARD;
    if on_host || args.get::<u32>(flags)? & abi::FLAG_VIRTUAL != 0 {
        return Some(Class::Other);
    }
    Some(Class::Memory(VideoMemory { bytes: args.field(bytes)?, attr }))
}

fn heap(args: Params<'_>) -> Option<DriverCall<'_>> {
    use abi::heap::*;
    let parent = id(args, CLIENT, PARENT)?;
    let (attr, bytes) = match args.get(FUNCTION)? {
        ALLOC => (ATTR, BYTES),
        ALLOC_TILED => (TILED_ATTR, TILED_BYTES),
        ALLOC_RANGE => (ATTR, RANGE_BYTES),
        FREE => return Some(DriverCall::Free(id(args, CLIENT, HANDLE)?)),
        INFO => {
            return Some(DriverCall::HeapInfo {
                device: parent,
                total: args.field(TOTAL)?,
                free: args.field(FREE_BYTES)?,
            });
        }
        _ => return Some(DriverCall::Other),
    };
    Some(DriverCall::Alloc(Alloc { parent, handle: args.field(HANDLE)?, class: memory(args, FLAGS, attr, bytes)? }))
}

fn duplicate(args: Params<'_>) -> Option<DriverCall<'_>> {
    use abi::duplicate::{CLIENT, HANDLE, PARENT, SOURCE_CLIENT, SOURCE_HANDLE};
    Some(DriverCall::Duplicate {
        parent: id(args, CLIENT, PARENT)?,
        handle: args.field(HANDLE)?,
        source: id(args, SOURCE_CLIENT, SOURCE_HANDLE)?,
    })
}

fn control(args: Params<'_>) -> Option<DriverCall<'_>> {
    use abi::{export, export_one, import, import_one, memory_info};
    let object = id(args, abi::control::CLIENT, abi::control::HANDLE)?;
    let size = args.get::<u32>(abi::control::PARAMS_SIZE)? as usize;
    let plain = args.get::<u32>(abi::control::FLAGS)? & abi::control::SERIALISED == 0;
    let params = |known| args.follow(abi::control::PARAMS, size).filter(|_| plain && size == known);
    let objects = |params, handles, count, first| {
        let indexed = indexed(params, handles, count, first)?.into_iter();
        Some(indexed.map(|(index, handle)| (index, object.sibling(handle.get()))).collect())
    };
    Some(match args.get(abi::control::COMMAND)? {
        export_one::COMMAND => {
            let params = params(export_one::SIZE)?;
            DriverCall::Export {
                fd: params.field(export_one::FD)?,
                objects: objects(params, export_one::HANDLE, 1, 0)?,
            }
        }
        export::COMMAND => {
            let params = params(export::SIZE)?;
            let count = params.get::<u16>(export::COUNT)?.min(export::MAX_ENTRIES);
            let objects = objects(params, export::HANDLES, count, params.get(export::FIRST_INDEX)?)?;
            DriverCall::Export { fd: params.field(export::FD)?, objects }
        }
        import_one::COMMAND => {
            let params = params(import_one::SIZE)?;
            let (fd, parent) = (Fd(params.get(import_one::FD)?), object.sibling(params.get(import_one::PARENT)?));
            DriverCall::Import { fd, parent, objects: indexed(params, import_one::HANDLE, 1, 0)? }
        }
        import::COMMAND => {
            let params = params(import::SIZE)?;
            let (fd, parent) = (Fd(params.get(import::FD)?), object.sibling(params.get(import::PARENT)?));
            let count = params.get::<u16>(import::COUNT)?.min(import::MAX_ENTRIES);
            DriverCall::Import {
                fd,
                parent,
                objects: indexed(params, import::HANDLES, count, params.get(import::FIRST_INDEX)?)?,
            }
        }
        // The list's capacity grows from release to release, so any size is known.
        memory_info::COMMAND => {
            let params = params(size)?;
            memory_info_list(object, params, memory_info::LIST, params.get::<u32>(0)? as usize)
        }
        memory_info::POINTER_COMMAND => {
            let params = params(memory_info::POINTER_SIZE)?;
            let count = (params.get::<u32>(0)? as usize).min(MAX_INFO_ENTRIES);
            let list = params.follow(memory_info::POINTER, count * memory_info::ENTRY_SIZE);
            list.map_or(DriverCall::Other, |list| memory_info_list(object, list, 0, count))
        }
        abi::group::SCHEDULE => DriverCall::Schedule(object),
        abi::group::TIME_SLICE => DriverCall::TimeSlice(object),
        _ => DriverCall::Other,
    })
}

/// A descriptor's indices from `first` on, each with its entry in the list at `handles`.
fn indexed(params: Params<'_>, handles: usize, count: u16, first: u16) -> Option<Vec<(u16, Field<'_, u32>)>> {
    (0..count).map(|i| Some((first.wrapping_add(i), params.field(handles + 4 * usize::from(i))?))).collect()
}

fn memory_info_list(subdevice: ObjectId, list: Params<'_>, start: usize, count: usize) -> DriverCall<'_> {
    use abi::memory_info::*;
    let (mut totals, mut free) = (Vec::new(), Vec::new());
    for entry in (0..count.min(MAX_INFO_ENTRIES)).map(|index| start + index * ENTRY_SIZE) {
        match list.get(entry) {
            Some(RAM_SIZE..=MAPPABLE_HEAP_SIZE | USABLE_RAM_SIZE) => totals.extend(list.field(entry + ENTRY_KIB)),
            Some(HEAP_FREE | LARGEST_FREE) => free.extend(list.field(entry + ENTRY_KIB)),
            _ => {}
        }
    }
    if totals.is_empty() && free.is_empty() {
        DriverCall::Other
    } else {
        DriverCall::MemoryInfo { subdevice, totals, free }
    }
}
