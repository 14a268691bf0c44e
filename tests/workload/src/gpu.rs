//! The devices that CUDA shows, and the one in use.

use std::ffi::CString;

use serde_json::{Value, json};

use crate::api::out;
use crate::command::{Failure, Reply, Result, done};
use crate::cuda::*;

#[derive(Default)]
pub struct Gpu {
    pub device: Device,
    pub context: Handle,
}

impl Gpu {
    /// Names the device for the routes that take one, and makes no context.
    pub fn select(&mut self, ordinal: i32) -> Reply {
        cuInit(0)?;
        cuDeviceGet(&mut self.device, ordinal)?;
        done()
    }

    pub fn open(&mut self, ordinal: i32) -> Reply {
        self.select(ordinal)?;
        cuDevicePrimaryCtxRetain(&mut self.context, self.device)?;
        cuCtxSetCurrent(self.context)?;
        done()
    }

    /// Goes on in a context of its own. The one before it lives on, with its work.
    pub fn create(&mut self) -> Reply {
        cuCtxCreate_v2(&mut self.context, 0, self.device)?;
        done()
    }

    pub fn attribute(&self, attribute: i32) -> Result<u32> {
        out(|value| cuDeviceGetAttribute(value, attribute, self.device))
    }
}

pub fn devices() -> Reply {
    cuInit(0)?;
    let devices = (0..out(cuDeviceGetCount)?).map(describe).collect::<Result<Vec<Value>>>()?;
    Ok(json!({"devices": devices}))
}

fn describe(ordinal: i32) -> Reply {
    let device = out(|device| cuDeviceGet(device, ordinal))?;
    let digits = format!("{:032x}", u128::from_be_bytes(out(|uuid| cuDeviceGetUuid_v2(uuid, device))?));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
    Ok(json!({"uuid": format!("GPU-{}", groups.join("-")), "total": out(|total| cuDeviceTotalMem_v2(total, device))?}))
}

pub fn memory_info() -> Reply {
    let (mut free, mut total) = (0, 0);
    cuMemGetInfo_v2(&mut free, &mut total)?;
    Ok(json!({"free": free, "total": total}))
}

/// Has the driver compile a module, given the PTX that follows its header.
pub fn load_ptx(body: &str) -> Result<Handle> {
    let text =
        CString::new(format!(".version 7.0\n.target sm_75\n.address_size 64\n{body}")).map_err(Failure::fault)?;
    // SAFETY: the text ends in a NUL and outlives the call.
    out(|module| unsafe { cuModuleLoadData(module, text.as_ptr()) })
}
