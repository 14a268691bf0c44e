//! One process's limiter: where each of the program's calls comes in.

mod dispatch;
mod handler;
mod mappings;
mod sharing;

use core::ffi::c_int;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use syscalls::Errno;

use crate::account::Account;
use crate::driver::{Class, DriverCall, Ioctl, Kernel, Link, abi};
use crate::gate::Gate;
use crate::memory::Managed;
use crate::region::{OpenError, Region};
use crate::sys::Mutex;
use crate::sys::libc::{self, Task};
use handler::{Handler, Tables};

pub struct Limiter {
    kernel: Kernel,
    account: Account,
    gate: Gate,
    /// Held across each request that changes it, so that the copy changes in the driver's order. The gate's thread
    /// never takes it: a request may wait for work that the gate holds back.
    tables: Mutex<Tables>,
    /// Apart from `tables`, and never held across a call: the program's allocator unmaps memory at any moment.
    managed: Mutex<Managed>,
    /// How many of the program's calls are inside the limiter.
    calls: AtomicUsize,
}

/// Counts one of the program's calls for as long as it lives.
struct Serving<'a>(&'a AtomicUsize);

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Limiter {
    /// Opens the slice whose policy and ledger lie in `folder`.
    pub fn open(folder: &str, kernel: Kernel) -> Result<Self, OpenError> {
        let account = Account::new(Region::open(folder)?);
        let (gate, tables, managed, calls) = Default::default();
        Ok(Self { kernel, account, gate, tables, managed, calls })
    }

    /// Serves an `ioctl` on one of the driver's nodes.
    pub fn ioctl(&'static self, ioctl: &Ioctl) -> Result<c_int, Errno> {
        let _serving = self.serving();
        if ioctl.initialises_uvm() {
            return self.initialise_uvm(ioctl);
        }
        match DriverCall::read(ioctl) {
            Some((DriverCall::Other, _) | (_, None)) => ioctl.send(self.kernel),
            Some((call, Some(status))) => {
                if matches!(&call, DriverCall::Alloc(alloc) if matches!(alloc.class, Class::Context)) {
                    self.gate.start(|| libc::spawn(self));
                }
                let link = Link { kernel: self.kernel, fd: ioctl.fd };
                let Self { account, gate, managed, .. } = self;
                let outcome = Handler { account, gate, managed, tables: &mut self.tables.lock(), ioctl, link, status }
                    .serve(call);
                self.account.start_robust_futex();
                outcome
            }
            None => self.unknown_layout(ioctl),
        }
    }

    /// The config can let such a request pass, but never one that may take memory or make a context.
    fn unknown_layout(&self, ioctl: &Ioctl) -> Result<c_int, Errno> {
        let (region, number) = (&self.account.region, ioctl.number());
        let may_allocate = [abi::alloc::NUMBER, abi::heap::NUMBER, abi::transfer::NUMBER].contains(&number);
        if !may_allocate && region.policy().allow_unknown_requests {
            return ioctl.send(self.kernel);
        }
        region.error(format_args!(
            "refused the GPU: the driver's request {number:#x} has a layout that this gpuslice does not know; \
             upgrade gpuslice{}",
            if may_allocate { "" } else { ", or set allow_unchecked_driver in its config" }
        ));
        Err(Errno::EINVAL)
    }

    /// The process is ending: its siblings get its part of the slice's turn.
    ///
    /// A signal handler may call `exit` in the middle of a request, whose locks this thread then holds. The siblings
    /// are left to find the process dead, as after a kill.
    pub fn leave(&self) {
        if self.calls.load(SeqCst) == 0 {
            self.gate.leave(&self.account);
        }
    }

    fn serving(&self) -> Serving<'_> {
        self.calls.fetch_add(1, SeqCst);
        Serving(&self.calls)
    }

    /// With HMM, a kernel can pull plain `malloc` memory onto the card, and no request would show it. It cannot be
    /// turned off later, when a slice gets a limit, so it is never on.
    fn initialise_uvm(&self, ioctl: &Ioctl) -> Result<c_int, Errno> {
        if let Some(flags) = ioctl.uvm_flags() {
            flags.set(flags.get() | abi::uvm::DISABLE_HMM);
        }
        ioctl.send_marked(self.kernel)
    }
}

impl Task for Limiter {
    fn run(&self) -> ! {
        self.gate.run(&self.account)
    }
}
