//! A ledger with any content and any length, as the host reads it and as the limiter works on it.

#![no_main]

use std::cell::RefCell;
use std::collections::BTreeMap;

use gpuslice_region::ledger::{self, Charge, Holder, Ledger, LedgerFile, Liveness, SharedBlock, SharedBlockId, SlotId};
use gpuslice_region::{MAX_GPUS, Words};
use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;

#[derive(Arbitrary, Debug)]
enum Step {
    /// A word of the header, of a slot or of a shared block is overwritten.
    Head(u8, u64),
    Slot(u8, u8, u64),
    SharedBlock(u8, u8, u64),
    Occupy(u8, u32),
    Charge(u8, u64, u64),
    Credit(u8, u64),
    Export(u8, u8, u64),
    Hold(u8, u8),
    Release(u8, u8),
    Held(u64, u64),
    Sweep,
    Peak,
    HostReads(Option<u32>),
}

#[derive(Default)]
struct Sparse(RefCell<BTreeMap<usize, u64>>);

impl Words for &Sparse {
    fn load(&self, index: usize) -> u64 {
        assert!(index < ledger::SIZE / 8);
        self.0.borrow().get(&index).copied().unwrap_or(0)
    }

    fn store(&self, index: usize, value: u64) {
        assert!(index < ledger::SIZE / 8);
        self.0.borrow_mut().insert(index, value);
    }

    fn replace(&self, index: usize, old: u64, new: u64) -> bool {
        (self.load(index) == old).then(|| self.store(index, new)).is_some()
    }
}

/// One bit for who lives, repeated.
#[derive(Clone, Copy)]
struct Living(u64);

impl Living {
    fn has(self, number: u64) -> bool {
        self.0 >> (number % 61) & 1 == 1
    }
}

impl Liveness for Living {
    fn slot_lives(&self, slot: SlotId) -> bool {
        self.has(slot.lock_offset())
    }

    fn block_lives(&self, id: SharedBlockId, _: &SharedBlock) -> bool {
        self.has(id.lock_offset())
    }
}

struct File<'a> {
    words: &'a Sparse,
    length: usize,
    living: Living,
}

impl LedgerFile for File<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        let offset = offset as usize;
        assert!(offset + buffer.len() <= ledger::SIZE);
        for (index, word) in self.words.0.borrow().range(offset / 8..(offset + buffer.len()) / 8) {
            for (place, byte) in (index * 8..self.length).zip(word.to_le_bytes()) {
                buffer[place - offset] = byte;
            }
        }
    }

    fn is_locked(&self, offset: u64) -> bool {
        self.living.has(offset)
    }

    fn is_exported(&self, token: u64) -> bool {
        self.living.has(token)
    }
}

fuzz_target!(|input: (u64, u8, Vec<Step>)| {
    let (living, gpu, words) = (Living(input.0), usize::from(input.1) % MAX_GPUS, &Sparse::default());
    for (index, word) in ledger::header().as_chunks().0.iter().enumerate() {
        words.store(index, u64::from_le_bytes(*word));
    }
    let ledger = Ledger::open(words).unwrap();
    let scribble = |start: u64, word: u8, value| words.store(start as usize / 8 + usize::from(word), value);
    let slot = |slot: u8| SlotId(slot.into());
    let charge = |bytes| Charge { gpu, bytes };
    for step in input.2.into_iter().take(24) {
        match step {
            Step::Head(word, value) => scribble(0, word, value),
            Step::Slot(id, word, value) => scribble(slot(id).lock_offset(), word % 40, value),
            Step::SharedBlock(id, word, value) => scribble(SharedBlockId(id.into()).lock_offset(), word % 8, value),
            Step::Occupy(id, pid) => ledger.occupy(slot(id), pid, 1),
            Step::Charge(id, bytes, limit) => match ledger.charge(slot(id), charge(bytes), limit, &living) {
                Ok(()) => assert!(ledger.used(gpu) <= limit),
                Err(refusal) => assert_eq!(refusal.used, ledger.used(gpu)),
            },
            Step::Credit(id, bytes) => ledger.credit(slot(id), charge(bytes)),
            Step::Export(id, to, bytes) => {
                let block = SharedBlock { charge: charge(bytes), token: bytes, node: 0, origin: 0 };
                ledger.move_to_block(slot(id), SharedBlockId(to.into()), &block);
            }
            Step::Hold(id, block) => ledger.note_holder(SharedBlockId(block.into()), Holder::LastImporter, slot(id)),
            Step::Release(id, block) => {
                ledger.forget_holder(SharedBlockId(block.into()), slot(id));
                assert!(ledger.holders(SharedBlockId(block.into())).all(|holder| holder != slot(id)));
            }
            Step::Held(from, to) => ledger.note_held(gpu, from, to),
            Step::Sweep => ledger.sweep(gpu, &living),
            Step::Peak => ledger.note_peak(gpu, u64::MAX, &living),
            Step::HostReads(length) => {
                let length = length.map_or(ledger::SIZE, |length| length as usize);
                if let Some(usage) = ledger::read(&File { words, length, living }) {
                    assert!(usage.processes.len() <= ledger::MAX_SLOTS);
                    assert!(usage.gpus.iter().all(|gpu| gpu.utilisation.is_none_or(|figure| figure <= 10_000)));
                }
            }
        }
    }
    ledger.sweep(gpu, &Living(0));
    assert_eq!((ledger.used(gpu), ledger.contexts(gpu)), (0, 0), "what the dead left is never cleared");
});
