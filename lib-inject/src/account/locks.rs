//! The locks that keep this process's entries in the ledger alive.

use alloc::collections::BTreeMap;
use core::mem::ManuallyDrop;

use gpuslice_region::ledger::{SharedBlockId, SlotId};

use crate::sys::File;

#[derive(Default)]
pub struct Locks {
    /// The ledger, and which file that was. Never closed: the program may have closed it and reused its number.
    pub file: Option<(ManuallyDrop<File>, u64)>,
    /// Taken at the first charge, so that a process that only looks at the card needs none.
    pub slot: Option<SlotId>,
    /// How many objects of this process refer to each shared block.
    pub blocks: BTreeMap<SharedBlockId, usize>,
}
