//! A borrower's processes against each other and against the arbiter. The loan is one word here: `policy.rs` shows that
//! a published file is read whole.

use std::convert::Infallible;

use gpuslice_region::Words;
use gpuslice_region::ledger::{self, Charge, Ledger, ProcessUsage, SlotId, Usage};
use gpuslice_region::swap::{self, Activity, Amounts, SwapAccount};

use crate::explorer::{Memory, Process, Program, Race};
use crate::tenant::{Has, bury, ledger_of, on_the_card};

const ALLOWANCE: usize = 2 * ledger::SIZE;
/// What the arbiter takes the slice to hold at most, plus one. The rest of the card it gives away.
const BELIEVED: usize = ALLOWANCE + 1;
const TICKET: usize = ALLOWANCE + 2;
const SWAP_FILE: usize = 3 * ledger::SIZE;

/// One of the two files. Its header never changes, so reading that is no step of a race.
#[derive(Clone, Copy)]
struct File<'a>(&'a Process<'a>, usize, [u8; 16]);

impl Words for File<'_> {
    fn load(&self, index: usize) -> u64 {
        self.2.as_chunks().0.get(index).map_or_else(|| self.0.load(self.1 + index), |word| u64::from_le_bytes(*word))
    }

    fn store(&self, index: usize, value: u64) {
        self.0.store(self.1 + index, value);
    }

    fn replace(&self, index: usize, old: u64, new: u64) -> bool {
        self.0.replace(self.1 + index, old, new)
    }
}

/// The steps of a limiter, in its order.
struct Borrower<'a> {
    process: &'a Process<'a>,
    slot: SlotId,
    ledger: Ledger<File<'a>>,
    rows: SwapAccount<File<'a>>,
}

impl<'a> Borrower<'a> {
    fn new(process: &'a Process<'a>) -> Self {
        let ledger = Ledger::open(File(process, 0, ledger::header())).unwrap();
        let rows = SwapAccount::open(File(process, SWAP_FILE, swap::header()), ledger).unwrap();
        Self { process, slot: SlotId(process.id), ledger, rows }
    }

    fn allocate(&self, bytes: u64) -> bool {
        let charge = Charge { gpu: 0, bytes };
        self.take(bytes, || self.ledger.force(self.slot, charge), || self.ledger.credit(self.slot, charge))
    }

    fn swap_in(&self, bytes: u64) -> bool {
        self.take(bytes, || self.rows.set_swapped(self.slot, 0, 0), || self.rows.set_swapped(self.slot, 0, bytes))
    }

    fn swap_out(&self, bytes: u64) -> bool {
        self.process.store(Has::BytesOnTheCard.of(self.slot.0), 0);
        self.rows.set_swapped(self.slot, 0, bytes);
        true
    }

    fn free_while_out(&self, bytes: u64) -> bool {
        self.rows.set_swapped(self.slot, 0, 0);
        self.ledger.credit(self.slot, Charge { gpu: 0, bytes });
        true
    }

    fn take(&self, bytes: u64, write: impl FnOnce(), undo: impl FnOnce()) -> bool {
        let allowed = || Amounts::all(self.process.load(ALLOWANCE));
        let write = || {
            write();
            Ok::<_, Infallible>(())
        };
        let Ok(fits) = self.rows.take(0, Amounts { resident: bytes, ..Amounts::default() }, allowed, write, undo);
        if fits {
            self.process.update(Has::BytesOnTheCard.of(self.slot.0), |held| held + bytes);
        }
        fits
    }
}

/// A slice of so many processes, after each has run its part of `before`.
fn slice(processes: usize, allowance: u64, before: impl Fn(&Borrower)) -> Memory {
    let mut memory = ledger_of(processes);
    memory.set(ALLOWANCE, u64::MAX);
    for id in 0..processes {
        (_, memory) = memory.after(id, |process| {
            let borrower = Borrower::new(process);
            borrower.rows.join(borrower.slot);
            before(&borrower);
        });
    }
    memory.set(ALLOWANCE, allowance);
    memory
}

