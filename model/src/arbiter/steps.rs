//! Slack: what is lent ahead of need, so that most allocations ask nobody. It only comes out of what is free.

use std::time::Duration;

use gpuslice_region::swap::{Amounts, GpuLoan};

use super::round::{Round, Seat};

/// The least step. It holds a context, and the part of one that cannot move.
const FIRST_STEP: Amounts = Amounts { total: 1 << 30, resident: 1 << 30, fixed: 64 << 20 };
/// For this long a new tenant is offered its first step.
const WELCOME: Duration = Duration::from_secs(1);

impl Round<'_> {
    pub(super) fn lend_ahead(&mut self) {
        let (now, mut counted) = (self.world.now, None);
        for index in 0..self.tenants.len() {
            let tenant = &mut self.tenants[index];
            tenant.memory.has_had_loan |= tenant.loan.gpus.iter().any(|gpu| *gpu != GpuLoan::default());
            let is_new = now < *tenant.memory.first_seen.get_or_insert(now) + WELCOME && !tenant.memory.has_had_loan;
            if tenant.is_suspended || !(is_new || self.outcomes[index].is_granted) {
                continue;
            }
            for seat in self.outcomes[index].seats.clone() {
                if !self.is_contested[self.seats[seat].part.card] && !self.seats[seat].is_leaving() {
                    self.step(seat, counted.get_or_insert_with(|| self.all_space_counted()));
                }
            }
        }
    }

    /// A step doubles what the seat has, or gives it its part of what is free if that is more.
    fn step(&mut self, index: usize, counted: &mut u64) {
        let (seat, bounds) = (self.seats[index], self.bounds(index, *counted));
        let Seat { part, allowance, wanted, .. } = seat;
        let goal = wanted.zip(FIRST_STEP, |has, least| (has + has.max(least)).min(part.limit.0));
        let stay = |total| Amounts { total, resident: 0, fixed: if part.lending.swaps { 0 } else { total } };
        let most =
            self.most(&bounds, allowance.total, self.world.cards[part.card].pool.lendable.0 + part.reserved.0, stay);
        let own_part = (most - allowance.total) / self.by_card[part.card].len().max(2) as u64;
        let total = share(allowance.total, goal.total, most).max(part.limit.0.min(allowance.total + own_part));
        self.grant(index, stay(total), counted);

        let (with_fixed, goal) = (|fixed| Amounts { total, resident: 0, fixed }, goal.fixed.min(total));
        let fixed = share(allowance.fixed, goal, self.most(&bounds, allowance.fixed, goal, with_fixed));
        self.grant(index, with_fixed(fixed), counted);

        let most = total.saturating_sub(self.excess(index, total, |other| other.cover().resident));
        self.seats[index].allowance.resident = share(allowance.resident, total, most);
    }
}

/// The goal, or else half of what is left, so that the next to ask finds something.
fn share(has: u64, goal: u64, most: u64) -> u64 {
    has.max(if most >= goal { goal } else { has.midpoint(most) })
}
