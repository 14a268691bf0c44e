//! The program in the doctor's container.

use std::ffi::{c_int, c_uint, c_void};

use anyhow::{Result, ensure};
use libloading::Library;
use serde::{Deserialize, Serialize};

const SMALL_BLOCK: usize = 2 << 20;

/// What CUDA gave as the card's size, and its codes for a small block and for one as large as the limit.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub total: u64,
    pub within: c_int,
    pub past: c_int,
}

pub fn run(limit: usize) -> Result<Outcome> {
    let check = |call: &str, code: c_int| {
        ensure!(code == 0, "{call} gave CUDA error {code}");
        Ok(())
    };
    // SAFETY: the library is the driver's and is never unloaded, the signatures are those of cuda.h, and each pointer
    // is to a local of the type that the call writes.
    unsafe {
        let cuda = Box::leak(Box::new(Library::new("libcuda.so.1")?));
        let init = cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let get = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
        let retain = cuda.get::<unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int>(b"cuDevicePrimaryCtxRetain")?;
        let set_current = cuda.get::<unsafe extern "C" fn(*mut c_void) -> c_int>(b"cuCtxSetCurrent")?;
        let info = cuda.get::<unsafe extern "C" fn(*mut u64, *mut u64) -> c_int>(b"cuMemGetInfo_v2")?;
        let allocate = cuda.get::<unsafe extern "C" fn(*mut u64, usize) -> c_int>(b"cuMemAlloc_v2")?;

        let (mut device, mut context, mut free, mut total, mut block) = (0, std::ptr::null_mut(), 0, 0, 0);
        check("cuInit", init(0))?;
        check("cuDeviceGet", get(&mut device, 0))?;
        check("cuDevicePrimaryCtxRetain", retain(&mut context, device))?;
        check("cuCtxSetCurrent", set_current(context))?;
        check("cuMemGetInfo", info(&mut free, &mut total))?;
        Ok(Outcome { total, within: allocate(&mut block, SMALL_BLOCK), past: allocate(&mut block, limit) })
    }
}
