//! Runs a few processes over shared words in every order of their accesses, with a death or a stop at every point.
//!
//! Every access is sequentially consistent, so interleavings are all that there is to try. A process is a plain
//! function, and its state is the answers that it has had: to take one more step, it is run again from the start on
//! those answers. Orders that end in the same state are followed once. That keeps three processes within reach.
//! loom would not do: it treats sequentially consistent loads and stores as weaker than they are.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use gpuslice_region::Words;

/// Far more accesses than any protocol here needs when it runs alone.
const PATIENCE: usize = 10_000;

/// Shared words, of which those that are zero are left out.
#[derive(Clone, Debug, Default, Hash)]
pub struct Memory(BTreeMap<usize, u64>);

impl Memory {
    pub fn get(&self, index: usize) -> u64 {
        self.0.get(&index).copied().unwrap_or(0)
    }

    pub fn set(&mut self, index: usize, value: u64) {
        match value {
            0 => self.0.remove(&index),
            _ => self.0.insert(index, value),
        };
    }

    pub fn of(bytes: &[u8]) -> Self {
        let words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        Self(words.enumerate().filter(|&(_, word)| word != 0).collect())
    }

    /// What `program` gives and leaves if it runs alone.
    pub fn after<T>(&self, id: usize, program: impl FnOnce(&Process) -> T) -> (T, Self) {
        let process = Process::new(id, self, &[]);
        (program(&process), process.memory.into_inner())
    }
}

pub struct Process<'a> {
    pub id: usize,
    answers: &'a [u64],
    steps: Cell<usize>,
    memory: RefCell<Memory>,
    /// The answer to its first new step, and the memory after that. It then runs on alone, which shows that it waits
    /// for nobody, wherever the others have stopped.
    next: RefCell<Option<(u64, Memory)>>,
}

impl<'a> Process<'a> {
    fn new(id: usize, memory: &Memory, answers: &'a [u64]) -> Self {
        Self { id, answers, steps: Cell::new(0), memory: memory.clone().into(), next: None.into() }
    }

    /// One step that nothing comes between: an access, or a system call.
    pub fn atomically(&self, access: impl FnOnce(&mut Memory) -> u64) -> u64 {
        let step = self.steps.replace(self.steps.get() + 1);
        assert!(step < PATIENCE, "process {} waits for another", self.id);
        if let Some(&answer) = self.answers.get(step) {
            return answer;
        }
        let mut memory = self.memory.borrow_mut();
        let answer = access(&mut memory);
        self.next.borrow_mut().get_or_insert_with(|| (answer, memory.clone()));
        answer
    }
}

impl Words for &Process<'_> {
    fn load(&self, index: usize) -> u64 {
        self.atomically(|memory| memory.get(index))
    }

    fn store(&self, index: usize, value: u64) {
        self.atomically(|memory| {
            memory.set(index, value);
            0
        });
    }

    fn replace(&self, index: usize, old: u64, new: u64) -> bool {
        self.atomically(|memory| (memory.get(index) == old).then(|| memory.set(index, new)).is_some().into()) == 1
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fate {
    /// With the answers that it has had.
    Running(Vec<u64>),
    /// It lives on, and its program gave this.
    Done(bool),
    Killed,
}

#[derive(Clone, Debug, Hash)]
pub struct State {
    pub memory: Memory,
    pub fates: Vec<Fate>,
}

impl State {
    pub fn is_final(&self) -> bool {
        !self.fates.iter().any(|fate| matches!(fate, Fate::Running(_)))
    }

    pub fn successes(&self) -> usize {
        self.fates.iter().filter(|&fate| *fate == Fate::Done(true)).count()
    }
}

pub type Program<'a> = &'a dyn Fn(&Process) -> bool;

pub struct Race<'a> {
    pub memory: Memory,
    pub programs: &'a [Program<'a>],
    /// The processes that may be killed, at any point.
    pub mortal: &'a [usize],
    /// What the kernel cleans up after a process.
    pub bury: fn(&mut Memory, usize),
}

impl Race<'_> {
    /// Shows `check` every state that can be reached.
    pub fn explore(&self, mut check: impl FnMut(&State)) {
        let fates = vec![Fate::Running(Vec::new()); self.programs.len()];
        let mut waiting = vec![State { memory: self.memory.clone(), fates }];
        let (hasher, mut seen) = (RandomState::new(), HashSet::new());
        while let Some(state) = waiting.pop() {
            check(&state);
            let steps = (0..self.programs.len()).filter_map(|id| self.step(&state, id));
            let deaths = self.mortal.iter().map(|&id| self.kill(&state, id));
            waiting.extend(steps.chain(deaths).filter(|next| seen.insert(hasher.hash_one(next))));
        }
        println!("{} states", seen.len());
    }

    fn step(&self, state: &State, id: usize) -> Option<State> {
        let Fate::Running(answers) = &state.fates[id] else { return None };
        let process = Process::new(id, &state.memory, answers);
        let outcome = self.programs[id](&process);
        let (answer, memory) = process.next.into_inner().expect("a program takes at least one step");
        let mut fates = state.fates.clone();
        fates[id] = match process.steps.get() - answers.len() {
            1 => Fate::Done(outcome),
            _ => Fate::Running([answers, &[answer][..]].concat()),
        };
        Some(State { memory, fates })
    }

    fn kill(&self, state: &State, id: usize) -> State {
        let mut state = state.clone();
        state.fates[id] = Fate::Killed;
        (self.bury)(&mut state.memory, id);
        state
    }
}
