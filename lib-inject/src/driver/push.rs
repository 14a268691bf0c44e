//! The commands that a copy channel runs. Pure.

use alloc::vec::Vec;

use super::swap_abi::push::*;

/// So many bytes from one address of the card to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub from: u64,
    pub to: u64,
    pub length: u32,
}

/// How many words [`commands`] gives.
pub const fn words_for(pieces: usize) -> usize {
    8 + 9 * pieces
}

/// Copies the pieces in order, and then writes `ticket` at the address `done`.
pub fn commands(engine_class: u32, pieces: &[Piece], done: u64, ticket: u32) -> Vec<u32> {
    let mut words = Vec::with_capacity(words_for(pieces.len()));
    let mut call = |method: u32, values: &[u32]| {
        let count = u32::try_from(values.len()).unwrap_or_default();
        words.push(METHODS | count << COUNT_SHIFT | FOR_COPY_ENGINE | method >> 2);
        words.extend(values);
    };
    call(SET_OBJECT, &[engine_class]);
    for &Piece { from, to, length } in pieces {
        call(ADDRESSES, &[high(from), low(from), high(to), low(to)]);
        call(LENGTH, &[length]);
        call(LAUNCH, &[COPY | LINEAR]);
    }
    call(SEMAPHORE, &[high(done), low(done), ticket]);
    call(LAUNCH, &[FLUSH | RELEASE]);
    words
}

/// The ring's entry for so many words of commands, at an address below 2^40.
pub fn entry(address: u64, words: usize) -> [u32; 2] {
    [low(address), high(address) | ENTRY_LEVEL | low(words as u64) << ENTRY_LENGTH_SHIFT]
}

fn low(value: u64) -> u32 {
    (value & 0xffff_ffff) as u32
}

fn high(value: u64) -> u32 {
    (value >> 32) as u32
}
