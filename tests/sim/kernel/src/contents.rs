//! What video memory holds, in a form that costs the host next to nothing.
//!
//! A page of a program's block is a name, which no other page ever has, and the few bytes that were written to it. A
//! copy to the host writes that down at the start of the host's page, and a copy back reads it. Anything else that
//! comes from the host is kept byte for byte, in small blocks, and is garbage in large ones.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use crate::PAGE;

const MAGIC: u64 = u64::from_le_bytes(*b"sim-page");
const LARGEST_EXACT_BLOCK: u64 = 16 * PAGE;
/// The name of no block's page.
const GARBAGE: u64 = 0;
#[allow(clippy::cast_possible_truncation, reason = "it is 2 MiB")]
pub(crate) const PAGE_BYTES: usize = PAGE as usize;

#[derive(Clone, Default)]
struct Named {
    name: u64,
    /// How far the process's work had come when the page was copied to the host. Any later work may have changed it.
    copied_at: Option<u64>,
    /// By offset. The others are zero.
    bytes: BTreeMap<u64, u8>,
}

#[derive(Clone)]
enum Page {
    Named(Named),
    Exact(Box<[u8]>),
}

pub(crate) struct Contents {
    /// The first page's name when the block was made. The others count up from it.
    first_name: u64,
    keeps_exact_bytes: bool,
    /// By number, those that have changed since.
    pages: BTreeMap<u64, Page>,
}

impl Contents {
    pub fn new(first_name: u64, size: u64) -> Self {
        Self { first_name, keeps_exact_bytes: size <= LARGEST_EXACT_BLOCK, pages: BTreeMap::new() }
    }

    fn page(&mut self, offset: u64) -> &mut Page {
        let name = self.first_name + offset / PAGE;
        self.pages.entry(offset / PAGE).or_insert_with(|| Page::Named(Named { name, ..Named::default() }))
    }

    pub fn name_at(&self, offset: u64) -> u64 {
        match self.pages.get(&(offset / PAGE)) {
            None => self.first_name + offset / PAGE,
            Some(Page::Named(page)) => page.name,
            Some(Page::Exact(_)) => GARBAGE,
        }
    }

    /// When the page was copied out, if it has come from the host since this was last asked.
    pub fn take_copied_at(&mut self, offset: u64) -> Option<u64> {
        match self.pages.get_mut(&(offset / PAGE))? {
            Page::Named(page) => page.copied_at.take(),
            Page::Exact(_) => None,
        }
    }

    pub fn byte(&mut self, offset: u64) -> &mut u8 {
        match self.page(offset) {
            Page::Named(page) => page.bytes.entry(offset % PAGE).or_default(),
            Page::Exact(bytes) => &mut bytes[usize::try_from(offset % PAGE).unwrap_or(0)],
        }
    }

    /// Copies the page at `offset` to a page of the host's.
    pub fn save(&mut self, offset: u64, progress: u64, host: &mut [u8]) {
        match self.page(offset) {
            Page::Exact(bytes) => host.copy_from_slice(bytes),
            Page::Named(Named { name, bytes, .. }) => {
                let written = bytes.iter().map(|(offset, byte)| offset << 8 | u64::from(*byte));
                let words = [MAGIC, *name, progress, bytes.len() as u64].into_iter().chain(written);
                host.chunks_exact_mut(8).zip(words).for_each(|(to, word)| to.copy_from_slice(&word.to_le_bytes()));
            }
        }
    }

    /// Copies a page of the host's to the page at `offset`.
    pub fn load(&mut self, offset: u64, host: &[u8]) {
        let mut words = host.chunks_exact(8).map(|word| u64::from_le_bytes(std::array::from_fn(|at| word[at])));
        let page = match std::array::from_fn(|_| words.next().unwrap_or(0)) {
            [MAGIC, name, copied_at, count] => {
                let written = words.zip(0..count).map(|(word, _)| (word >> 8, word.to_le_bytes()[0]));
                Page::Named(Named { name, copied_at: Some(copied_at), bytes: written.collect() })
            }
            _ if self.keeps_exact_bytes => Page::Exact(host.into()),
            _ => Page::Named(Named { name: GARBAGE, ..Named::default() }),
        };
        self.pages.insert(offset / PAGE, page);
    }

    /// Changes one bit of the page, as a faulty bus would.
    pub fn spoil(&mut self, offset: u64) {
        match self.page(offset) {
            Page::Named(page) => page.name = GARBAGE,
            Page::Exact(bytes) => bytes[PAGE_BYTES / 3] ^= 1,
        }
    }
}
