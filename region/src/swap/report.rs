//! The host's side of the swap file: a copy of its figures, from a file that may hold anything.

use alloc::vec;

use super::Amounts;
use super::layout::{self, GpuWord};
use crate::MAX_GPUS;
use crate::ledger::Usage;
use crate::words::word_at;

/// No figure of a row counts for more, so that no sum of them overflows.
const MAX_BYTES: u64 = 1 << 48;

/// What a slice says that it has and wants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// By position in the policy.
    pub gpus: [GpuReport; MAX_GPUS],
    /// Each request up to this number is in `wanted`, unless it has ended.
    pub asks: u64,
    /// Some process has work or a call that cannot go on without room.
    pub waiting: bool,
    /// Some process that has memory which can move has its channels open.
    pub running: bool,
    /// Some process has the room by its loan, and the driver has none.
    pub driver_refuses: bool,
    /// The wall clock in nanoseconds, from when no process with movable memory has had work. Zero if there is none.
    pub idle_since: Option<u64>,
    /// Bytes of swap space that the processes have or would pin. It is never more than they hold, plus one
    /// [`CHUNK`](super::CHUNK) for each process on each card.
    pub space_wanted: u64,
    pub counters: Counters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuReport {
    pub standing: Amounts,
    /// What it would have if each waiting process had all that it asks for, and were back on the card.
    pub wanted: Amounts,
    /// How many processes have or want memory here.
    pub processes: u64,
}

/// Sums over the slice's processes, the dead too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub swap_outs: u64,
    pub swap_ins: u64,
    /// From when a swapped-out process wanted the card until it ran, over all swap-ins.
    pub wake_ns: u64,
    pub last_wake_ns: u64,
    /// For how long processes have waited for room, for a swap-in or for new memory.
    pub wait_ns: u64,
}

impl GpuReport {
    pub fn swapped_bytes(&self) -> u64 {
        self.standing.total - self.standing.resident
    }
}

/// Copies the figures of what still lives. `read_at` fills a buffer from an offset of the swap file as far as that goes,
/// and `usage` reads the ledger, which must come between two reads of this file.
///
/// With no swap file of this version, all that the ledger has counts as fixed.
pub fn read(read_at: impl Fn(u64, &mut [u8]), usage: impl FnOnce() -> Option<Usage>) -> Option<(Report, Usage)> {
    let mut head = [0; 16 * 8];
    read_at(0, &mut head);
    let is_whole = head.starts_with(&layout::header());
    let usage = usage()?;
    let last = usage.processes.iter().map(|process| process.slot).max().filter(|_| is_whole);
    let mut rows = vec![0; last.map_or(0, |slot| layout::row(slot) + layout::ROW_WORDS - layout::ROWS) * 8];
    read_at(layout::ROWS as u64 * 8, &mut rows);

    let head = |word| if is_whole { word_at(&head, word) } else { 0 };
    let counters = Counters {
        swap_outs: head(layout::SWAP_OUTS),
        swap_ins: head(layout::SWAP_INS),
        wake_ns: head(layout::WAKE_NS),
        last_wake_ns: head(layout::LAST_WAKE_NS),
        wait_ns: head(layout::WAIT_NS),
    };
    let mut report = Report { asks: head(layout::ASKS), idle_since: Some(0), counters, ..Report::default() };
    for (position, gpu) in report.gpus.iter_mut().enumerate() {
        let own: u64 = usage.processes.iter().map(|process| process.own_bytes[position]).sum();
        let shared = Amounts::all(usage.gpus[position].used_bytes.saturating_sub(own));
        (gpu.standing, gpu.wanted) = (shared, shared);
    }
    for process in &usage.processes {
        let start = layout::row(process.slot) - layout::ROWS;
        let has_joined = word_at(&rows, start + layout::EPOCH) == process.epoch;
        report.add(&process.own_bytes, |word| if has_joined { word_at(&rows, start + word) } else { 0 });
    }
    Some((report, usage))
}

impl Report {
    fn add(&mut self, own_bytes: &[u64; MAX_GPUS], row: impl Fn(usize) -> u64) {
        let flag = |flag: u64| row(layout::FLAGS) & flag != 0;
        let (waiting, mut can_move, mut most_space) = (flag(layout::WAITING), false, 0);
        for (position, gpu) in self.gpus.iter_mut().enumerate() {
            let word = |word| row(layout::gpu(position, word)).min(MAX_BYTES);
            let standing = Amounts::of(own_bytes[position], word(GpuWord::Swapped), word(GpuWord::Movable));
            let total = standing.total.max(word(GpuWord::WantedTotal));
            let fixed = standing.fixed.max(word(GpuWord::WantedFixed)).min(total);
            let wanted = if waiting { Amounts { total, resident: total, fixed } } else { standing };
            gpu.standing = gpu.standing.zip(standing, u64::saturating_add);
            gpu.wanted = gpu.wanted.zip(wanted, u64::saturating_add);
            gpu.processes += u64::from(wanted.total > 0);
            can_move |= standing.fixed < standing.total;
            most_space += standing.total.next_multiple_of(layout::CHUNK);
        }
        self.waiting |= waiting;
        self.driver_refuses |= flag(layout::DRIVER_REFUSES);
        self.space_wanted += row(layout::SPACE_WANTED).min(most_space);
        if can_move {
            self.running |= !flag(layout::HALTED);
            let own = Some(row(layout::IDLE_SINCE)).filter(|&since| since != 0);
            self.idle_since = self.idle_since.zip(own).map(|(others, own)| others.max(own));
        }
    }
}
