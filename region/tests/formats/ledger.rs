use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gpuslice_region::MAX_GPUS;
use gpuslice_region::ledger::{
    self, Charge, GpuUsage, Holder, Ledger, LedgerFile, Liveness, ProcessUsage, SharedBlock, SharedBlockId, SlotId,
};

use crate::file;

const WORDS: usize = 295_424;
const FIRST_OWNER: u64 = 1 << 48;
const SLOT: usize = 552;
const BLOCK: usize = 164_368;
const HOUR: u64 = 3_600_000_000_000;
/// Where the limiter of release 0.1.0 keeps card 1's meter, which nothing else reads.
const FIRST_METER: std::ops::Range<usize> = 39..48;
/// On card 1, slot 1 holds 700 bytes and a context, and has moved 300 more to shared block 2.
const VERSION_1: [(usize, u64); 25] = [
    (0, u64::from_le_bytes(*b"gsLEDGER")),
    (1, 1),
    (2, 2),
    (3, 3),
    (32, 1),
    (33, 1000),
    (34, 1),
    (35, 5000),
    (36, 30),
    (37, 50),
    (38, 2501),
    (39, 77),
    (40, 9),
    (47, 8),
    (SLOT, 1),
    (SLOT + 1, 12),
    (SLOT + 2, 4_026_531_836),
    (SLOT + 9, FIRST_OWNER | 700),
    (SLOT + 25, FIRST_OWNER | 1),
    (BLOCK, FIRST_OWNER | 300),
    (BLOCK + 1, 1),
    (BLOCK + 2, 1 << 61),
    (BLOCK + 3, 6),
    (BLOCK + 4, 7),
    (BLOCK + 5, 1 << 16 | 1),
];

struct File {
    bytes: Vec<u8>,
    locked: fn(u64) -> bool,
    exported: bool,
}

impl LedgerFile for File {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        assert!(buffer.len() <= ledger::SIZE);
        let rest = self.bytes.get(offset.try_into().unwrap()..).unwrap_or_default();
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
    }

    fn is_locked(&self, offset: u64) -> bool {
        (self.locked)(offset)
    }

    fn is_exported(&self, token: u64) -> bool {
        self.exported && token == ledger::token_of((1 << 61) + 2 * u64::from(u16::MAX))
    }
}

struct Everyone(bool);

impl Liveness for Everyone {
    fn slot_lives(&self, _: SlotId) -> bool {
        self.0
    }

    fn block_lives(&self, _: SharedBlockId, _: &SharedBlock) -> bool {
        self.0
    }
}

fn mapped(bytes: &[u8]) -> Vec<AtomicU64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word).into()).collect()
}

#[test]
fn version_1_is_written_as_it_was_released() {
    assert_eq!((ledger::SIZE, ledger::header().to_vec()), (WORDS * 8, file(2, &VERSION_1[..2])));
    let words = mapped(&file(WORDS, &VERSION_1[..2]));
    let (ledger, slot, charge) = (Ledger::open(&words[..]).unwrap(), SlotId(1), |bytes| Charge { gpu: 1, bytes });
    ledger.occupy(slot, 12, 4_026_531_836);
    ledger.charge(slot, charge(1000), 1000, &Everyone(true)).unwrap();
    ledger.note_peak(1, 1000, &Everyone(true));
    ledger.note_refusal(charge(5000));
    ledger.set_contexts(slot, 1, 1);
    ledger.note_held(1, 20, 50);
    ledger.set_utilisation(1, Some(2500));
    ledger.move_to_block(
        slot,
        SharedBlockId(2),
        &SharedBlock { charge: charge(300), token: 1 << 61, node: 6, origin: 7 },
    );

    let words = words.iter().map(|word| word.load(Relaxed)).enumerate();
    let written: Vec<_> = words.filter(|&(_, word)| word != 0 && word != FIRST_OWNER).collect();
    assert_eq!(written, VERSION_1.into_iter().filter(|(index, _)| !FIRST_METER.contains(index)).collect::<Vec<_>>());
}

