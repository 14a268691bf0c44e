//! Data that is left in a block, and later checked to the last byte.
//!
//! The block is cut into stripes that each have another byte, so a part that comes back in the wrong place shows too.

use serde_json::json;

use crate::command::{Reply, done};
use crate::cuda::*;

/// Each stripe's address, length and byte, which is never zero.
fn stripes(start: Pointer, size: usize, count: usize, seed: usize) -> impl Iterator<Item = (Pointer, usize, u8)> {
    let (length, bytes) = (size.div_ceil(count.max(1)).max(1), (1..=251).cycle().skip(seed % 251));
    (0..size).step_by(length).zip(bytes).map(move |(at, byte)| (start + at as u64, length.min(size - at), byte))
}

pub fn paint(start: Pointer, size: usize, count: usize, seed: usize) -> Reply {
    stripes(start, size, count, seed).try_for_each(|(address, length, byte)| cuMemsetD8_v2(address, byte, length))?;
    cuCtxSynchronize()?;
    done()
}

/// Counts the stripes that are not as `paint` left them.
pub fn check(start: Pointer, size: usize, count: usize, seed: usize) -> Reply {
    // The buffer is small, for containers with little memory.
    const PIECE: usize = 1 << 20;
    let (mut found, mut wrong) = (vec![0; PIECE], 0);
    for (address, length, byte) in stripes(start, size, count, seed) {
        let mut is_whole = true;
        for at in (0..length).step_by(PIECE) {
            let found = &mut found[..PIECE.min(length - at)];
            found.fill(0);
            // SAFETY: the buffer has that length.
            unsafe { cuMemcpyDtoH_v2(found.as_mut_ptr(), address + at as u64, found.len()) }?;
            is_whole &= found[0] == byte && found[1..] == found[..found.len() - 1];
        }
        wrong += usize::from(!is_whole);
    }
    Ok(json!({"wrong": wrong}))
}
