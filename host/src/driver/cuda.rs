//! Asks libcuda for its order of the cards, which follows no rule that the host could work out.

use std::ffi::{c_int, c_uint};
use std::path::Path;

use gpuslice_region::GpuUuid;
use libloading::Library;

use gpuslice_model::units::Uuid;

type Failure = Box<dyn std::error::Error>;

/// libcuda starts threads and cannot be unloaded, so only the query's process calls this.
pub fn device_order(library: &Path) -> Result<Vec<Uuid>, Failure> {
    let check = |call: &str, status: c_int| if status == 0 { Ok(()) } else { Err(format!("{call} gave {status}")) };
    // SAFETY: the library is the host's driver, the signatures are those of cuda.h, and each pointer is to a local of
    // the type that the call writes.
    unsafe {
        let cuda = Box::leak(Box::new(Library::new(library)?));
        let init = cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let get_count = cuda.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount")?;
        let get = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
        let get_uuid = cuda.get::<unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int>(b"cuDeviceGetUuid_v2")?;

        let mut count = 0;
        check("cuInit", init(0))?;
        check("cuDeviceGetCount", get_count(&mut count))?;
        let uuid_of = |ordinal| {
            let (mut device, mut uuid) = (0, [0; 16]);
            check("cuDeviceGet", get(&mut device, ordinal))?;
            check("cuDeviceGetUuid", get_uuid(&mut uuid, device))?;
            Ok(Uuid(GpuUuid(uuid)))
        };
        (0..count).map(uuid_of).collect()
    }
}
