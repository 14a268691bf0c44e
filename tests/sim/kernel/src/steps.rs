//! Holds a thread before a chosen step of a swap, so that a test can do its worst at that moment.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use crate::account::Ticket;

/// The requests of a swap, in their order. libcuda sends some of them too.
#[derive(Clone, Copy)]
pub enum Step {
    Pin = 1,
    Close,
    Copy,
    Unmap,
    Free,
    Alloc,
    Map,
    Open,
}

impl Step {
    pub const NAMED: [(&str, Self); 8] = [
        ("pin", Self::Pin),
        ("close", Self::Close),
        ("copy", Self::Copy),
        ("unmap", Self::Unmap),
        ("free", Self::Free),
        ("alloc", Self::Alloc),
        ("map", Self::Map),
        ("open", Self::Open),
    ];
}

const HOLDING: u64 = u64::MAX;
/// Above the step, the word has the process's slot plus one, or zero for any. Above that it counts the passes.
const ONE_SLOT: u64 = 1 << 8;
const ONE_PASS: u64 = 1 << 24;

/// One for the machine: it holds the first thread to get there.
#[repr(transparent)]
pub struct Hold(AtomicU64);

fn target(step: Step, process: Option<Ticket>) -> u64 {
    step as u64 + process.map_or(0, |ticket| ticket.slot() as u64 + 1) * ONE_SLOT
}

impl Hold {
    /// A thread that is held goes on.
    pub fn arm(&self, step: Step, process: Option<Ticket>, passes: u32) {
        self.0.store(target(step, process) + u64::from(passes) * ONE_PASS, SeqCst);
    }

    pub fn release(&self) {
        self.0.store(0, SeqCst);
    }

    pub fn is_holding(&self) -> bool {
        self.0.load(SeqCst) == HOLDING
    }

    pub(crate) fn pass(&self, step: Step, process: Ticket) {
        let is_meant = |word: u64| [None, Some(process)].map(|it| target(step, it)).contains(&(word % ONE_PASS));
        let count = |word: u64| is_meant(word).then(|| word.checked_sub(ONE_PASS).unwrap_or(HOLDING));
        if self.0.fetch_update(SeqCst, SeqCst, count).is_ok_and(|word| word < ONE_PASS) {
            while self.is_holding() {
                thread::sleep(Duration::from_millis(2));
            }
        }
    }
}
