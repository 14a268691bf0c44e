//! One tenant's files, and the share of the arbiter's time that it may take.

use std::sync::Arc;
use std::time::Duration;

use gpuslice_host::store::loan::{self, LoanFile};
use gpuslice_host::store::swap::SwapFile;
use gpuslice_host::store::{Store, ledger};
use gpuslice_model::Result;
use gpuslice_model::arbiter::{Tenant, lowers};
use gpuslice_model::moment::Moment;
use gpuslice_model::slice::Slice;
use gpuslice_region::swap::Loan;
use nix::sys::inotify::{AddWatchFlags, WatchDescriptor};
use rustix::time::{ClockId, clock_gettime};

use super::inbox::Inbox;

/// One tenant's rings may take a tenth of the arbiter's time, and save that up for this long.
const SHARE: u32 = 10;
const SAVED_UP: Duration = Duration::from_secs(2);
/// One that has taken more is not heard for at least this long.
const SHORTEST_MUTE: Duration = Duration::from_millis(20);
/// A tenant can make its ledger take this long to read, and far longer. Then it is read a hundredth of the time.
const SLOW_READ: Duration = Duration::from_millis(50);
const SLOW_SHARE: u32 = 100;
/// The kernel reports that a dying process has closed the swap file before its slot in the ledger is free.
const AFTER_A_CLOSE: [Duration; 3] = [Duration::from_secs(1), Duration::from_millis(100), Duration::from_millis(5)];
const OPEN_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub struct Client {
    pub slice: Arc<Slice>,
    /// `None` while they cannot be opened, as when the tenant holds a lease. It then counts as keeping what it has.
    files: Option<(LoanFile, Arc<SwapFile>)>,
    /// `None` while it is not heard.
    pub watch: Option<WatchDescriptor>,
    /// Until when the time that it has taken is its share.
    paid_until: Moment,
    unread_until: Moment,
    /// When it is read with no ring, the soonest last.
    due: Vec<Moment>,
}

impl Client {
    /// It is due at once. The tenant goes on from the loan that is there.
    pub fn new(store: Store, slice: Arc<Slice>) -> (Self, Tenant) {
        let loan = loan::read(store, &slice).unwrap_or_default();
        let never = Moment::ZERO;
        let client = Self { slice, files: None, watch: None, paid_until: never, unread_until: never, due: vec![never] };
        (client, Tenant { allocated: loan.space, ..Tenant::new(loan) })
    }

    pub fn swap_file(&self) -> Option<&Arc<SwapFile>> {
        self.files.as_ref().map(|(_, swap)| swap)
    }

    pub fn due(&self) -> Option<Moment> {
        self.due.last().copied()
    }

    fn read_at(&mut self, at: Moment) {
        self.due.insert(self.due.partition_point(|&due| due > at), at);
        self.due.dedup();
    }

    pub fn hear_close(&mut self, now: Moment) {
        self.due = AFTER_A_CLOSE.map(|after| now + after).into();
    }

    /// Opens and watches its files, unless that is done or it may not be heard yet. Call it before a read.
    pub fn listen(&mut self, store: Store, inbox: &Inbox, tenant: &Tenant, now: Moment) -> Result<()> {
        self.due.retain(|&due| due > now);
        if self.files.is_none() {
            let files = LoanFile::open(store, &self.slice).ok().zip(SwapFile::open(store, &self.slice).map(Arc::new));
            self.files = files.filter(|(loan, _)| loan.publish(&tenant.loan).is_ok());
        }
        let heard_from = self.paid_until.max(self.unread_until);
        match &self.files {
            None => self.read_at(now + OPEN_AGAIN_AFTER),
            Some(_) if self.watch.is_some() => {}
            Some(_) if now < heard_from => self.read_at(heard_from),
            Some((_, swap)) => {
                self.watch =
                    inbox.watch(&swap.watch_path(), AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CLOSE_WRITE)?;
            }
        }
        Ok(())
    }

    pub fn read(&mut self, ledgers: &ledger::Reader, tenant: &mut Tenant, now: Moment) {
        tenant.read = now;
        if now < self.unread_until {
            return self.read_at(self.unread_until);
        }
        let began = cpu_time();
        tenant.report = self.swap_file().and_then(|swap| swap.report(ledgers, &self.slice)).map(|(report, _)| report);
        let cost = cpu_time() - began;
        if cost > SLOW_READ {
            self.unread_until = now + cost * SLOW_SHARE;
        }
    }

    /// Says whether the loan is lower, so that the tenant must be read again. Until then its report counts for nothing.
    pub fn publish(&mut self, tenant: &mut Tenant, loan: Loan, now: Moment) -> bool {
        if let Some(Err(error)) = self.files.as_ref().map(|(file, _)| file.publish(&loan)) {
            log::warn!("{}: {error}", self.slice.id);
            self.files = None;
            self.read_at(now + OPEN_AGAIN_AFTER);
        }
        let is_lower = lowers(&std::mem::replace(&mut tenant.loan, loan), &loan);
        tenant.report.take_if(|_| is_lower);
        is_lower
    }

    /// Counts time that its ring has taken, and stops listening if that is more than its share.
    pub fn charge(&mut self, cost: Duration, inbox: &Inbox, now: Moment) {
        self.paid_until = self.paid_until.max(now - SAVED_UP) + cost.min(SLOW_READ) * SHARE;
        if let Some(watch) = self.watch.take_if(|_| self.paid_until.max(self.unread_until) > now) {
            inbox.unwatch(watch);
            self.read_at(self.paid_until.max(now + SHORTEST_MUTE));
        }
    }
}

/// This thread's, so that no tenant is charged for a busy host.
pub fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
