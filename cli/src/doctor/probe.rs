//! The programs in the doctor's containers.

use std::ffi::{c_int, c_uint, c_void};
use std::io;

use anyhow::{Result, ensure};
use gpuslice_model::units::Bytes;
use libloading::Library;
use serde::{Deserialize, Serialize};

const SMALL_BLOCK: usize = 2 << 20;
/// The pattern is a byte for each block, which is all that the simulated driver keeps.
const PATTERN: [u8; 16] = *b"0123456789abcdef";
const PATTERN_BLOCK: usize = 4 << 20;
pub const PATTERN_SIZE: Bytes = Bytes((PATTERN.len() * PATTERN_BLOCK) as u64);

/// What CUDA gave as the card's size, and its codes for a small block and for one as large as the limit.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub total: u64,
    pub within: c_int,
    pub past: c_int,
}

pub fn pass_the_limit(limit: usize) -> Result<Outcome> {
    let cuda = Cuda::with_context()?;
    Ok(Outcome { total: cuda.total()?, within: cuda.allocate(SMALL_BLOCK)?.0, past: cuda.allocate(limit)?.0 })
}

/// Writes the pattern and prints a line. Once it has read a line, it prints how many bytes have changed.
pub fn keep_a_pattern() -> Result<()> {
    let cuda = Cuda::with_context()?;
    let mut blocks = Vec::new();
    for byte in PATTERN {
        let (code, address) = cuda.allocate(PATTERN_BLOCK)?;
        check("cuMemAlloc", code)?;
        cuda.fill(address, byte, PATTERN_BLOCK)?;
        blocks.push((address, byte));
    }
    let changed = || -> Result<usize> {
        let changed = |&(address, byte): &(u64, u8)| {
            Ok(cuda.read(address, PATTERN_BLOCK)?.into_iter().filter(|&read| read != byte).count())
        };
        blocks.iter().map(changed).sum()
    };
    ensure!(changed()? == 0, "the pattern was wrong before any swap");
    println!("written");
    // If the doctor has gone, a call to a suspended card would wait for ever.
    if io::stdin().read_line(&mut String::new())? > 0 {
        println!("{}", changed()?);
    }
    Ok(())
}

fn check(call: &str, code: c_int) -> Result<()> {
    ensure!(code == 0, "{call} gave CUDA error {code}");
    Ok(())
}

/// The driver's library, which is never unloaded. The signatures below are those of cuda.h.
struct Cuda(&'static Library);

impl Cuda {
    fn with_context() -> Result<Self> {
        // SAFETY: each pointer is to a local of the type that the call writes.
        unsafe {
            let cuda = Box::leak(Box::new(Library::new("libcuda.so.1")?));
            let init = cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
            let get = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
            let retain =
                cuda.get::<unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int>(b"cuDevicePrimaryCtxRetain")?;
            let set_current = cuda.get::<unsafe extern "C" fn(*mut c_void) -> c_int>(b"cuCtxSetCurrent")?;

            let (mut device, mut context) = (0, std::ptr::null_mut());
            check("cuInit", init(0))?;
            check("cuDeviceGet", get(&mut device, 0))?;
            check("cuDevicePrimaryCtxRetain", retain(&mut context, device))?;
            check("cuCtxSetCurrent", set_current(context))?;
            Ok(Self(cuda))
        }
    }

    fn total(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to locals of the type that the call writes.
        let code = unsafe {
            self.0.get::<unsafe extern "C" fn(*mut u64, *mut u64) -> c_int>(b"cuMemGetInfo_v2")?(&mut free, &mut total)
        };
        check("cuMemGetInfo", code).map(|()| total)
    }

    /// CUDA's code, and the block's address.
    fn allocate(&self, size: usize) -> Result<(c_int, u64)> {
        let mut address = 0;
        // SAFETY: the pointer is to a local of the type that the call writes.
        let code = unsafe {
            self.0.get::<unsafe extern "C" fn(*mut u64, usize) -> c_int>(b"cuMemAlloc_v2")?(&mut address, size)
        };
        Ok((code, address))
    }

    fn fill(&self, address: u64, byte: u8, size: usize) -> Result<()> {
        // SAFETY: it writes only on the card.
        check("cuMemsetD8", unsafe {
            self.0.get::<unsafe extern "C" fn(u64, u8, usize) -> c_int>(b"cuMemsetD8_v2")?(address, byte, size)
        })
    }

    fn read(&self, address: u64, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        // SAFETY: it writes `size` bytes, and has done so when it returns.
        let code = unsafe {
            let copy = self.0.get::<unsafe extern "C" fn(*mut u8, u64, usize) -> c_int>(b"cuMemcpyDtoH_v2")?;
            copy(bytes.as_mut_ptr(), address, size)
        };
        check("cuMemcpyDtoH", code).map(|()| bytes)
    }
}