fn swapped_out(borrower: &Borrower) {
    assert!(borrower.allocate(6) && borrower.swap_out(6));
}

/// The arbiter lowers the loan to 2, reads, and gives away the rest.
fn check_against_the_arbiter(memory: Memory, tenant: Program) {
    let arbiter = |process: &Process| {
        process.store(ALLOWANCE, 2);
        let seen = Borrower::new(process).rows.standing(0).resident;
        process.store(BELIEVED, seen.max(2) + 1);
        true
    };
    let mut beliefs = std::collections::BTreeSet::new();
    // A dead arbiter looks like one that has stopped, and every step tries that.
    Race { memory, programs: &[tenant, &arbiter], mortal: &[0], bury }.explore(|state| {
        if let Some(believed) = state.memory.get(BELIEVED).checked_sub(1) {
            assert!(on_the_card(&state.memory) <= believed, "{state:?}");
            beliefs.insert(believed);
        }
    });
    assert!(beliefs.contains(&2) && beliefs.len() > 1, "it only ever believed {beliefs:?}");
}

#[test]
fn room_that_the_arbiter_takes_back_is_not_allocated_behind_its_back() {
    check_against_the_arbiter(slice(1, 10, |_| ()), &|process| Borrower::new(process).allocate(6));
}

#[test]
fn room_that_the_arbiter_takes_back_is_not_swapped_into_behind_its_back() {
    check_against_the_arbiter(slice(1, 10, swapped_out), &|process| Borrower::new(process).swap_in(6));
}

#[test]
fn a_borrower_that_leaves_and_wants_back_is_never_taken_for_less_than_it_holds() {
    let memory = slice(1, 10, |borrower| assert!(borrower.allocate(6)));
    check_against_the_arbiter(memory, &|process| {
        Borrower::new(process).swap_out(6) && Borrower::new(process).swap_in(6)
    });
}

#[test]
fn a_block_that_is_freed_while_out_hides_no_other() {
    check_against_the_arbiter(slice(1, 10, swapped_out), &|process| {
        Borrower::new(process).free_while_out(6) && Borrower::new(process).allocate(4)
    });
}

#[test]
fn two_processes_never_get_the_same_room_wherever_one_dies() {
    let allocates = |process: &Process| Borrower::new(process).allocate(6);
    let swaps_in = |process: &Process| Borrower::new(process).swap_in(6);
    let mut successes = 0;
    Race { memory: slice(2, 10, swapped_out), programs: &[&allocates, &swaps_in], mortal: &[0], bury }.explore(
        |state| {
            assert!(on_the_card(&state.memory) <= 10, "{state:?}");
            successes = successes.max(state.successes());
        },
    );
    assert_eq!(successes, 1);
}

#[test]
fn an_answer_that_covers_a_request_by_its_number_has_seen_it() {
    let asks = |process: &Process| {
        let Borrower { rows, slot, .. } = Borrower::new(process);
        rows.set_wanted(slot, 0, 6, 0);
        rows.set_activity(slot, Activity { waiting: true, ..Activity::default() });
        process.store(TICKET, rows.ask());
        true
    };
    let arbiter = |process: &Process| {
        let file = File(process, SWAP_FILE, swap::header());
        let read_at = |offset: u64, buffer: &mut [u8]| {
            let words = (usize::try_from(offset / 8).unwrap()..).zip(buffer.as_chunks_mut().0);
            // The rest of the head and of the row is never written here.
            words.take(12).for_each(|(index, word)| *word = file.load(index).to_le_bytes());
        };
        let usage = Usage { processes: vec![ProcessUsage { epoch: 1, ..ProcessUsage::default() }], ..Usage::default() };
        let (report, _) = swap::read(read_at, || Some(usage)).unwrap();
        assert!(report.asks == 0 || (report.waiting && report.gpus[0].wanted.total == 6), "{report:?}");
        report.asks == 1
    };
    let mut was_answered = false;
    Race { memory: slice(1, 0, |_| ()), programs: &[&asks, &arbiter], mortal: &[], bury }
        .explore(|state| was_answered |= state.successes() == 2);
    assert!(was_answered);
}
