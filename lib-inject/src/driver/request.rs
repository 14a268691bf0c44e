//! Reading the program's requests. Those that the limiter has no part in are [`Request::Other`].

use alloc::vec::Vec;

use super::raw::{Block, Field, Ioctl};
use super::{Name, abi};
use crate::sys::Fd;

/// More entries than the driver answers in one list of memory figures.
const MOST_FIGURES: usize = 256;

pub enum Request<'a> {
    Alloc(Alloc<'a>),
    Free(Name),
    Duplicate {
        parent: Name,
        handle: Field<'a, u32>,
        source: Name,
    },
    /// Other processes may duplicate this object from now on.
    Share(Name),
    /// Puts objects at places of a descriptor. A handle of zero empties its place.
    Export {
        fd: Field<'a, i32>,
        objects: Vec<(u16, Name)>,
    },
    Import {
        fd: Fd,
        parent: Name,
        /// The driver fills in a handle that is zero.
        objects: Vec<(u16, Field<'a, u32>)>,
    },
    /// Asks for a card's totals and its free memory, each in KiB.
    Figures {
        subdevice: Name,
        totals: Vec<Field<'a, u32>>,
        free: Vec<Field<'a, u32>>,
    },
    /// The same, the older way and in bytes.
    HeapFigures {
        device: Name,
        total: Field<'a, u64>,
        free: Field<'a, u64>,
    },
    Schedule(Name),
    TimeSlice(Name),
    Other,
}

pub struct Alloc<'a> {
    pub parent: Name,
    /// The driver fills this in if it is zero.
    pub handle: Field<'a, u32>,
    pub made: Made<'a>,
}

