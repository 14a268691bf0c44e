//! One of the program's calls, while it waits for the arbiter or for its process to be swapped in.

use gpuslice_region::LogLevel;
use gpuslice_region::ledger::Charge;
use gpuslice_region::swap::{Amounts, Shortage};

use super::borrowing::Ask;
use super::lent::{Need, Stop};
use super::{Account, Refused};
use crate::log::Size;
use crate::sys;

/// No wake comes when a sibling frees memory.
const TRY_AGAIN_NS: u64 = 10_000_000;
/// For so long the driver may lack room that the loan has: a dead neighbour's memory is freed a moment after its charge,
/// and the arbiter makes more room once it has seen an outsider's.
const DRIVER_PATIENCE_NS: u64 = 2_000_000_000;

pub struct Waiter<'a> {
    account: &'a Account,
    ask: Option<Ask>,
    /// What the process had when it last asked.
    own: Amounts,
    ticket: u64,
    driver_refuses_since: Option<u64>,
}

impl<'a> Waiter<'a> {
    /// Repeats `attempt`, which takes and drops its own locks, until it no longer waits.
    pub fn repeat<T>(account: &'a Account, mut attempt: impl FnMut() -> Result<T, Stop>) -> Result<T, Refused> {
        let mut waiter = Self { account, ask: None, own: Amounts::default(), ticket: 0, driver_refuses_since: None };
        loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(Stop::Refused) => return Err(Refused),
                Err(Stop::Waits(need)) => waiter.wait(need)?,
            }
        }
    }

    fn wait(&mut self, need: Need) -> Result<(), Refused> {
        let borrowing = self.account.borrowing()?;
        // A call that is swapped out as it waits still wants what it asked for.
        let ask = need.ask.or(self.ask).unwrap_or_default();
        if let Some((shortage, _)) =
            need.refusal.filter(|&(_, answered)| self.ask == Some(ask) && answered >= self.ticket)
        {
            return Err(self.refuse(
                ask,
                match shortage {
                    Shortage::SwapSpace => {
                        "the host's swap space has run out; raise max under [swap] in gpuslice's config"
                    }
                    Shortage::Card => {
                        "the card's unreserved memory has run out, beside what other slices cannot swap out"
                    }
                },
            ));
        }
        // The row says what the process is to have in all, and another thread may have taken more since.
        let own = Amounts { resident: 0, ..borrowing.rows.standing_of(borrowing.slot, ask.gpu) };
        if (self.ask, self.own) != (Some(ask), own) {
            (self.ticket, self.own) = (borrowing.replace_ask(self.ask.replace(ask), Some(ask)), own);
            if need.ask.is_none() {
                borrowing.futex().wake_all();
            }
        }
        let driver_refuses = need.ask.is_some_and(|ask| ask.driver_refuses);
        self.driver_refuses_since.take_if(|_| !driver_refuses);
        if driver_refuses && sys::now() - *self.driver_refuses_since.get_or_insert_with(sys::now) > DRIVER_PATIENCE_NS {
            return Err(self.refuse(ask, "the card is full; see nvidia-smi on the host"));
        }
        borrowing.keep_asking(&self.account.region);
        borrowing.futex().wait(need.sequence.unwrap_or_else(|| borrowing.loan().0), Some(TRY_AGAIN_NS));
        Ok(())
    }

    fn refuse(&self, Ask { gpu, more, .. }: Ask, why: &str) -> Refused {
        let (region, bytes) = (&self.account.region, more.total.max(more.fixed));
        region.ledger.note_refusal(Charge { gpu, bytes });
        let (size, index) = (Size(bytes), region.gpu(gpu).nvml_index);
        let what = if more.total == 0 { " that could no longer be swapped out" } else { "" };
        let message = format_args!("refused {size}{what} on GPU {index}: {why}");
        self.account.refusals.write(&region.policy(), LogLevel::Warn, message);
        Refused
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some((ask, borrowing)) = self.ask.and_then(|ask| Some((ask, self.account.open_borrowing()?))) {
            borrowing.replace_ask(Some(ask), None);
        }
    }
}
