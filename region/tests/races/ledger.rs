use gpuslice_region::ledger::{self, LedgerFile};

use crate::explorer::{Fate, Memory, Process, Program, Race, State};
use crate::tenant::{Has, LIMIT, bury, ledger_of, on_the_card, used, used_by_the_living};

/// Explores a race in which, at every moment, the card is within the limit and the ledger counts all that is on it;
/// and after which the ledger counts no more than that.
fn keeps_the_account(memory: Memory, programs: &[Program], mortal: &[usize], mut at_end: impl FnMut(&State)) {
    Race { memory, programs, mortal, bury }.explore(|state| {
        let held = on_the_card(&state.memory);
        assert!(held <= LIMIT && held <= used(&state.memory), "{state:?}");
        if state.is_final() {
            assert_eq!(used_by_the_living(&state.memory), held, "{state:?}");
            at_end(state);
        }
    });
}

fn take(bytes: u64) -> impl Fn(&Process) -> bool {
    move |process| process.allocate(process.id, bytes)
}

/// Process 0 has died with so many bytes in its slot.
fn with_a_corpse(processes: usize, bytes: u64) -> Memory {
    let mut memory = ledger_of(processes).after(0, take(bytes)).1;
    bury(&mut memory, 0);
    memory
}

#[test]
fn of_three_that_race_for_the_last_room_exactly_one_gets_it() {
    keeps_the_account(ledger_of(3), &[&take(6), &take(6), &take(6)], &[], |end| assert_eq!(end.successes(), 1));
}

#[test]
fn two_that_fit_together_both_get_their_room() {
    keeps_the_account(ledger_of(2), &[&take(4), &take(6)], &[], |end| assert_eq!(end.successes(), 2));
}

#[test]
fn a_death_at_any_point_of_an_allocation_a_free_or_a_roll_back_leaves_the_account_right() {
    let allocate_and_free = |process: &Process| {
        let granted = process.allocate(0, 6);
        if granted {
            process.free(0, 6);
        }
        granted
    };
    let declined_and_again = |process: &Process| {
        if process.reserve(1, 7) {
            process.roll_back(1, 7);
        }
        process.allocate(1, 5)
    };
    keeps_the_account(ledger_of(2), &[&allocate_and_free, &declined_and_again], &[0, 1], |_| ());
}

#[test]
fn the_room_of_the_dead_is_free_for_the_next_request_wherever_they_died() {
    let programs: [Program; 2] = [&take(6), &take(4)];
    Race { memory: ledger_of(3), programs: &programs, mortal: &[0, 1], bury }.explore(|state| {
        if state.fates.iter().all(|fate| *fate == Fate::Killed) {
            assert!(state.memory.after(2, take(LIMIT)).0, "{state:?}");
        }
    });
}

#[test]
fn a_sweep_never_clears_the_equal_charge_of_a_slots_next_owner() {
    let next_owner = |process: &Process| {
        process.occupy(0);
        process.allocate(0, 6)
    };
    let sweep = |process: &Process| process.sweep();
    keeps_the_account(with_a_corpse(2, 6), &[&next_owner, &sweep], &[0], |end| {
        assert_ne!(end.fates[0], Fate::Done(false));
    });
}

#[test]
fn a_newcomer_in_a_slot_that_was_never_used_is_in_every_later_sum() {
    let newcomer = |process: &Process| {
        process.occupy(1);
        process.allocate(1, 6)
    };
    keeps_the_account(ledger_of(1), &[&take(6), &newcomer], &[], |end| assert_eq!(end.successes(), 1));
}

#[test]
fn memory_on_its_way_into_a_shared_block_is_never_left_out_of_a_sum() {
    let export = |process: &Process| {
        process.share_block(0, 6);
        true
    };
    keeps_the_account(ledger_of(2).after(0, take(6)).1, &[&export, &take(6)], &[0], |_| ());
}

#[test]
fn a_sweep_never_clears_a_shared_block_that_goes_back_and_forth_between_a_descriptor_and_a_holder() {
    let mut memory = ledger_of(2).after(0, take(6)).1.after(0, |process| process.share_block(0, 6)).1;
    memory.set(Has::Descriptor.of(0), 1);
    let memory = memory.after(0, |process| process.release()).1;
    let import_and_export_again = |process: &Process| {
        process.hold();
        process.set(Has::Descriptor, 0);
        process.set(Has::Descriptor, 1);
        process.release();
        true
    };
    keeps_the_account(memory, &[&import_and_export_again, &|process| process.sweep()], &[0], |_| ());
}

#[test]
fn a_sweep_never_clears_the_equal_charge_of_a_shared_blocks_next_owner() {
    let mut memory = ledger_of(2).after(0, take(5)).1.after(0, |process| process.share_block(0, 5)).1;
    memory = memory.after(0, |process| process.release()).1;
    memory.set(Has::BytesOnTheCard.of(0), 0);
    let export_another = |process: &Process| {
        process.sweep();
        process.allocate(0, 5);
        process.share_block(0, 5);
        true
    };
    keeps_the_account(memory, &[&export_another, &|process| process.sweep()], &[0], |_| ());
}

#[test]
fn a_dead_holders_shared_block_is_not_kept_by_the_next_owner_of_its_slot() {
    let mut memory = ledger_of(2).after(0, take(6)).1.after(0, |process| process.share_block(0, 6)).1;
    bury(&mut memory, 0);
    let next_owner = |process: &Process| {
        process.occupy(0);
        process.allocate(0, 6)
    };
    keeps_the_account(memory, &[&next_owner, &|process| process.sweep()], &[], |end| assert_eq!(end.successes(), 2));
}

#[test]
fn a_claim_that_is_withdrawn_never_lifts_the_peak_past_the_limit() {
    struct Copy<'a>(&'a Memory);
    impl LedgerFile for Copy<'_> {
        fn read_at(&self, offset: u64, buffer: &mut [u8]) {
            for (index, word) in (usize::try_from(offset / 8).unwrap()..).zip(buffer.as_chunks_mut().0) {
                *word = self.0.get(index).to_le_bytes();
            }
        }
        fn is_locked(&self, _: u64) -> bool {
            false
        }
        fn is_exported(&self, _: u64) -> bool {
            false
        }
    }
    let commit = |process: &Process| {
        let granted = process.allocate(process.id, 6);
        if granted {
            process.ledger().note_peak(0, LIMIT, process);
        }
        granted
    };
    keeps_the_account(ledger_of(2), &[&commit, &commit], &[], |end| {
        let peak = ledger::read(&Copy(&end.memory)).unwrap().gpus[0].peak_bytes;
        assert!((6..=LIMIT).contains(&peak), "{peak}");
    });
}
