//! The program's request structs, behind checked accessors. They may be unaligned, and the driver writes to them.

use core::ffi::{c_int, c_ulong, c_void};
use core::marker::PhantomData;
use core::ptr::NonNull;

use gpuslice_region::mark::{HEAP_CONTROL, MARKED, marked};
use syscalls::Errno;

use super::abi;
use crate::sys::Fd;

/// The way on to the driver: the next `ioctl` in the process.
#[derive(Clone, Copy)]
pub struct Kernel(pub unsafe fn(c_int, c_ulong, *mut c_void) -> Result<c_int, Errno>);

/// One call of `ioctl` by the program.
pub struct Ioctl<'a> {
    pub(crate) fd: Fd,
    request: c_ulong,
    argument: *mut c_void,
    during: PhantomData<&'a mut [u8]>,
}

/// A struct in the program's memory.
#[derive(Clone, Copy)]
pub struct Params<'a> {
    start: NonNull<u8>,
    size: usize,
    during: PhantomData<&'a mut [u8]>,
}

/// An integer in such a struct.
#[derive(Clone, Copy)]
pub struct Field<'a, T>(NonNull<T>, PhantomData<&'a mut T>);

/// Types for which any bytes are a value.
pub trait Integer: Copy {}
impl Integer for u8 {}
impl Integer for u16 {}
impl Integer for u32 {}
impl Integer for i32 {}
impl Integer for u64 {}

impl<'a> Ioctl<'a> {
    /// # Safety
    /// `argument` is null, or points for `'a` to the struct that `request` names; the same holds for each pointer that
    /// the driver would follow from there.
    pub unsafe fn new(fd: c_int, request: c_ulong, argument: *mut c_void) -> Self {
        Self { fd: Fd(fd), request, argument, during: PhantomData }
    }

    /// The kernel reads only 32 bits of a request, and callers differ in how they widen it.
    pub(super) fn code(&self) -> u32 {
        u32::try_from(self.request & 0xffff_ffff).unwrap_or_default()
    }

    /// Whether the request has the letter of NVIDIA's driver. Other drivers use it too.
    pub fn has_nvidias_letter(&self) -> bool {
        self.code() >> 8 & 0xff == abi::MAGIC
    }

    /// Whether it has the letter of RDMA's verbs, GDRCopy or GPUDirect Storage, whose drivers pin the card's memory where
    /// no limiter sees.
    pub fn is_for_rdma(&self) -> bool {
        [0x1b, 0xda, 0x74].contains(&(self.code() >> 8 & 0xff))
    }

    pub fn initialises_uvm(&self) -> bool {
        self.code() == abi::uvm::INITIALISE
    }

    pub(crate) fn number(&self) -> u32 {
        self.code() & 0xff
    }

    /// The argument, at the size that the request states.
    pub(super) fn params(&self) -> Option<Params<'a>> {
        Params::at(self.argument.cast(), (self.code() >> 16 & 0x3fff) as usize)
    }

    /// UVM's requests state no size, so the caller must know it.
    pub(super) fn uvm_params(&self, size: usize) -> Option<Params<'a>> {
        Params::at(self.argument.cast(), size)
    }

    pub(crate) fn uvm_flags(&self) -> Option<Field<'a, u64>> {
        self.uvm_params(8).filter(|_| self.initialises_uvm())?.field(abi::uvm::FLAGS)
    }

    /// Sends `UVM_INITIALIZE` so that it passes the container's seccomp rule.
    pub(crate) fn send_marked(&self, kernel: Kernel) -> Result<c_int, Errno> {
        Self { request: MARKED, ..*self }.send(kernel)
    }

    /// Heap control always gets the mark: on a node of the driver's it has been served, and on any other it is not ours.
    pub fn send(&self, kernel: Kernel) -> Result<c_int, Errno> {
        let request = if u64::from(self.code()) == HEAP_CONTROL { marked(HEAP_CONTROL) } else { self.request };
        // SAFETY: the program's own call, as promised to `new`.
        unsafe { kernel.0(self.fd.0, request, self.argument) }
    }
}

impl Kernel {
    /// Sends a request of the limiter's own, with `params` behind the pointer at `pointer` of `request`.
    pub(super) fn send(
        self,
        fd: Fd,
        number: u32,
        request: &mut [u8],
        params: Option<(usize, &mut [u8])>,
    ) -> Result<(), Errno> {
        if let Some((pointer, params)) = params {
            request[pointer..pointer + 8].copy_from_slice(&(params.as_mut_ptr() as u64).to_le_bytes());
        }
        let code = 0xc000_0000 | (request.len() as u64) << 16 | u64::from(abi::MAGIC << 8 | number);
        // SAFETY: the code states the request's size, and `controls` states the size of each buffer within it.
        unsafe { self.0(fd.0, code, request.as_mut_ptr().cast()) }.map(drop)
    }

    pub(super) fn send_to_uvm(self, fd: Fd, number: u32, request: &mut [u8]) -> Result<(), Errno> {
        // SAFETY: `uvm` gives each request the size that it has on this driver, and none holds a pointer.
        unsafe { self.0(fd.0, number.into(), request.as_mut_ptr().cast()) }.map(drop)
    }
}

impl<'a> Params<'a> {
    fn at(start: *mut u8, size: usize) -> Option<Self> {
        Some(Self { start: NonNull::new(start)?, size, during: PhantomData })
    }

    pub fn size(self) -> usize {
        self.size
    }

    pub fn field<T: Integer>(self, offset: usize) -> Option<Field<'a, T>> {
        let inside = offset.checked_add(size_of::<T>())? <= self.size;
        // SAFETY: the offset lies in the struct.
        inside.then(|| Field(unsafe { self.start.add(offset) }.cast(), PhantomData))
    }

    pub fn get<T: Integer>(self, offset: usize) -> Option<T> {
        self.field(offset).map(Field::get)
    }

    pub fn bytes<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        let inside = offset.checked_add(N)? <= self.size;
        // SAFETY: the bytes lie in the struct.
        inside.then(|| unsafe { self.start.add(offset).cast::<[u8; N]>().read() })
    }

    /// What the pointer at `offset` leads to. Only for pointers that the driver follows, and at most as far.
    pub(super) fn follow(self, offset: usize, size: usize) -> Option<Self> {
        Self::at(self.get::<u64>(offset)? as *mut u8, size)
    }
}

impl<T: Integer> Field<'_, T> {
    pub fn get(self) -> T {
        // SAFETY: in a struct that is valid for the field's lifetime.
        unsafe { self.0.read_unaligned() }
    }

    pub fn set(self, value: T) {
        // SAFETY: as above; only fields of structs that the driver also writes are set.
        unsafe { self.0.write_unaligned(value) }
    }
}
