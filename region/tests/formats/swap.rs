use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gpuslice_region::ledger::{self, Charge, Ledger, ProcessUsage, SlotId, Usage};
use gpuslice_region::published::Unreadable;
use gpuslice_region::swap::{self, Activity, Amounts, Counters, GpuReport, Loan, Report, Shortage, SwapAccount, loan};
use gpuslice_region::{GpuPolicy, Lending, Policy, policy_file};

use crate::{file, words_of};

const LOAN_WORDS: usize = 200;
const LOAN_VERSION_1: [(usize, u64); 10] = [
    (0, u64::from_le_bytes(*b"gs--LOAN")),
    (1, 1),
    (8, 0x7a9b_8403_c47f_9b1d),
    (9, 5),
    (10, 77),
    (11, 64 << 20),
    (20, 900),
    (21, 600),
    (22, 30),
    (23, 2),
];

const SWAP_WORDS: usize = 295_424;
/// The row of slot 1.
const ROW: usize = 584;
const SWAP_VERSION_1: [(usize, u64); 16] = [
    (0, u64::from_le_bytes(*b"gs--SWAP")),
    (1, 1),
    (2, 1),
    (8, 1),
    (9, 1),
    (10, 40),
    (11, 40),
    (12, 50),
    (ROW, 1),
    (ROW + 1, 3),
    (ROW + 2, 123),
    (ROW + 3, 32 << 20),
    (ROW + 12, 400),
    (ROW + 13, 900),
    (ROW + 14, 1500),
    (ROW + 15, 150),
];

fn sample_loan() -> Loan {
    let mut loan = Loan { answered: 77, space: 64 << 20, must_leave: true, crowded: true, ..Loan::default() };
    loan.gpus[1].allowance = Amounts { total: 900, resident: 600, fixed: 30 };
    loan.gpus[1].shortage = Some(Shortage::Card);
    loan
}

/// The report of a slice whose one process has 1,000 bytes on its second card, and 7 more in a shared block.
fn report(bytes: &[u8], epoch: u64) -> Report {
    let own_bytes = std::array::from_fn(|gpu| if gpu == 1 { 1000 } else { 0 });
    let process = ProcessUsage { slot: SlotId(1), epoch, own_bytes, ..ProcessUsage::default() };
    let mut usage = Usage { processes: vec![process], ..Usage::default() };
    usage.gpus[1].used_bytes = 1007;
    let read_at = |offset: u64, buffer: &mut [u8]| {
        buffer.iter_mut().zip(bytes.iter().skip(offset.try_into().unwrap())).for_each(|(to, from)| *to = *from);
    };
    swap::read(read_at, || Some(usage)).unwrap().0
}

#[test]
fn version_1_of_the_loan_is_read_and_written_as_it_was_released() {
    let written = loan::create(&sample_loan());
    assert_eq!((written.len(), words_of(&written)), (LOAN_WORDS * 8, LOAN_VERSION_1.into()));
    assert_eq!(loan::parse(&file(LOAN_WORDS, &LOAN_VERSION_1)), Ok(sample_loan()));
}

#[test]
fn a_loan_that_is_damaged_or_newer_is_not_read() {
    let with = |word| loan::parse(&file(LOAN_WORDS, &[&LOAN_VERSION_1[..], &[word]].concat()));
    assert_eq!((with((21, 601)), with((1, 2))), (Err(Unreadable::Damaged), Err(Unreadable::Version(2))));
}

#[test]
fn version_1_of_the_swap_file_is_written_as_it_was_released() {
    let mapped = |length, header: [u8; 16]| -> Vec<AtomicU64> {
        let header = header.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        header.chain(std::iter::repeat(0)).take(length).map(AtomicU64::new).collect()
    };
    let (ledger, words) = (mapped(ledger::SIZE / 8, ledger::header()), mapped(swap::ACCOUNT_SIZE / 8, swap::header()));
    let (ledger, slot) = (Ledger::open(&ledger[..]).unwrap(), SlotId(1));
    let rows = SwapAccount::open(&words[..], ledger).unwrap();
    ledger.occupy(slot, 12, 0);
    ledger.force(slot, Charge { gpu: 1, bytes: 1000 });
    rows.join(slot);
    rows.set_swapped(slot, 1, 400);
    rows.set_movable(slot, 1, 900);
    rows.set_wanted(slot, 1, 1500, 150);
    let (idle_since, space_wanted) = (Some(123), 32 << 20);
    rows.set_activity(slot, Activity { waiting: true, halted: true, driver_refuses: false, idle_since, space_wanted });
    rows.ask();
    rows.note_swap_out();
    rows.note_swap_in(40);
    rows.note_wait(50);
    let written: Vec<u8> = words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
    assert_eq!((written.len(), words_of(&written)), (SWAP_WORDS * 8, SWAP_VERSION_1.into()));
    assert_eq!(rows.standing(1), Amounts { total: 1000, resident: 600, fixed: 100 });
}

#[test]
fn version_1_of_the_swap_file_is_read_as_it_was_released() {
    let counters = Counters { swap_outs: 1, swap_ins: 1, wake_ns: 40, last_wake_ns: 40, wait_ns: 50 };
    let mut expected =
        Report { asks: 1, waiting: true, idle_since: Some(123), space_wanted: 32 << 20, counters, ..Report::default() };
    expected.gpus[1] = GpuReport {
        standing: Amounts { total: 1007, resident: 607, fixed: 107 },
        wanted: Amounts { total: 1507, resident: 1507, fixed: 157 },
        processes: 1,
    };
    assert_eq!(report(&file(SWAP_WORDS, &SWAP_VERSION_1), 1), expected);
}

#[test]
fn all_counts_as_fixed_with_an_earlier_processs_row_or_no_file() {
    for report in [report(&file(SWAP_WORDS, &SWAP_VERSION_1), 2), report(&[], 1), report(&[0xff; 8192], 1)] {
        assert_eq!((report.gpus[1].standing, report.waiting), (Amounts::all(1007), false));
    }
}

#[test]
fn a_row_of_the_largest_figures_claims_no_more_space_than_the_process_holds() {
    let row: Vec<_> = (ROW + 1..ROW + 72).map(|word| (word, u64::MAX)).collect();
    let report = report(&file(SWAP_WORDS, &[&SWAP_VERSION_1[..], &row].concat()), 1);
    assert_eq!((report.space_wanted, report.gpus[1].swapped_bytes()), (swap::CHUNK, 1000));
}

#[test]
fn the_policy_has_lending_in_words_that_the_first_release_skips() {
    let gpu = |lending| GpuPolicy { lending, ..GpuPolicy::default() };
    let lendings = [Some(Lending { reserve: 0, swaps: false }), None, Some(Lending { reserve: 9, swaps: true })];
    let policy = Policy { gpus: lendings.map(gpu).into(), ..Policy::default() };
    let written = policy_file::create(&policy).unwrap();
    assert!(words_of(&written).ends_with(&[(208, 1 << 63), (210, 3 << 62 | 9)]));
    assert_eq!(policy_file::parse(&written), Ok(policy));
}
