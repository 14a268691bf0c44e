//! The locks that keep this process's entries in the ledger alive.

use alloc::collections::BTreeMap;

use gpuslice_region::ledger::{SharedBlockId, SlotId};

use crate::sys::KeptFile;

#[derive(Default)]
pub struct Locks {
    pub ledger: KeptFile,
    /// Taken at the first charge, so that a process that only looks at the card needs none.
    pub slot: Option<SlotId>,
    /// How many objects of this process refer to each shared block.
    pub blocks: BTreeMap<SharedBlockId, usize>,
}