pub enum Made<'a> {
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
    /// The new object's name, once the driver has made it. A new client has no client but itself.
    pub fn name(&self) -> Name {
        let handle = self.handle.get();
        if self.parent.client == 0 { Name { client: handle, handle } } else { self.parent.sibling(handle) }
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

impl<'a> Request<'a> {
    /// The request, and where its status goes. `None` if it is of a kind that matters and its layout is not known.
    pub fn read(ioctl: &Ioctl<'a>) -> Option<(Self, Option<Field<'a, u32>>)> {
        let (mut number, mut block) = (ioctl.number(), ioctl.block());
        if number == abi::transfer::NUMBER {
            let outer = block.filter(|outer| outer.size() == abi::transfer::SIZE)?;
            number = outer.get(abi::transfer::INNER_NUMBER)?;
            block = outer.follow(abi::transfer::INNER, outer.get::<u32>(abi::transfer::INNER_SIZE)? as usize);
        }
        // The driver fails a request that has no struct.
        let Some(block) = block else { return Some((Self::Other, None)) };
        let (request, status) = match (number, block.size()) {
            (abi::alloc::NUMBER, abi::alloc::SIZE) => (alloc(block)?, abi::alloc::STATUS),
            (abi::alloc::NUMBER, abi::alloc::SHORT_SIZE) => (alloc(block)?, abi::alloc::SHORT_STATUS),
            (abi::heap::NUMBER, abi::heap::SIZE) => (heap(block)?, abi::heap::STATUS),
            (abi::control::NUMBER, abi::control::SIZE) => (control(block)?, abi::control::STATUS),
            (abi::duplicate::NUMBER, abi::duplicate::SIZE) => (duplicate(block)?, abi::duplicate::STATUS),
            (abi::free::NUMBER, abi::free::SIZE) => {
                (Self::Free(name(block, abi::free::CLIENT, abi::free::HANDLE)?), abi::free::STATUS)
            }
            (abi::share::NUMBER, abi::share::SIZE) => {
                (Self::Share(name(block, abi::share::CLIENT, abi::share::HANDLE)?), abi::share::STATUS)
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
        Some((request, block.field(status)))
    }
}

fn name(block: Block, client: usize, handle: usize) -> Option<Name> {
    Some(Name { client: block.get(client)?, handle: block.get(handle)? })
}

fn alloc(block: Block<'_>) -> Option<Request<'_>> {
    use abi::alloc::{CLASS, CLIENT, FLAGS, HANDLE, PARAMS, PARENT, SERIALISED};
    let plain = block.get::<u32>(FLAGS).is_none_or(|flags| flags & SERIALISED == 0);
    let params = |size| block.follow(PARAMS, size).filter(|_| plain);
    let made = match block.get(CLASS)? {
        abi::CLASS_DEVICE => Made::Device,
        abi::CLASS_SUBDEVICE => Made::Subdevice,
        abi::CLASS_VIDEO_MEMORY => {
            memory(params(abi::video::BYTES + 8)?, abi::video::FLAGS, abi::video::ATTR, abi::video::BYTES)?
        }
        abi::CLASS_CHANNEL_GROUP => match params(abi::GROUP_ENGINE + 4)?.get(abi::GROUP_ENGINE)? {
            // Before Ampere, a group that names no engine is on the first compute engine.
            abi::DEFAULT_ENGINE..=abi::LAST_COMPUTE_ENGINE => Made::Context,
            _ => Made::OtherGroup,
        },
        class if class & 0xff == abi::CLASS_CHANNEL_LOW_BYTE => Made::Channel { class },
        _ => Made::Other,
    };
    Some(Request::Alloc(Alloc { parent: name(block, CLIENT, PARENT)?, handle: block.field(HANDLE)?, made }))
}

fn memory(block: Block<'_>, flags: usize, attr: usize, bytes: usize) -> Option<Made<'_>> {
    let attr = block.field::<u32>(attr)?;
    // The driver takes every other location, "any" too, as the host.
    let on_host = attr.get() >> abi::ATTR_LOCATION_SHIFT & 3 != abi::LOCATION_CARD;
    if on_host || block.get::<u32>(flags)? & abi::FLAG_VIRTUAL != 0 {
        return Some(Made::Other);
    }
    Some(Made::Memory(VideoMemory { bytes: block.field(bytes)?, attr }))
}

fn heap(block: Block<'_>) -> Option<Request<'_>> {
    use abi::heap::*;
    let parent = name(block, CLIENT, PARENT)?;
    let (attr, bytes) = match block.get(FUNCTION)? {
        ALLOC => (ATTR, BYTES),
        ALLOC_TILED => (TILED_ATTR, TILED_BYTES),
        ALLOC_RANGE => (ATTR, RANGE_BYTES),
        FREE => return Some(Request::Free(name(block, CLIENT, HANDLE)?)),
        INFO => {
            return Some(Request::HeapFigures {
                device: parent,
                total: block.field(TOTAL)?,
                free: block.field(FREE_BYTES)?,
            });
        }
        _ => return Some(Request::Other),
    };
    Some(Request::Alloc(Alloc { parent, handle: block.field(HANDLE)?, made: memory(block, FLAGS, attr, bytes)? }))
}

fn duplicate(block: Block<'_>) -> Option<Request<'_>> {
    use abi::duplicate::{CLIENT, HANDLE, PARENT, SOURCE_CLIENT, SOURCE_HANDLE};
    Some(Request::Duplicate {
        parent: name(block, CLIENT, PARENT)?,
        handle: block.field(HANDLE)?,
        source: name(block, SOURCE_CLIENT, SOURCE_HANDLE)?,
    })
}

fn control(block: Block<'_>) -> Option<Request<'_>> {
    use abi::{export, export_one, import, import_one, memory_info};
    let object = name(block, abi::control::CLIENT, abi::control::HANDLE)?;
    let size = block.get::<u32>(abi::control::PARAMS_SIZE)? as usize;
    let plain = block.get::<u32>(abi::control::FLAGS)? & abi::control::SERIALISED == 0;
    let params = |known| block.follow(abi::control::PARAMS, size).filter(|_| plain && size == known);
    let objects = |params, handles, count, first| {
        let places = places(params, handles, count, first)?.into_iter();
        Some(places.map(|(place, handle)| (place, object.sibling(handle.get()))).collect())
    };
    Some(match block.get(abi::control::COMMAND)? {
        export_one::COMMAND => {
            let params = params(export_one::SIZE)?;
            Request::Export { fd: params.field(export_one::FD)?, objects: objects(params, export_one::HANDLE, 1, 0)? }
        }
        export::COMMAND => {
            let params = params(export::SIZE)?;
            let count = params.get::<u16>(export::COUNT)?.min(export::MOST);
            let objects = objects(params, export::HANDLES, count, params.get(export::FIRST_PLACE)?)?;
            Request::Export { fd: params.field(export::FD)?, objects }
        }
        import_one::COMMAND => {
            let params = params(import_one::SIZE)?;
            let (fd, parent) = (Fd(params.get(import_one::FD)?), object.sibling(params.get(import_one::PARENT)?));
            Request::Import { fd, parent, objects: places(params, import_one::HANDLE, 1, 0)? }
        }
        import::COMMAND => {
            let params = params(import::SIZE)?;
            let (fd, parent) = (Fd(params.get(import::FD)?), object.sibling(params.get(import::PARENT)?));
            let count = params.get::<u16>(import::COUNT)?.min(import::MOST);
            Request::Import {
                fd,
                parent,
                objects: places(params, import::HANDLES, count, params.get(import::FIRST_PLACE)?)?,
            }
        }
        // The list's capacity grows from release to release, so any size is known.
        memory_info::COMMAND => {
            let params = params(size)?;
            figures(object, params, memory_info::LIST, params.get::<u32>(0)? as usize)
        }
        memory_info::POINTER_COMMAND => {
            let params = params(memory_info::POINTER_SIZE)?;
            let count = (params.get::<u32>(0)? as usize).min(MOST_FIGURES);
            let list = params.follow(memory_info::POINTER, count * memory_info::ENTRY_SIZE);
            list.map_or(Request::Other, |list| figures(object, list, 0, count))
        }
        abi::group::SCHEDULE => Request::Schedule(object),
        abi::group::TIME_SLICE => Request::TimeSlice(object),
        _ => Request::Other,
    })
}

/// A descriptor's places from `first` on, each with its entry in the list at `handles`.
fn places(params: Block<'_>, handles: usize, count: u16, first: u16) -> Option<Vec<(u16, Field<'_, u32>)>> {
    (0..count).map(|i| Some((first.wrapping_add(i), params.field(handles + 4 * usize::from(i))?))).collect()
}

fn figures(subdevice: Name, list: Block<'_>, start: usize, count: usize) -> Request<'_> {
    use abi::memory_info::*;
    let (mut totals, mut free) = (Vec::new(), Vec::new());
    for entry in (0..count.min(MOST_FIGURES)).map(|index| start + index * ENTRY_SIZE) {
        match list.get(entry) {
            Some(RAM_SIZE..=MAPPABLE_HEAP_SIZE | USABLE_RAM_SIZE) => totals.extend(list.field(entry + ENTRY_KIB)),
            Some(HEAP_FREE | LARGEST_FREE) => free.extend(list.field(entry + ENTRY_KIB)),
            _ => {}
        }
    }
    if totals.is_empty() && free.is_empty() { Request::Other } else { Request::Figures { subdevice, totals, free } }
}
