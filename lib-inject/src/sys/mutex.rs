//! A lock between the threads of one process.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lock_api::{GuardNoSend, RawMutex};

use super::Futex;

const FREE: u32 = 0;
const TAKEN: u32 = 1;
const WANTED: u32 = 2;

/// A forked child never uses its parent's locks: it starts over with state of its own.
pub type Mutex<T> = lock_api::Mutex<FutexLock, T>;

pub struct FutexLock(AtomicU32);

// SAFETY: only the thread that finds the word `FREE` goes on, and the word is not `FREE` again until it unlocks.
unsafe impl RawMutex for FutexLock {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type GuardMarker = GuardNoSend;

    fn lock(&self) {
        if !self.try_lock() {
            while self.0.swap(WANTED, Acquire) != FREE {
                Futex(&self.0).wait(WANTED.into(), None);
            }
        }
    }

    fn try_lock(&self) -> bool {
        self.0.compare_exchange(FREE, TAKEN, Acquire, Relaxed).is_ok()
    }

    unsafe fn unlock(&self) {
        if self.0.swap(FREE, Release) == WANTED {
            Futex(&self.0).wake(1);
        }
    }
}