#[test]
fn meters_lie_in_words_that_the_first_limiter_never_touches() {
    let words = mapped(&file(WORDS, &VERSION_1));
    let ledger = Ledger::open(&words[..]).unwrap();
    ledger.note_context_made();
    for cap in 1..=20 {
        let meter = ledger.meter_for(MAX_GPUS - 1, cap, 5).unwrap();
        ledger.set_meter_state(meter, [u64::MAX; 6]);
        ledger.note_wanted(meter, 1, 3, |ns| ns);
    }
    let before = mapped(&file(WORDS, &VERSION_1));
    let changed = (0..WORDS).filter(|&index| words[index].load(Relaxed) != before[index].load(Relaxed));
    assert!(changed.eq([4].into_iter().chain(272..472)));
}

#[test]
fn each_card_and_cap_has_one_meter_and_only_an_abandoned_one_is_given_away() {
    let words = mapped(&file(WORDS, &VERSION_1[..2]));
    let ledger = Ledger::open(&words[..]).unwrap();
    let meters: Vec<_> = (1..=20).map(|cap| ledger.meter_for(0, cap, HOUR).unwrap()).collect();
    ledger.set_meter_state(meters[1], [7; 6]);
    assert_eq!((ledger.meter_for(0, 2, HOUR), ledger.meter_for(1, 2, HOUR)), (Some(meters[1]), None));

    assert!(ledger.take_reading(meters[0], 2 * HOUR, 2 * HOUR));
    assert_eq!(ledger.meter_for(1, 2, 2 * HOUR), Some(meters[1]));
    assert_eq!(ledger.meter_state(meters[1]), [0; 6]);
}

#[test]
fn time_that_two_processes_want_counts_once_and_a_clock_that_is_set_back_stops_nothing() {
    let words = mapped(&file(WORDS, &VERSION_1[..2]));
    let ledger = Ledger::open(&words[..]).unwrap();
    let meter = ledger.meter_for(0, 25, HOUR).unwrap();
    for (from, to) in [(HOUR, HOUR + 40), (HOUR, HOUR + 40), (HOUR + 20, HOUR + 60), (0, 100)] {
        ledger.note_wanted(meter, from, to, |ns| ns / 4);
    }
    assert_eq!(ledger.wanted_ns(meter), 15 + 25);
    assert!(!ledger.take_reading(meter, HOUR - 1, HOUR) && ledger.take_reading(meter, 100, 200));
}

#[test]
fn version_1_is_read_as_it_was_released() {
    let locked = |offset| [SLOT, BLOCK].map(|word| word as u64 * 8).contains(&offset);
    let usage = ledger::read(&File { bytes: file(WORDS, &VERSION_1), locked, exported: false }).unwrap();
    let used_bytes = std::array::from_fn(|gpu| if gpu == 1 { 1000 } else { 0 });
    let (own_bytes, slot) = (std::array::from_fn(|gpu| if gpu == 1 { 700 } else { 0 }), SlotId(1));
    assert_eq!(
        usage.processes,
        [ProcessUsage {
            pid: 12,
            pid_namespace: 4_026_531_836,
            used_bytes,
            has_imported: false,
            own_bytes,
            slot,
            epoch: 1
        }]
    );
    let gpu = GpuUsage {
        used_bytes: 1000,
        peak_bytes: 1000,
        refusals: 1,
        last_refused_bytes: 5000,
        held_ns: 30,
        utilisation: Some(2500),
    };
    assert_eq!(usage.gpus[..2], [GpuUsage::default(), gpu]);
}

#[test]
fn beacons_and_holders_lie_where_version_1_has_them() {
    let words = mapped(&file(WORDS, &VERSION_1));
    let (ledger, slot, block) = (Ledger::open(&words[..]).unwrap(), SlotId(1), SharedBlockId(2));
    ledger.robust_futex(slot).unwrap().store(12, Relaxed);
    ledger.note_holder(block, Holder::Exporter, slot);
    ledger.note_holder(block, Holder::LastImporter, slot);
    assert_eq!([SLOT + 3, BLOCK + 6, BLOCK + 7].map(|word| words[word].load(Relaxed)), [12, 1 << 16 | 1, 1 << 16 | 1]);
    assert!(ledger.is_alive(slot) && ledger.holders(block).eq([slot, slot]));

    // What the kernel leaves of a robust futex.
    words[SLOT + 3].store(1 << 30, Relaxed);
    assert!(!ledger.is_alive(slot));
}

