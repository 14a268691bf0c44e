//! The requests' format. The numbers are written out again here, so that a slip in the limiter's own shows.

use std::ffi::c_int;

use gpuslice_region::GpuUuid;

use crate::driver::ObjectId;

pub const FREE: u64 = 0x29;
pub const CONTROL: u64 = 0x2a;
pub const ALLOC: u64 = 0x2b;
pub const DUPLICATE: u64 = 0x34;
pub const SHARE: u64 = 0x35;
pub const HEAP: u64 = 0x4a;
pub const TRANSFER: u64 = 211;

pub const HOST_MEMORY: u32 = 0x3e;
pub const VIDEO_MEMORY: u32 = 0x40;
pub const CLIENT: u32 = 0x41;
pub const DEVICE: u32 = 0x80;
pub const SUBDEVICE: u32 = 0x2080;
pub const GROUP: u32 = 0xa06c;

pub const HEAP_FREE: u32 = 3;
pub const HEAP_INFO: u32 = 5;
pub const UUID: u32 = 0x2080_014a;
pub const EXPORT_ONE: u32 = 0x3d05;
pub const IMPORT_ONE: u32 = 0x3d06;
pub const EXPORT: u32 = 0x3d0b;
pub const IMPORT: u32 = 0x3d0c;

pub const VIRTUAL: u32 = 0x8_0000;
const ON_HOST: u32 = 1 << 25;
pub const ANYWHERE: u32 = 3 << 25;
const HUGE_PAGES: u32 = 3 << 23;
pub const PAGE: u64 = 2 << 20;

pub fn uuid(gpu: usize) -> GpuUuid {
    GpuUuid((gpu as u128 + 1).to_le_bytes())
}

pub fn status_offset(number: u64, size: u64) -> usize {
    match (number, size) {
        (ALLOC, 48) => 40,
        (ALLOC | CONTROL, _) => 28,
        (DUPLICATE, _) => 24,
        (HEAP | SHARE, _) => 20,
        _ => 12,
    }
}

/// Where the flags, the attributes and the size lie for each of the heap's ways to allocate.
pub fn heap_fields(function: u32) -> [usize; 3] {
    match function {
        6 => [52, 64, 88],
        14 => [52, 56, 80],
        _ => [52, 56, 88],
    }
}

/// A struct of a request, which lies at no particular alignment.
#[derive(Clone, Copy)]
pub struct Struct(*mut u8);

impl Struct {
    /// # Safety
    /// Every offset that is used later lies in the struct, which is still there; so for each pointer that is followed.
    pub unsafe fn at(start: *mut u8) -> Self {
        Self(start)
    }

    fn get<T>(self, offset: usize) -> T {
        // SAFETY: promised to `at`.
        unsafe { self.0.add(offset).cast::<T>().read_unaligned() }
    }

    pub fn set<T>(self, offset: usize, value: T) {
        // SAFETY: promised to `at`.
        unsafe { self.0.add(offset).cast::<T>().write_unaligned(value) }
    }

    pub fn u16(self, offset: usize) -> u16 {
        self.get(offset)
    }

    pub fn u32(self, offset: usize) -> u32 {
        self.get(offset)
    }

    pub fn u64(self, offset: usize) -> u64 {
        self.get(offset)
    }

