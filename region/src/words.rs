//! Shared memory, seen as 64-bit words.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// Words that other processes change at any moment. Every access is sequentially consistent.
///
/// A trait, so that tests can run the protocols under a scheduler that tries every interleaving.
pub trait Words {
    fn load(&self, index: usize) -> u64;
    fn store(&self, index: usize, value: u64);
    /// Writes `new` if the word still holds `old`, and says whether it did.
    fn replace(&self, index: usize, old: u64, new: u64) -> bool;

    /// Applies `change` atomically.
    fn update(&self, index: usize, change: impl Fn(u64) -> u64) {
        loop {
            let old = self.load(index);
            let new = change(old);
            if new == old || self.replace(index, old, new) {
                return;
            }
        }
    }
}

/// Words past the end read as zero and take no write, so that no content can make a reader panic.
impl Words for &[AtomicU64] {
    fn load(&self, index: usize) -> u64 {
        self.get(index).map_or(0, |word| word.load(SeqCst))
    }

    fn store(&self, index: usize, value: u64) {
        if let Some(word) = self.get(index) {
            word.store(value, SeqCst);
        }
    }

    fn replace(&self, index: usize, old: u64, new: u64) -> bool {
        self.get(index).is_none_or(|word| word.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
    }
}

/// The word at `index` of a copy of a file; zero past its end.
pub(crate) fn word_at(bytes: &[u8], index: usize) -> u64 {
    bytes.get(index * 8..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

/// A word that holds a count, cut to what the format allows.
pub(crate) fn count(word: u64, most: usize) -> usize {
    usize::try_from(word).map_or(most, |count| count.min(most))
}
