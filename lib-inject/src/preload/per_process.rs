//! State that a forked child does not inherit.
//!
//! A child may be forked while another thread holds a lock or is halfway through a change. So the child never touches
//! its parent's state: it makes its own, when it first needs it. That takes no `atfork` handler, which a raw `clone`
//! would skip.

use core::ptr::{NonNull, null_mut};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use linux_raw_sys::general::{MADV_WIPEONFORK, MAP_ANONYMOUS, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use syscalls::{Sysno, syscall};

use crate::sys;

pub struct PerProcess<T>(AtomicPtr<Owned<T>>);

struct Owned<T> {
    /// False once a fork has wiped it.
    is_whole: bool,
    /// The kernel will wipe it.
    is_wiped_on_fork: bool,
    pid: u32,
    value: T,
}

impl<T: Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    pub fn existing(&self) -> Option<&'static T> {
        Self::own(self.0.load(Acquire))
    }

    /// The same with no system call, for state that a child which shares this memory may share too.
    pub fn of_this_memory(&self) -> Option<&'static T> {
        // SAFETY: as in `own`.
        let wiped = unsafe { self.0.load(Acquire).as_ref() }.filter(|owned| owned.is_whole && owned.is_wiped_on_fork);
        wiped.map(|owned| &owned.value).or_else(|| self.existing())
    }

    /// `None` only if the process can map no more memory.
    pub fn get(&self, make: impl FnOnce() -> T) -> Option<&'static T> {
        let current = self.0.load(Acquire);
        Self::own(current).or_else(|| {
            let fresh = pages(size_of::<Owned<T>>())?.cast::<Owned<T>>();
            // SAFETY: new pages, large enough. The wipe covers a child that gets its parent's PID in a new
            // namespace; on a kernel without it, the PID alone tells.
            unsafe {
                let is_wiped_on_fork =
                    syscall!(Sysno::madvise, fresh.as_ptr(), size_of::<Owned<T>>(), MADV_WIPEONFORK).is_ok();
                fresh.write(Owned { is_whole: true, is_wiped_on_fork, pid: sys::pid(), value: make() });
            }
            // If another thread was first, its value serves, and these pages are left unused.
            let _ = self.0.compare_exchange(current, fresh.as_ptr(), AcqRel, Acquire);
            self.existing()
        })
    }

    fn own(owned: *mut Owned<T>) -> Option<&'static T> {
        // A program may deny itself `getpid` at any time, and then the wipe alone tells.
        let is_this_process = |pid| [pid, 0].contains(&sys::pid());
        // SAFETY: the pages are never unmapped, and the value is only reached in the process that wrote it.
        unsafe { (!owned.is_null() && (*owned).is_whole && is_this_process((*owned).pid)).then(|| &(*owned).value) }
    }
}

/// Fresh memory, straight from the kernel.
pub fn pages(size: usize) -> Option<NonNull<u8>> {
    // SAFETY: a new mapping at an address of the kernel's choice.
    let start =
        unsafe { syscall!(Sysno::mmap, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, usize::MAX, 0) };
    NonNull::new(start.ok()? as *mut u8)
}
