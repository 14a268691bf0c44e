//! What `std` would give: a heap and a panic handler.
//!
//! The heap is the limiter's own because the program's allocator calls `mmap` and `munmap` with its locks held.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{NonNull, null_mut};

use talc::{OomHandler, Span, Talc};

use super::per_process::{PerProcess, pages};
use crate::sys::{self, Fd, Mutex};

/// Pages that are never touched cost nothing.
const ARENA: usize = 256 << 10;

struct Arenas;

impl OomHandler for Arenas {
    fn handle_oom(heap: &mut Talc<Self>, wanted: Layout) -> Result<(), ()> {
        let size = (wanted.size() + ARENA / 2).next_multiple_of(ARENA);
        let arena = Span::from_base_size(pages(size).ok_or(())?.as_ptr(), size);
        // SAFETY: the pages are new, and only this heap gets them.
        unsafe { heap.claim(arena) }.map(drop)
    }
}

struct Heap(PerProcess<Mutex<Talc<Arenas>>>);

// SAFETY: Talc keeps the contract. A block is freed in the process that allocated it, since a forked child drops
// nothing of its parent's.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let heap = self.0.of_this_memory().or_else(|| self.0.get(|| Mutex::new(Talc::new(Arenas))));
        // SAFETY: the caller promises a size above zero.
        heap.and_then(|heap| unsafe { heap.lock().malloc(layout) }.ok()).map_or(null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if let Some((heap, block)) = self.0.of_this_memory().zip(NonNull::new(block)) {
            // SAFETY: the caller promises that the block came from `alloc` with this layout.
            unsafe { heap.lock().free(block, layout) };
        }
    }
}

#[global_allocator]
static HEAP: Heap = Heap(PerProcess::new());

/// No request and no content of the ledger leads here; only a process that cannot map 256 KiB more does. Going on
/// would leave it unlimited, and waiting would hang it.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    sys::write_line(Fd::STDERR, "gpuslice: the limiter has no memory left to keep its account\n");
    // SAFETY: an invalid instruction, which ends the process.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}

// The precompiled `alloc` refers to these. Nothing unwinds, and they are hidden so that no program binds to them.
core::arch::global_asm!(
    ".globl rust_eh_personality, _Unwind_Resume",
    ".hidden rust_eh_personality, _Unwind_Resume",
    "rust_eh_personality:",
    "_Unwind_Resume:",
    "ud2",
);
