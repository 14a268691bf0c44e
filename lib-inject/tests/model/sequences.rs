//! Random requests from three processes on two cards. After each, the ledger must equal the driver's account, and a
//! request must have been refused exactly if it did not fit.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` try others, and more.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use gpuslice_limiter::Errno;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::driver::{DRIVER, Kind, Mood, NO_MEMORY, OK, ObjectId};
use crate::slice::{LIMITS, Process, Slice};
use crate::wire::{self, DriverCall, Form, Location, PAGE};

const GPUS: [usize; 2] = [0, 1];

#[derive(Clone, Debug)]
struct Step {
    process: usize,
    client: usize,
    gpu: usize,
    wrapped: bool,
    mood: Option<Mood>,
    action: Action,
}

/// An `Index` picks among the objects that there are. Handles are few, so they are often taken or used again.
#[derive(Clone, Debug)]
enum Action {
    Allocate {
        handle: u32,
        form: Form,
        location: Location,
        bytes: u64,
    },
    MakeContext,
    /// Any object: a client, a device and a subdevice too.
    Free(Index),
    FreeByHeap(Index),
    FreeUnseenAndReuse(Index),
    Duplicate {
        source: Index,
        handle: u32,
    },
    Share(Index),
    Export {
        descriptor: usize,
        first: u16,
        objects: Vec<Option<Index>>,
    },
    Import {
        descriptor: usize,
        first: u16,
        handles: Vec<u32>,
    },
    Close(usize),
    Map {
        page: u64,
        pages: u64,
    },
    Unmap {
        page: u64,
        pages: u64,
    },
    Look,
    KillAndRestart,
}

fn step() -> impl Strategy<Value = Step> {
    use Action::*;
    let handle = || prop_oneof![1 => Just(0), 4 => 10..18u32];
    let form = select(&[Form::Long, Form::Short, Form::Heap(2), Form::Heap(6), Form::Heap(14)]);
    let elsewhere = select(&[Location::Host, Location::Anywhere, Location::Virtual]);
    let location = prop_oneof![5 => Just(Location::Card), 1 => elsewhere];
    let objects = vec(proptest::option::weighted(0.9, any::<Index>()), 1..3);
    let action = prop_oneof![
        12 => (handle(), form, location, 1..6 * PAGE)
            .prop_map(|(handle, form, location, bytes)| Allocate { handle, form, location, bytes }),
        1 => Just(MakeContext),
        4 => any::<Index>().prop_map(Free),
        4 => any::<Index>().prop_map(FreeByHeap),
        1 => any::<Index>().prop_map(FreeUnseenAndReuse),
        5 => (any::<Index>(), handle()).prop_map(|(source, handle)| Duplicate { source, handle }),
        3 => any::<Index>().prop_map(Share),
        4 => (0..2usize, 0..2u16, objects).prop_map(|(descriptor, first, objects)| Export { descriptor, first, objects }),
        4 => (0..2usize, 0..2u16, vec(handle(), 1..3))
            .prop_map(|(descriptor, first, handles)| Import { descriptor, first, handles }),
        1 => (0..2usize).prop_map(Close),
        1 => (0..8u64, 1..5u64).prop_map(|(page, pages)| Map { page, pages }),
        2 => (0..8u64, 0..5u64).prop_map(|(page, pages)| Unmap { page, pages }),
        1 => Just(Look),
        1 => Just(KillAndRestart),
    ];
    let mood = proptest::option::weighted(0.2, select(&[Mood::Fails, Mood::Declines, Mood::Generous(3 * PAGE)]));
    (0..3usize, 0..2usize, 0..2usize, any::<bool>(), mood, action)
        .prop_map(|(process, client, gpu, wrapped, mood, action)| Step { process, client, gpu, wrapped, mood, action })
}

struct World {
    processes: [Process; 3],
    slice: Slice,
    /// The cards to which each managed page of each process may move.
    managed: [BTreeMap<u64, BTreeSet<usize>>; 3],
    /// For each memory, the name that other processes were last allowed to duplicate.
    shared: BTreeSet<ObjectId>,
}

fn objects(wanted: impl Fn(ObjectId, &Kind) -> bool) -> Vec<ObjectId> {
    DRIVER.with_borrow(|driver| {
        driver.objects.iter().filter(|&(&name, object)| wanted(name, &object.kind)).map(|(&name, _)| name).collect()
    })
}

fn pick(names: &[ObjectId], index: Index) -> Option<ObjectId> {
    (!names.is_empty()).then(|| *index.get(names))
}

impl World {
    fn used(&self, gpu: usize) -> u64 {
        let pages = self.managed.iter().flat_map(BTreeMap::values).filter(|cards| cards.contains(&gpu)).count();
        DRIVER.with_borrow(|driver| driver.used(gpu)) + pages as u64 * PAGE
    }

    fn fits(&self, gpu: usize, bytes: u64) -> bool {
        self.used(gpu) + bytes <= LIMITS[gpu]
    }

