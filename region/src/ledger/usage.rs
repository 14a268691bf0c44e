//! The host's side of the ledger: a copy of its figures, from a file that may hold anything.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use super::layout::{self, AMOUNT, GpuWord, MAX_SHARED_BLOCKS, MAX_SLOTS, owner_word};
use super::shared_blocks::{SharedBlockId, read_block};
use super::slots::SlotId;
use crate::MAX_GPUS;
use crate::words::{count, word_at};

/// The ledger's file, as the host sees it.
pub trait LedgerFile {
    /// Fills `buffer` from `offset` as far as the file goes, and leaves the rest as it is.
    fn read_at(&self, offset: u64, buffer: &mut [u8]);
    /// Whether anyone locks this byte of the ledger (`F_OFD_GETLK`, asking for a write lock).
    fn is_locked(&self, offset: u64) -> bool;
    /// Whether an OFD lock on any file stands for `token`, by [`token_of`](super::token_of) (`/proc/locks`; tokens are
    /// random). It is only asked about memory that no process holds any more and that a descriptor may keep alive.
    fn is_exported(&self, token: u64) -> bool;
}

/// What a slice says that it uses. Cards go by their position in the policy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub gpus: [GpuUsage; MAX_GPUS],
    pub processes: Vec<ProcessUsage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuUsage {
    pub used_bytes: u64,
    pub peak_bytes: u64,
    pub refusals: u64,
    pub last_refused_bytes: u64,
    /// How long the gate has held the slice back.
    pub held_ns: u64,
    /// The share of the card's time that the gate's meter last saw, in hundredths of a percent. Only a slice with a
    /// cap and a living context has one.
    pub utilisation: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessUsage {
    /// In the process's own PID namespace.
    pub pid: u32,
    /// The inode of that namespace, or zero if the process has no `/proc`.
    pub pid_namespace: u64,
    pub used_bytes: [u64; MAX_GPUS],
    /// The same, less the shared blocks that it made.
    pub own_bytes: [u64; MAX_GPUS],
    pub slot: SlotId,
    /// Counts the processes that have had the slot.
    pub epoch: u64,
    /// It may hold memory that was made outside the slice.
    pub has_imported: bool,
}

/// Copies the figures of what still lives. `None` if the file is not a ledger of this version.
pub fn read(file: &impl LedgerFile) -> Option<Usage> {
    let head = copy(file, 0, layout::SLOTS);
    if !head.starts_with(&layout::header()) {
        return None;
    }
    let mut processes = BTreeMap::new();
    let mut has_context = [false; MAX_GPUS];
    let slots = count(word_at(&head, layout::SLOTS_TAKEN), MAX_SLOTS);
    let slots = copy(file, layout::SLOTS, slots * layout::SLOT_WORDS);
    for (index, slot) in slots.chunks(layout::SLOT_WORDS * 8).enumerate() {
        let pid = u32::try_from(word_at(slot, layout::SLOT_PID)).unwrap_or(0);
        if pid == 0 || !file.is_locked(SlotId(index).lock_offset()) {
            continue;
        }
        for (gpu, has_context) in has_context.iter_mut().enumerate() {
            *has_context |= word_at(slot, layout::SLOT_CONTEXTS + gpu) & AMOUNT != 0;
        }
        let own_bytes = core::array::from_fn(|gpu| word_at(slot, layout::SLOT_BYTES + gpu) & AMOUNT);
        let process = ProcessUsage {
            pid,
            pid_namespace: word_at(slot, layout::SLOT_PID_NAMESPACE),
            used_bytes: own_bytes,
            own_bytes,
            slot: SlotId(index),
            epoch: word_at(slot, layout::SLOT_EPOCH),
            has_imported: word_at(slot, layout::SLOT_IMPORTED) == word_at(slot, layout::SLOT_EPOCH).max(1),
        };
        processes.insert(owner_word(index, word_at(slot, layout::SLOT_EPOCH)), process);
    }

    let mut ownerless = [0; MAX_GPUS];
    let blocks = count(word_at(&head, layout::BLOCKS_TAKEN), MAX_SHARED_BLOCKS);
    let blocks = copy(file, layout::BLOCKS, blocks * layout::BLOCK_WORDS);
    for (index, words) in blocks.chunks(layout::BLOCK_WORDS * 8).enumerate() {
        let Some(block) = read_block(|index| word_at(words, index)) else { continue };
        let named = layout::BLOCK_HOLDERS.map(|word| word_at(words, word));
        let is_held = named.filter(|&holder| holder != 0).any(|holder| processes.contains_key(&holder));
        if is_held || file.is_locked(SharedBlockId(index).lock_offset()) || file.is_exported(block.token) {
            let owner = processes.get_mut(&word_at(words, layout::BLOCK_OWNER));
            owner.map_or(&mut ownerless, |owner| &mut owner.used_bytes)[block.charge.gpu] += block.charge.bytes;
        }
    }

    let processes: Vec<_> = processes.into_values().collect();
    let gpus = core::array::from_fn(|gpu| {
        let word = |word| word_at(&head, layout::gpu(gpu, word));
        let used_bytes = ownerless[gpu] + processes.iter().map(|process| process.used_bytes[gpu]).sum::<u64>();
        let metered = word(GpuWord::Utilisation).checked_sub(1).filter(|_| has_context[gpu]);
        GpuUsage {
            used_bytes,
            peak_bytes: word(GpuWord::PeakBytes).max(used_bytes),
            refusals: word(GpuWord::Refusals),
            last_refused_bytes: word(GpuWord::LastRefusedBytes),
            held_ns: word(GpuWord::HeldNs),
            utilisation: metered.and_then(|figure| u16::try_from(figure.min(10_000)).ok()),
        }
    });
    Some(Usage { gpus, processes })
}

fn copy(file: &impl LedgerFile, first_word: usize, words: usize) -> Vec<u8> {
    let mut bytes = vec![0; words * 8];
    if words > 0 {
        file.read_at(first_word as u64 * 8, &mut bytes);
    }
    bytes
}
