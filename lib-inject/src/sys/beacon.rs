//! A word in shared memory that the kernel clears when a thread ends, however it ends: a robust futex.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicU64};

use linux_raw_sys::general::{robust_list, robust_list_head};
use syscalls::{Sysno, syscall};

use super::Futex;

/// Keeps the calling thread's ID in the word, and sleeps for good. The kernel takes the ID out when the thread ends.
///
/// A thread has one robust list, and this replaces the C library's. So the thread must be one of the limiter's own.
pub fn keep_lit(word: Option<&AtomicU64>) -> ! {
    // An empty list points at itself. The word is its pending entry, so no address is written into shared memory.
    let mut head = robust_list_head {
        list: robust_list { next: core::ptr::null_mut() },
        futex_offset: 0,
        list_op_pending: word.map_or(core::ptr::null_mut(), |word| word.as_ptr().cast()),
    };
    head.list.next = &raw mut head.list;
    // SAFETY: this function never returns, so the head lasts as long as the thread. The kernel changes only the word.
    let thread = unsafe {
        syscall!(Sysno::set_robust_list, &raw mut head, size_of::<robust_list_head>())
            .and_then(|_| syscall!(Sysno::gettid))
    };
    if let (Some(word), Ok(thread)) = (word, thread) {
        word.store(thread as u64, SeqCst);
    }
    let never = AtomicU32::new(0);
    loop {
        Futex(&never).wait(0, None);
    }
}
