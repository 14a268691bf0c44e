//! What a borrower may have on a card. Pure.
//!
//! Its loan moves faster than the guard looks, and it cannot follow at once, or while it is stopped. So it is held to
//! its own word, and that word to what the arbiter counts it for.

use gpuslice_model::units::Bytes;
use gpuslice_region::swap::{Loan, PROCESS_OVERHEAD, space_overhead};

/// A borrower on one card at one look.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Borrowed {
    /// Its reserve, or its allowance if that is more.
    pub allowance: Bytes,
    /// The most that it is believed to have on the card. Until it has left, that is all that it was granted.
    pub credible: Bytes,
    /// What swapping keeps on the card for it.
    pub overhead: Bytes,
    /// What it says that it has on the card. `None` if that was not read.
    pub resident: Option<Bytes>,
}

impl Borrowed {
    pub fn new(reserve: Bytes, loan: &Loan, position: usize, processes: usize) -> Self {
        let lent = loan.gpus[position].allowance;
        Self {
            allowance: reserve.max(Bytes(lent.resident)),
            credible: reserve.max(Bytes(if loan.must_leave { lent.total } else { lent.resident })),
            overhead: Bytes(PROCESS_OVERHEAD).scaled(processes as u64, 1) + Bytes(space_overhead(loan.space)),
            resident: None,
        }
    }

    /// The driver was asked after the `earlier` look and before this one, so either may be what it saw. With no earlier
    /// word of its own, a borrower may have had anything.
    pub fn since(self, earlier: Option<Self>, seen: Bytes) -> Self {
        let Some(earlier) = earlier.filter(|earlier| earlier.resident.is_some()) else {
            return Self { credible: self.credible.max(seen), resident: self.resident.max(Some(seen)), ..self };
        };
        Self {
            allowance: self.allowance.max(earlier.allowance),
            credible: self.credible.max(earlier.credible),
            overhead: self.overhead.max(earlier.overhead),
            resident: self.resident.max(earlier.resident),
        }
    }
}

#[cfg(test)]
mod tests {
    use gpuslice_region::swap::Amounts;

    use super::*;

    /// Sizes are in GiB. It was granted 16, and has a reserve of 1.
    fn look(allowance: u64, must_leave: bool, resident: u64) -> Borrowed {
        let mut loan = Loan { must_leave, ..Loan::default() };
        loan.gpus[0].allowance = Amounts { total: 16 << 30, resident: allowance << 30, fixed: 0 };
        Borrowed { resident: Some(Bytes::gib(resident)), ..Borrowed::new(Bytes::gib(1), &loan, 0, 1) }
    }

    fn believed(earlier: Option<Borrowed>, now: Borrowed) -> u64 {
        let both = now.since(earlier, Bytes::gib(16));
        both.allowance.max(both.credible.min(both.resident.unwrap())).0 >> 30
    }

    #[test]
    fn one_that_is_leaving_or_stopped_may_have_what_it_says_it_had_before_the_driver_was_asked() {
        assert_eq!(believed(None, look(0, false, 0)), 16);
        assert_eq!(believed(Some(look(0, true, 16)), look(0, true, 16)), 16);
        assert_eq!(believed(Some(look(0, true, 9)), look(0, false, 0)), 9);
    }

    #[test]
    fn one_that_says_it_has_left_or_takes_more_than_is_lent_has_only_its_allowance() {
        assert_eq!(believed(Some(look(0, false, 0)), look(0, false, 0)), 1);
        assert_eq!(believed(Some(look(4, false, 16)), look(4, false, 16)), 4);
    }
}
