//! Arrays. Each is a block, whose address is its handle.

use gpuslice_sim_kernel::{Out, c_api};

use crate::memory::{allocate, contents};
use crate::{Result, error, put, state};

const MEMORY_HOST: u32 = 1;
const MEMORY_ARRAY: u32 = 3;

/// The source or the destination in a `CUDA_MEMCPY2D`.
#[repr(C)]
struct End {
    origin: [usize; 2],
    kind: u32,
    host: *mut u8,
    device: u64,
    array: u64,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
struct Copy2d {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`
#[repr(C)]
struct Shape {
    extent: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

fn array(shape: Option<&Shape>, levels: u32) -> Result<u64> {
    let shape = shape.filter(|shape| shape.extent[0] > 0).ok_or(error::INVALID_VALUE)?;
    let channel_bytes = match shape.format {
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        0x03 | 0x0a | 0x20 => 4,
        _ => return Err(error::INVALID_VALUE),
    };
    let element = channel_bytes * u64::from(shape.channels);
    let level = |level: u32| shape.extent.iter().map(|side| (side >> level).max(1)).fold(element, u64::saturating_mul);
    allocate(&mut *state()?, (0..levels.clamp(1, 32)).map(level).fold(0, u64::saturating_add))
}

c_api! {
    fn cuArray3DCreate_v2(handle: Out<u64>, shape: Option<&Shape>) {
        put(handle, array(shape, 1)?)
    }

    fn cuMipmappedArrayCreate(handle: Out<u64>, shape: Option<&Shape>, levels: u32) {
        put(handle, array(shape, levels)?)
    }

    fn cuMipmappedArrayGetLevel(level: Out<u64>, mipmap: u64, _index: u32) {
        put(level, mipmap)
    }

    fn cuMemcpy2D_v2(copy: Option<&Copy2d>) {
        let Copy2d { from, to, width, height } = copy.filter(|it| it.width * it.height > 0).ok_or(error::INVALID_VALUE)?;
        let row = |end: &End, row: usize| end.host.wrapping_add((end.origin[1] + row) * end.pitch + end.origin[0]);
        match (from.kind, to.kind) {
            // SAFETY: the caller lends these rows.
            (MEMORY_HOST, MEMORY_ARRAY) => contents(to.array, 1, Some(unsafe { row(from, 0).read() })).map(drop),
            (MEMORY_ARRAY, MEMORY_HOST) => {
                let byte = contents(from.array, 1, None)?;
                // SAFETY: as above.
                (0..*height).for_each(|at| unsafe { row(to, at).write_bytes(byte, *width) });
                Ok(())
            }
            _ => Err(error::INVALID_VALUE),
        }
    }
}
