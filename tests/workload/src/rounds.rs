//! A thread that keeps the GPU busy and a block in use, and finds any byte of it that changes behind its back.
//!
//! The block is cut into stripes. A round checks one stripe, gives it a new byte and runs a kernel. So each stripe lies
//! untouched for many rounds, and none is overwritten unchecked.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use serde_json::json;

use crate::api::out;
use crate::command::{Failure, Reply, Result, done};
use crate::compute::{Batching, Compute};
use crate::cuda::*;
use crate::gpu::Gpu;
use crate::route::Block;

const KERNEL_NS: u64 = 1_000_000;
/// As in `ArrayShape::of_size`.
const ARRAY_ROW: usize = 64 << 10;
const MEMORY_HOST: u32 = 1;
const MEMORY_ARRAY: u32 = 3;

/// The source or the destination in a `CUDA_MEMCPY2D`.
#[derive(Default)]
#[repr(C)]
struct End {
    x: usize,
    y: usize,
    kind: u32,
    host: usize,
    device: Pointer,
    array: Handle,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
pub struct Copy2d {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

const _: () = assert!(size_of::<Copy2d>() == 128);

crate::api::library! {
    "libcuda.so.1":
    safe fn cuMipmappedArrayGetLevel(level: &mut Handle, mipmap: Handle, index: u32);
    unsafe fn cuMemcpy2D_v2(copy: &Copy2d);
}

#[derive(Clone, Copy)]
enum Place {
    Address(Pointer),
    Array(Handle),
}

impl Place {
    fn of(block: &Block) -> Result<Self> {
        Ok(match *block {
            Block::Array(array) => Self::Array(array),
            Block::Mipmap(mipmap) => Self::Array(out(|level| cuMipmappedArrayGetLevel(level, mipmap, 0))?),
            // SAFETY: the name is a C string.
            Block::Module(module) => Self::Address(out(|pointer| unsafe {
                cuModuleGetGlobal_v2(pointer, &mut 0, module, c"blob".as_ptr())
            })?),
            _ => Self::Address(block.pointer().ok_or_else(|| Failure::fault("the block cannot be read"))?),
        })
    }
}

struct Stripes {
    place: Place,
    /// What each should hold.
    bytes: Vec<u8>,
    /// Of a stripe's length.
    buffer: Vec<u8>,
}

impl Stripes {
    fn write(&mut self, stripe: usize, byte: u8) -> Result<()> {
        self.bytes[stripe] = byte;
        let length = self.buffer.len();
        match self.place {
            Place::Address(start) => cuMemsetD8_v2(start + (stripe * length) as u64, byte, length),
            Place::Array(array) => {
                self.buffer.fill(byte);
                self.copy_rows(array, stripe, |array, host| (host, array))
            }
        }
    }

    fn is_whole(&mut self, stripe: usize) -> Result<bool> {
        let (length, byte) = (self.buffer.len(), self.bytes[stripe]);
        self.buffer.fill(!byte);
        match self.place {
            // SAFETY: the buffer has that length.
            Place::Address(start) => unsafe {
                cuMemcpyDtoH_v2(self.buffer.as_mut_ptr(), start + (stripe * length) as u64, length)?;
            },
            Place::Array(array) => self.copy_rows(array, stripe, |array, host| (array, host))?,
        }
        Ok(self.buffer[0] == byte && self.buffer[1..] == self.buffer[..length - 1])
    }

    /// `direction` makes a source and a destination of the array and the buffer.
    fn copy_rows(&mut self, array: Handle, stripe: usize, direction: fn(End, End) -> (End, End)) -> Result<()> {
        let height = self.buffer.len() / ARRAY_ROW;
        let host = self.buffer.as_mut_ptr().expose_provenance();
        let (from, to) = direction(
            End { kind: MEMORY_ARRAY, array, y: stripe * height, ..End::default() },
            End { kind: MEMORY_HOST, host, pitch: ARRAY_ROW, ..End::default() },
        );
        // SAFETY: the buffer holds that many rows, and the call is done with it when it returns.
        unsafe { cuMemcpy2D_v2(&Copy2d { from, to, width: ARRAY_ROW, height }) }
    }
}

pub struct Rounds {
    going: Arc<AtomicBool>,
    ended: Receiver<()>,
    thread: JoinHandle<Reply>,
}

pub fn start(slot: &mut Option<Rounds>, gpu: &Gpu, block: &Block, size: usize, count: usize) -> Reply {
    let length = size.checked_div(count).filter(|&length| length > 0);
    let buffer = vec![0; length.ok_or_else(|| Failure::fault("a stripe needs at least a byte"))?];
    let mut stripes = Stripes { place: Place::of(block)?, bytes: vec![0; count], buffer };
    let gpu = Gpu { device: gpu.device, context: gpu.context };
    let (going, (tell, ended)) = (Arc::new(AtomicBool::new(true)), mpsc::channel());
    let is_going = Arc::clone(&going);
    let thread = thread::spawn(move || {
        cuCtxSetCurrent(gpu.context)?;
        // Never zero, which is what new memory holds.
        let byte = |write: usize| (write % 251 + 1).to_le_bytes()[0];
        (0..count).try_for_each(|stripe| stripes.write(stripe, byte(stripe)))?;
        let (mut compute, mut rounds, mut wrong) = (Compute::default(), 0, 0);
        while is_going.load(Ordering::Relaxed) {
            wrong += usize::from(!stripes.is_whole(rounds % count)?);
            stripes.write(rounds % count, byte(count + rounds))?;
            compute.work(&gpu, Batching::Kernels, KERNEL_NS, 1, 0)?;
            rounds += 1;
            tell.send(()).map_err(Failure::fault)?;
        }
        for stripe in 0..count {
            wrong += usize::from(!stripes.is_whole(stripe)?);
        }
        Ok(json!({"rounds": rounds, "wrong": wrong}))
    });
    *slot = Some(Rounds { going, ended, thread });
    done()
}

/// Returns when the present round has ended, or with the error that ended the thread.
pub fn await_one(slot: &mut Option<Rounds>) -> Reply {
    let ended = &slot.as_ref().ok_or_else(not_started)?.ended;
    ended.try_iter().for_each(drop);
    if ended.recv().is_ok() { done() } else { stop(slot) }
}

pub fn stop(slot: &mut Option<Rounds>) -> Reply {
    let rounds = slot.take().ok_or_else(not_started)?;
    rounds.going.store(false, Ordering::Relaxed);
    rounds.thread.join().map_err(|_| Failure::fault("the thread panicked"))?
}

fn not_started() -> Failure {
    Failure::fault("no rounds have been started")
}
