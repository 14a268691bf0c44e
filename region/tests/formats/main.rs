//! The shared files' bytes. Containers keep them across an upgrade, so every later release must read version 1 as it is
//! written out here: never change the `VERSION_1` tables.

mod ledger;
mod policy;
mod swap;

/// A file of so many words, which are zero but for these.
fn file(length: usize, words: &[(usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; length * 8];
    for &(index, word) in words {
        bytes.as_chunks_mut().0[index] = word.to_le_bytes();
    }
    bytes
}

fn words_of(bytes: &[u8]) -> Vec<(usize, u64)> {
    let words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    words.enumerate().filter(|&(_, word)| word != 0).collect()
}
