//! Taking memory on a card where the slice has only what the arbiter lends it.

use alloc::boxed::Box;

use gpuslice_region::ledger::Charge;
use gpuslice_region::swap::{Amounts, Loan, Shortage};

use super::borrowing::{Ask, Borrowing};
use super::{Account, Refused};

/// Why a request cannot go on.
#[derive(Debug)]
pub enum Stop {
    Refused,
    /// Nothing has changed. Drop every lock, give this to a [`Waiter`](super::Waiter), and try again.
    Waits(Need),
}

impl From<Refused> for Stop {
    fn from(_: Refused) -> Self {
        Self::Refused
    }
}

/// The default only needs the process to be back on the card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    pub(super) ask: Option<Ask>,
    /// That of the loan which was not enough.
    pub(super) sequence: Option<u64>,
    /// What that loan refuses it for, and the requests that it answers.
    pub(super) refusal: Option<(Shortage, u64)>,
}

impl Need {
    /// The loan covers the charge, and the driver has no room.
    pub fn of_driver(charge: Charge) -> Self {
        let more = Amounts { fixed: 0, ..Amounts::all(charge.bytes) };
        Self { ask: Some(Ask { gpu: charge.gpu, more, driver_refuses: true }), ..Self::default() }
    }
}

impl Account {
    /// Takes room for an allocation, if the slice's limit and its loan have it.
    pub fn charge(&self, charge: Charge, can_move: bool) -> Result<(), Stop> {
        let Charge { gpu, bytes } = charge;
        let is_lent = || self.region.gpu(gpu).lending.is_some();
        if !is_lent() {
            self.charge_within_limit(charge)?;
            // The host makes a slice ask and then reads the ledger. It may have missed this charge.
            if !is_lent() {
                return Ok(());
            }
            self.credit(charge);
        }
        let (borrowing, movable) = (self.borrowing()?, if can_move { bytes } else { 0 });
        // It counts as movable for longer than it is charged, so that the arbiter never refuses others for its sake.
        let unmark = || borrowing.change_movable(gpu, |sum| sum.saturating_sub(movable));
        let write = || {
            borrowing.change_movable(gpu, |sum| sum.saturating_add(movable));
            self.charge_within_limit(charge).inspect_err(|_| unmark())
        };
        let undo = || {
            self.credit(charge);
            unmark();
        };
        let outcome = self.take(borrowing, gpu, Amounts { fixed: bytes - movable, ..Amounts::all(bytes) }, write, undo);
        // What passes the limit is not waited for.
        if matches!(outcome, Err(Stop::Waits(_)))
            && self.region.ledger.used(gpu).saturating_add(bytes) > self.limit(gpu)
        {
            write()?;
            undo();
        }
        outcome
    }

    /// Lets memory that could move stay on the card for good.
    pub fn fix(&self, Charge { gpu, bytes }: Charge) -> Result<(), Stop> {
        let borrowing = self.borrowing()?;
        let write = || {
            borrowing.change_movable(gpu, |sum| sum.saturating_sub(bytes));
            Ok(())
        };
        let undo = || borrowing.change_movable(gpu, |sum| sum + bytes);
        self.take(borrowing, gpu, Amounts { fixed: bytes, ..Amounts::default() }, write, undo)
    }

    /// Takes room for a block's way back, of the `swapped` bytes that this process has out. Says whether there was any.
    pub fn take_room(&self, borrowing: &Borrowing, Charge { gpu, bytes }: Charge, swapped: u64) -> bool {
        let write = || {
            borrowing.set_swapped(gpu, swapped - bytes);
            Ok(())
        };
        let undo = || borrowing.set_swapped(gpu, swapped);
        self.take(borrowing, gpu, Amounts { resident: bytes, ..Amounts::default() }, write, undo).is_ok()
    }

    /// What the slice may have on a card.
    pub fn allowed(&self, gpu: usize, loan: &Loan) -> Amounts {
        let Some(lending) = self.region.gpu(gpu).lending else { return Amounts::all(u64::MAX) };
        let allowed = loan.gpus[gpu].allowance.zip(Amounts::all(lending.reserve), u64::max);
        Amounts { resident: if loan.suspended { 0 } else { allowed.resident }, ..allowed }
    }

    pub fn swaps(&self, gpu: usize) -> bool {
        self.region.gpu(gpu).lending.is_some_and(|lending| lending.swaps)
    }

    pub fn borrowing(&self) -> Result<&'static Borrowing, Refused> {
        let mut borrowing = self.borrowing.lock();
        if let Some(open) = *borrowing {
            return Ok(open);
        }
        let open = Borrowing::open(&self.region, self.slot(&mut self.locks.lock())?).map_err(|why| {
            self.region.error(format_args!("refused the GPU: {why}"));
            Refused
        })?;
        Ok(*borrowing.insert(Box::leak(Box::new(open))))
    }

    /// `None` in a process that has never had to ask.
    pub fn open_borrowing(&self) -> Option<&'static Borrowing> {
        *self.borrowing.lock()
    }

    fn take(
        &self,
        borrowing: &Borrowing,
        gpu: usize,
        more: Amounts,
        write: impl Fn() -> Result<(), Refused>,
        undo: impl Fn(),
    ) -> Result<(), Stop> {
        while !borrowing.rows.take(gpu, more, || self.allowed(gpu, &borrowing.loan().1), &write, &undo)? {
            // The arbiter leaves out the dead.
            self.sweep(gpu);
            let (sequence, loan) = borrowing.loan();
            let lacking =
                borrowing.rows.standing(gpu).zip(more, u64::saturating_add).excess(more, self.allowed(gpu, &loan));
            if lacking != Amounts::default() {
                let shortage = loan.gpus[gpu].shortage.filter(|_| lacking.total > 0 || lacking.fixed > 0);
                return Err(Stop::Waits(Need {
                    ask: Some(Ask { gpu, more, driver_refuses: false }),
                    sequence: Some(sequence),
                    refusal: shortage.map(|shortage| (shortage, loan.answered)),
                }));
            }
        }
        Ok(())
    }
}