    fn take(&mut self, step: &Step) {
        self.processes[step.process].wraps = step.wrapped;
        let process = &self.processes[step.process];
        let device = process.device(step.client, step.gpu);
        let is_own = |name: ObjectId| process.clients.contains(&name.0);
        let memory = objects(|name, kind| is_own(name) && matches!(kind, Kind::Memory(_)));
        let send = |request| {
            DRIVER.with_borrow_mut(|driver| driver.mood = step.mood);
            let status = process.send(request);
            DRIVER.with_borrow_mut(|driver| driver.mood = None);
            status
        };
        // Only an allocation is ever refused.
        let pass = |request| assert_ne!(send(request), Ok(NO_MEMORY));

        match step.action {
            Action::Allocate { handle, form, location, bytes } => {
                let is_taken = DRIVER.with_borrow(|driver| driver.kind((device.0, handle)).is_ok());
                let extra = match step.mood {
                    Some(Mood::Generous(extra)) if !is_taken => extra,
                    _ => 0,
                };
                let fits = location != Location::Card || self.fits(step.gpu, bytes.next_multiple_of(PAGE) + extra);
                let status = send(DriverCall::memory(device, handle, form, location, bytes));
                assert_eq!(status != Ok(NO_MEMORY), fits, "{status:?}");
            }
            Action::MakeContext => {
                let pages = self.managed[step.process].values().filter(|cards| !cards.contains(&step.gpu)).count();
                let fits = self.fits(step.gpu, pages as u64 * PAGE);
                let status = process.send(DriverCall::alloc(device, 0, wire::GROUP, &[0, 0, 0, 1]));
                assert_eq!(status, Ok(if fits { OK } else { NO_MEMORY }));
                for cards in self.managed[step.process].values_mut().filter(|_| fits) {
                    cards.insert(step.gpu);
                }
            }
            Action::Free(index) => pass(DriverCall::free(*index.get(&objects(|name, _| is_own(name))))),
            Action::FreeByHeap(index) => {
                let Some(name) = pick(&memory, index) else { return };
                pass(DriverCall::heap((name.0, 0), wire::HEAP_FREE, name.1));
            }
            Action::FreeUnseenAndReuse(index) => {
                let Some(name) = pick(&memory, index) else { return };
                DRIVER.with_borrow_mut(|driver| driver.free(name));
                process.must(DriverCall::alloc((name.0, name.0), name.1, wire::HOST_MEMORY, &[]));
                self.shared.remove(&name);
            }
            Action::Duplicate { source, handle } => {
                let sources: Vec<_> = memory.iter().chain(&self.shared).copied().collect();
                let Some(source) = pick(&sources, source) else { return };
                pass(DriverCall::duplicate(device, handle, source));
            }
            Action::Share(index) => {
                let Some(name) = pick(&memory, index) else { return };
                if send(DriverCall::share(name)) == Ok(OK) {
                    let Ok(Kind::Memory(this)) = DRIVER.with_borrow(|driver| driver.kind(name)) else { return };
                    let twins = objects(|_, kind| matches!(kind, Kind::Memory(other) if Rc::ptr_eq(other, &this)));
                    self.shared.retain(|name| !twins.contains(name));
                    self.shared.insert(name);
                }
            }
            Action::Export { descriptor, first, ref objects } => {
                let Some(&(client, _)) = memory.first() else { return };
                let memory: Vec<_> = memory.into_iter().filter(|name| name.0 == client).collect();
                let handles: Vec<_> =
                    objects.iter().map(|index| index.map_or(0, |index| index.get(&memory).1)).collect();
                pass(DriverCall::export(client, self.slice.descriptor(descriptor), first, &handles));
            }
            Action::Import { descriptor, first, ref handles } => {
                pass(DriverCall::import(device, self.slice.descriptor(descriptor), first, handles));
            }
            Action::Close(descriptor) => self.slice.close(descriptor),
            Action::Map { page, pages } => self.map(step, page, pages),
            Action::Unmap { page, pages } => {
                if process.limiter.unmap(page * PAGE, pages * PAGE, || kernel_answer(step, ())).is_ok() {
                    self.managed[step.process].retain(|mapped, _| !(page..page + pages).contains(mapped));
                }
            }
            Action::Look => {
                let limit = LIMITS[step.gpu];
                assert_eq!(process.figures(step.gpu), [limit, limit - self.used(step.gpu)]);
            }
            Action::KillAndRestart => {
                self.processes[step.process] = self.slice.start();
                self.managed[step.process].clear();
            }
        }
    }

    fn map(&mut self, step: &Step, page: u64, pages: u64) {
        let process = &self.processes[step.process];
        let contexts_on = |gpu| {
            objects(|name, kind| process.clients.contains(&name.0) && matches!(kind, &Kind::Context(on) if on == gpu))
        };
        let mut cards: BTreeSet<_> = GPUS.into_iter().filter(|&gpu| !contexts_on(gpu).is_empty()).collect();
        if cards.is_empty() {
            cards = GPUS.into();
        }
        let fits = cards.iter().all(|&gpu| self.fits(gpu, pages * PAGE));
        let outcome = process.limiter.map_managed(pages * PAGE, || kernel_answer(step, page * PAGE));
        assert_eq!(outcome != Err(Errno::ENOMEM), fits);
        if outcome.is_ok() {
            self.managed[step.process].extend((page..page + pages).map(|page| (page, cards.clone())));
        }
    }
}

fn kernel_answer<T>(step: &Step, value: T) -> Result<T, Errno> {
    if step.mood == Some(Mood::Fails) { Err(Errno::EINVAL) } else { Ok(value) }
}

fn config() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, max_shrink_iters: 2000, ..ProptestConfig::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn the_ledger_equals_the_drivers_account_after_any_sequence_of_requests(steps in vec(step(), 1..200)) {
        let mut slice = Slice::new();
        let processes = [(); 3].map(|()| slice.start());
        let mut world = World { processes, slice, managed: Default::default(), shared: BTreeSet::new() };
        for step in &steps {
            world.take(step);
            world.shared.retain(|&name| DRIVER.with_borrow(|driver| driver.kind(name).is_ok()));
            let usage = world.slice.usage();
            for gpu in GPUS {
                prop_assert_eq!(usage.gpus[gpu].used_bytes, world.used(gpu), "after {:?}", step);
                prop_assert!(usage.gpus[gpu].peak_bytes <= LIMITS[gpu]);
            }
        }
    }
}