#[test]
fn a_slots_next_owner_inherits_neither_its_beacon_nor_its_holds() {
    let signs = [(SLOT + 3, 12), (BLOCK + 6, 1 << 16 | 1)];
    let words = mapped(&file(WORDS, &[&VERSION_1[..], &signs].concat()));
    let ledger = Ledger::open(&words[..]).unwrap();
    ledger.occupy(SlotId(1), 13, 1);
    assert!(!ledger.is_alive(SlotId(1)) && ledger.holders(SharedBlockId(2)).next().is_none());
}

#[test]
fn the_host_counts_a_shared_block_whose_holder_lives_without_asking_about_its_lock() {
    for (holder, used) in [(1 << 16 | 1, 1000), (2 << 16 | 1, 700)] {
        let bytes = file(WORDS, &[&VERSION_1[..], &[(BLOCK + 7, holder)]].concat());
        let usage = ledger::read(&File { bytes, locked: |offset| offset == SLOT as u64 * 8, exported: false }).unwrap();
        assert_eq!(usage.gpus[1].used_bytes, used);
    }
}

#[test]
fn the_host_leaves_out_the_dead_but_not_what_a_descriptor_keeps() {
    for (exported, used) in [(false, 0), (true, 300)] {
        let usage = ledger::read(&File { bytes: file(WORDS, &VERSION_1), locked: |_| false, exported }).unwrap();
        assert_eq!((usage.processes.len(), usage.gpus[1].used_bytes, usage.gpus[1].utilisation), (0, used, None));
    }
}

#[test]
fn an_empty_file_and_a_later_version_are_no_ledger() {
    for bytes in [Vec::new(), vec![0; 4096], file(WORDS, &[VERSION_1[0], (1, 99)])] {
        assert!(Ledger::open(&mapped(&bytes)[..]).is_none());
        assert_eq!(ledger::read(&File { bytes, locked: |_| true, exported: true }), None);
    }
}

#[test]
fn the_host_reads_a_file_of_any_length_with_any_filling() {
    for filling in [0x01, 0x7f, 0xff] {
        for length in [16, 17, 4099, ledger::SIZE / 2, 2 * ledger::SIZE] {
            let mut bytes = vec![filling; length];
            bytes[..16].copy_from_slice(&ledger::header());
            let usage = ledger::read(&File { bytes, locked: |_| true, exported: true }).unwrap();
            assert!(usage.gpus.iter().all(|gpu| gpu.utilisation.is_none_or(|figure| figure <= 10_000)));
        }
    }
}

#[test]
fn a_ledger_that_is_all_ones_refuses_until_its_owners_are_found_dead() {
    let words = mapped(&[&ledger::header()[..], &vec![0xff; ledger::SIZE - 16]].concat());
    let (ledger, charge) = (Ledger::open(&words[..]).unwrap(), Charge { gpu: MAX_GPUS - 1, bytes: 1 });
    assert!(ledger.charge(SlotId(0), charge, u64::MAX, &Everyone(true)).is_err());
    assert_eq!(ledger.charge(SlotId(0), charge, 1, &Everyone(false)), Ok(()));
}

#[test]
fn a_newcomer_soon_tries_a_new_slot_and_in_the_end_every_slot() {
    for used in [0, 5, 1000, ledger::MAX_SLOTS] {
        let words = mapped(&file(3, &[VERSION_1[0], VERSION_1[1], (2, used as u64)]));
        let mut order: Vec<_> = Ledger::open(&words[..]).unwrap().slots_to_try(u64::MAX).map(|slot| slot.0).collect();
        assert_eq!(order.iter().position(|&slot| slot == used), (used < ledger::MAX_SLOTS).then_some(used.min(32)));
        assert!(order[..16].iter().copied().eq(0..16));
        order.sort_unstable();
        order.dedup();
        assert!(order.into_iter().eq(0..ledger::MAX_SLOTS));
    }
}