    pub fn follow(self, offset: usize) -> Self {
        Self(self.u64(offset) as *mut u8)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Long,
    Short,
    /// With this function of the heap.
    Heap(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Card,
    Host,
    Anywhere,
    Virtual,
}

pub struct DriverCall {
    pub number: u64,
    pub bytes: Vec<u8>,
    /// What the pointer at byte 16 leads to, if there is one.
    pub params: Vec<u8>,
}

pub fn put(bytes: &mut [u8], offset: usize, value: impl AsRef<[u8]>) {
    bytes[offset..][..value.as_ref().len()].copy_from_slice(value.as_ref());
}

fn words(size: usize, first: &[u32]) -> Vec<u8> {
    let mut bytes: Vec<_> = first.iter().flat_map(|word| word.to_le_bytes()).collect();
    bytes.resize(size, 0);
    bytes
}

impl DriverCall {
    fn plain(number: u64, size: usize, first: &[u32]) -> Self {
        Self { number, bytes: words(size, first), params: Vec::new() }
    }

    fn control(client: u32, command: u32, params: Vec<u8>) -> Self {
        let size = params.len().try_into().unwrap();
        Self { params, ..Self::plain(CONTROL, 32, &[client, client, command, 0, 0, 0, size]) }
    }

    pub fn alloc(parent: ObjectId, handle: u32, class: u32, params: &[u32]) -> Self {
        Self { params: words(128, params), ..Self::plain(ALLOC, 48, &[parent.0, parent.1, handle, class]) }
    }

    pub fn memory(parent: ObjectId, handle: u32, form: Form, location: Location, bytes: u64) -> Self {
        let class = if location == Location::Card { VIDEO_MEMORY } else { HOST_MEMORY };
        let mut request = Self::alloc(parent, handle, class, &[]);
        let (block, [flags, attr, size]) = match form {
            Form::Long => (&mut request.params, [8, 24, 64]),
            Form::Short => {
                request.bytes.truncate(32);
                (&mut request.params, [8, 24, 64])
            }
            Form::Heap(function) => {
                request = Self::heap(parent, function, handle);
                (&mut request.bytes, heap_fields(function))
            }
        };
        let (flag, place) = match location {
            Location::Card => (0, 0),
            Location::Host => (0, ON_HOST),
            Location::Anywhere => (0, ANYWHERE),
            Location::Virtual => (VIRTUAL, 0),
        };
        put(block, flags, flag.to_le_bytes());
        put(block, attr, (place | HUGE_PAGES).to_le_bytes());
        put(block, size, bytes.to_le_bytes());
        request
    }

    pub fn heap(parent: ObjectId, function: u32, handle: u32) -> Self {
        let mut request = Self::plain(HEAP, 184, &[parent.0, parent.1, function]);
        put(&mut request.bytes, 44, handle.to_le_bytes());
        request
    }

    pub fn free(name: ObjectId) -> Self {
        Self::plain(FREE, 16, &[name.0, 0, name.1])
    }

    pub fn duplicate(parent: ObjectId, handle: u32, source: ObjectId) -> Self {
        Self::plain(DUPLICATE, 28, &[parent.0, parent.1, handle, source.0, source.1])
    }

    pub fn share(name: ObjectId) -> Self {
        Self::plain(SHARE, 24, &[name.0, name.1])
    }

    /// One handle for the first place goes in the older form.
    pub fn export(client: u32, fd: c_int, first: u16, handles: &[u32]) -> Self {
        if let (0, &[handle @ (1..)]) = (first, handles) {
            return Self::control(client, EXPORT_ONE, words(24, &[1, 0, 0, handle, fd.cast_unsigned()]));
        }
        let mut params = words(2128, &[fd.cast_unsigned()]);
        put(&mut params, 76, words(4 * handles.len(), handles));
        put(&mut params, 2124, u16::try_from(handles.len()).unwrap().to_le_bytes());
        put(&mut params, 2126, first.to_le_bytes());
        Self::control(client, EXPORT, params)
    }

    pub fn import(parent: ObjectId, fd: c_int, first: u16, handles: &[u32]) -> Self {
        if let (0, &[handle]) = (first, handles) {
            return Self::control(parent.0, IMPORT_ONE, words(20, &[fd.cast_unsigned(), 1, 0, parent.1, handle]));
        }
        let mut params = words(652, &[&[fd.cast_unsigned(), parent.1], handles].concat());
        put(&mut params, 648, u16::try_from(handles.len()).unwrap().to_le_bytes());
        put(&mut params, 650, first.to_le_bytes());
        Self::control(parent.0, IMPORT, params)
    }
}
