//! A word in shared memory that the kernel clears when a thread ends, however it ends: a robust futex.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicU64};

use linux_raw_sys::general::{
    MADV_DONTFORK, MAP_ANONYMOUS, MAP_SHARED, PROT_READ, PROT_WRITE, robust_list, robust_list_head,
};
use syscalls::{Errno, Sysno, syscall};

use super::Futex;

/// Keeps the calling thread's ID in the word, and sleeps for good. The kernel takes the ID out when the thread ends.
///
/// A thread has one robust list, and this replaces the C library's. So the thread must be one of the limiter's own.
pub fn hold_robust_futex(word: Option<&'static AtomicU64>) -> ! {
    if let Some(word) = word {
        // Should this fail, the word stays zero.
        let _ = register(word);
    }
    let never = AtomicU32::new(0);
    loop {
        Futex(&never).wait(0, None);
    }
}

fn register(word: &'static AtomicU64) -> Result<(), Errno> {
    let size = size_of::<robust_list_head>();
    // SAFETY: the page is new and is never unmapped, so the head outlasts the thread. The kernel changes only the word.
    let thread = unsafe {
        // Shared, though with nobody: after an out-of-memory kill, private pages may be discarded before the thread
        // ends.
        let page = syscall!(Sysno::mmap, 0, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, usize::MAX, 0)?;
        syscall!(Sysno::madvise, page, size, MADV_DONTFORK)?;
        // An empty list points at itself. The word is its pending entry, so no address is written beside the word.
        let (head, list) = (page as *mut robust_list_head, robust_list { next: page as *mut robust_list });
        head.write(robust_list_head { list, futex_offset: 0, list_op_pending: word.as_ptr().cast() });
        syscall!(Sysno::set_robust_list, head, size)?;
        syscall!(Sysno::gettid)?
    };
    word.store(thread as u64, SeqCst);
    Ok(())
}
