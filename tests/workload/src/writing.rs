//! Whole blocks written, as a program does with the memory that it has just taken.
#![forbid(unsafe_code)]

use crate::command::{Reply, done};
use crate::cuda::{cuCtxSynchronize, cuMemsetD8_v2};
use crate::memory::Memory;

/// Sets `size` bytes of each of the first `count` blocks, and then waits once.
pub fn first_blocks(memory: &Memory, size: usize, count: usize) -> Reply {
    (1..=count).try_for_each(|block| cuMemsetD8_v2(memory.pointer(block)?, 1, size))?;
    cuCtxSynchronize()?;
    done()
}
