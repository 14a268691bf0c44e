//! Holds a thread before a chosen step of a swap, so that a test can do its worst at that moment.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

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
/// Above the step, the word counts the times that it may still pass.
const ONE_PASS: u64 = 1 << 8;

/// One for the machine: it holds the first thread to get there.
#[repr(transparent)]
pub struct Hold(AtomicU64);

impl Hold {
    pub fn arm(&self, step: Step, passes: u32) {
        self.0.store(u64::from(passes) * ONE_PASS + step as u64, SeqCst);
    }

    pub fn release(&self) {
        self.0.store(0, SeqCst);
    }

    pub fn is_holding(&self) -> bool {
        self.0.load(SeqCst) == HOLDING
    }

    pub(crate) fn pass(&self, step: Step) {
        let count = |word: u64| (word % ONE_PASS == step as u64).then(|| word.checked_sub(ONE_PASS).unwrap_or(HOLDING));
        if self.0.fetch_update(SeqCst, SeqCst, count) == Ok(step as u64) {
            while self.is_holding() {
                thread::sleep(Duration::from_millis(2));
            }
        }
    }
}
