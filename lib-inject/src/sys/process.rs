//! Ending this process.

use syscalls::{Sysno, syscall};

/// As a shell reports a process that was killed.
const KILLED: u32 = 137;

/// Ends every thread at once, and with them the process's channels. Unlike a signal, this also ends a container's PID
/// 1.
pub fn end() -> ! {
    // SAFETY: the call takes no pointer. Should it be denied, the invalid instruction ends the process.
    unsafe {
        let _ = syscall!(Sysno::exit_group, KILLED);
        core::arch::asm!("ud2", options(noreturn))
    }
}
