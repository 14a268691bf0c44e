//! The program's mappings, as far as they make or end managed memory.
//!
//! libcuda reports a refused mapping as error 999, and no way to make it report 2 is known. On driver 580, a failed `mmap` of
//! the UVM device gives 999 for ENOMEM and most other values of `errno` (else 1, 800 or 801). A failed UVM request 72
//! gives 999, 1 or 800, and its status is ignored, but 0x1e never returns; request 45 gives 208 or 999. Only the
//! reservation of addresses before them gives 2, and that is a plain anonymous `mmap`, like any other in the program.

use syscalls::Errno;

use super::Limiter;
use crate::account::Waiter;
use crate::memory::{GpuSet, Range};
use crate::sys::{Fd, Registers};

const PAGE: u64 = 4096;

impl Limiter {
    /// Serves an `mmap` of the UVM device. `map` makes the call, and gives the address.
    pub fn map_managed(&self, length: u64, map: impl FnOnce() -> Result<u64, Errno>) -> Result<u64, Errno> {
        let length = length.checked_next_multiple_of(PAGE).ok_or(Errno::ENOMEM)?;
        let _serving = self.serving();
        let charge = || {
            // A context that is being made must either be among the cards, or find this range.
            let tables = self.tables.lock();
            let mut cards = self.gate.cards().collect::<GpuSet>();
            if cards.is_empty() {
                cards = (0..self.account.region.policy().gpus.len()).collect();
            }
            let wanted = Range { start: 0, end: length, cards };
            wanted.charge(&self.account).map(|()| (tables, wanted))
        };
        let (_tables, wanted) = Waiter::repeat(&self.account, charge).map_err(|_| Errno::ENOMEM)?;
        let start = map().inspect_err(|_| wanted.credit(&self.account))?;
        let range = Range { start, end: start.saturating_add(length), ..wanted };
        let mut managed = self.managed.lock();
        managed.take(range.start, range.end).into_iter().for_each(|replaced| replaced.credit(&self.account));
        managed.insert(range);
        range.confirm(&self.account);
        Ok(start)
    }

    /// The program has mapped a file to share it, which may be how the driver shows it an object.
    #[cfg_attr(not(feature = "preload"), allow(dead_code))]
    pub(crate) fn mapped(&self, fd: Fd, registers: Registers) {
        let _serving = self.serving();
        self.cpu_maps.lock().mapped(fd, registers);
    }

    /// Serves a call that ends whatever is mapped at some addresses: `munmap`, or an `mmap` over them.
    pub fn unmap<T>(&self, start: u64, length: u64, call: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
        let _serving = self.serving();
        // Taken first: once the call returns, another thread may map the same addresses.
        let end = start.saturating_add(length).checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
        let ranges = self.managed.lock().take(start, end);
        let outcome = call();
        for range in ranges {
            match outcome {
                Ok(_) => range.credit(&self.account),
                Err(_) => self.managed.lock().insert(range),
            }
        }
        outcome
    }
}
