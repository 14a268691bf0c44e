//! Short sequences, each of which loses or keeps a charge if it is handled in the obvious way.

use std::rc::Rc;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::driver::{DRIVER, Mood, NO_MEMORY, OK, ObjectId};
use crate::slice::{LIMITS, Process, Slice};
use crate::wire::{self, DriverCall, Form, Location, PAGE};

fn allocate(process: &Process, handle: u32, pages: u64) -> ObjectId {
    let device = process.device(0, 0);
    process.must(DriverCall::memory(device, handle, Form::Long, Location::Card, pages * PAGE));
    (device.0, handle)
}

#[test]
fn memory_that_is_imported_under_handles_of_the_drivers_choice_stays_charged() {
    let mut slice = Slice::new();
    let (maker, taker) = (slice.start(), slice.start());
    let (client, _) = allocate(&maker, 10, 1);
    allocate(&maker, 11, 2);
    maker.must(DriverCall::export(client, slice.descriptor(0), 0, &[10, 11]));
    taker.must(DriverCall::import(taker.device(0, 0), slice.descriptor(0), 0, &[0, 0]));
    drop(maker);
    slice.close(0);
    assert_eq!(slice.charged(0), 3 * PAGE);
}

#[test]
fn an_import_of_an_empty_place_leaves_the_handles_own_memory_charged() {
    let mut slice = Slice::new();
    let process = slice.start();
    allocate(&process, 10, 1);
    process.must(DriverCall::import(process.device(0, 0), slice.descriptor(0), 1, &[10]));
    assert_eq!(slice.charged(0), PAGE);
}

#[test]
fn exported_blocks_that_swap_places_stay_charged() {
    let mut slice = Slice::new();
    let process = slice.start();
    let (client, _) = allocate(&process, 10, 1);
    allocate(&process, 11, 2);
    process.must(DriverCall::export(client, slice.descriptor(0), 0, &[10, 11]));
    process.must(DriverCall::export(client, slice.descriptor(0), 0, &[11, 10]));
    drop(process);
    assert_eq!(slice.charged(0), 3 * PAGE);
    assert_eq!(slice.start().figures(0), [LIMITS[0], LIMITS[0] - 3 * PAGE]);
}

#[test]
fn a_shared_name_that_is_used_again_leads_to_its_new_memory() {
    let mut slice = Slice::new();
    let (maker, taker) = (slice.start(), slice.start());
    let name = allocate(&maker, 10, 1);
    maker.must(DriverCall::share(name));
    maker.must(DriverCall::duplicate(maker.device(0, 0), 11, name));
    maker.must(DriverCall::free(name));
    maker.must(DriverCall::share(allocate(&maker, 10, 2)));
    taker.must(DriverCall::duplicate(taker.device(0, 0), 10, name));
    drop(maker);
    assert_eq!(slice.charged(0), 2 * PAGE);
}

#[test]
fn memory_that_may_lie_anywhere_is_the_hosts_and_needs_no_room() {
    let mut slice = Slice::new();
    let process = slice.start();
    process.must(DriverCall::memory(process.device(0, 0), 10, Form::Heap(2), Location::Anywhere, 2 * LIMITS[0]));
    assert_eq!(slice.charged(0), 0);
}

#[test]
fn a_free_of_what_was_never_seen_or_is_already_free_credits_nothing() {
    let mut slice = Slice::new();
    let (process, sibling) = (slice.start(), slice.start());
    let (client, _) = allocate(&process, 10, 1);
    let freed = allocate(&process, 11, 2);
    process.must(DriverCall::free(freed));
    let (other, _) = sibling.device(0, 0);

    process.must(DriverCall::free(freed));
    process.must(DriverCall::free((client, 99)));
    process.must(DriverCall::heap((client, 0), wire::HEAP_FREE, 99));
    sibling.must(DriverCall::free((other, 10)));

    assert_eq!(slice.charged(0), PAGE);
}

#[test]
fn memory_whose_free_was_never_seen_is_credited_once_when_its_handle_is_used_again() {
    let mut slice = Slice::new();
    let process = slice.start();
    allocate(&process, 10, 1);
    let name = allocate(&process, 11, 2);
    DRIVER.with_borrow_mut(|driver| driver.free(name));

    allocate(&process, 11, 3);
    assert_eq!(slice.charged(0), 4 * PAGE);
    process.must(DriverCall::free(name));
    assert_eq!(slice.charged(0), PAGE);
}

#[test]
fn a_block_that_comes_back_too_large_is_freed_or_else_charged() {
    let mut slice = Slice::new();
    let process = slice.start();
    for (declines_frees, status, charged) in [(false, NO_MEMORY, 0), (true, 0, LIMITS[0] + PAGE)] {
        DRIVER.with_borrow_mut(|driver| {
            (driver.mood, driver.declines_frees) = (Some(Mood::Generous(LIMITS[0])), declines_frees);
        });
        assert_eq!(
            process.send(DriverCall::memory(process.device(0, 0), 10, Form::Long, Location::Card, 1)),
            Ok(status)
        );
        assert_eq!((slice.charged(0), DRIVER.with_borrow(|driver| driver.used(0))), (charged, charged));
    }
}

#[test]
fn an_object_with_no_parent_is_not_taken_for_a_new_client() {
    let mut slice = Slice::new();
    let process = slice.start();
    let (client, _) = allocate(&process, 10, 1);
    let (other, _) = process.device(1, 0);
    process.must(DriverCall::alloc((other, 0), client, wire::HOST_MEMORY, &[]));
    assert_eq!(slice.charged(0), PAGE);
}

#[test]
fn managed_memory_that_is_mapped_while_a_context_is_made_is_charged_to_its_card() {
    let mut slice = Slice::new();
    let process = slice.start();
    let context = |gpu| DriverCall::alloc(process.device(0, gpu), 0, wire::GROUP, &[0, 0, 0, 1]);
    process.must(context(0));
    process.figures(1);
    let (second, limiter, (mapped, is_mapped)) = (context(1), process.limiter, mpsc::channel());
    let map_meanwhile = move || {
        let mapped = mapped.clone();
        thread::spawn(move || mapped.send(limiter.map_managed(PAGE, || Ok(PAGE))));
        // Time for the mapping to overtake the context, if it can.
        thread::sleep(Duration::from_millis(100));
    };
    DRIVER.with_borrow_mut(|driver| driver.interruption = Some(Rc::new(map_meanwhile)));
    process.must(second);
    assert_eq!(is_mapped.recv(), Ok(Ok(PAGE)));
    assert_eq!([slice.charged(0), slice.charged(1)], [PAGE, PAGE]);
}

#[test]
fn a_slice_exports_16384_blocks_and_is_refused_one_more() {
    let mut slice = Slice::with_limits([u64::MAX >> 20; 2]);
    let process = slice.start();
    let device = process.device(0, 0);
    let share = |handle| {
        process.must(DriverCall::memory(device, handle, Form::Long, Location::Card, PAGE));
        process.send(DriverCall::share((device.0, handle)))
    };
    assert!((100..100 + 16_384).all(|handle| share(handle) == Ok(OK)));
    assert_eq!((share(10), slice.charged(0)), (Ok(NO_MEMORY), 16_385 * PAGE));

    process.must(DriverCall::free((device.0, 100)));
    process.must(DriverCall::share((device.0, 10)));
}
