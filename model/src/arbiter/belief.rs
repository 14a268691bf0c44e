//! How far a report is believed. A claim to more than a tenant was ever allowed would take room from the others.

use gpuslice_region::swap::{Amounts, Loan};

use super::pool::{Holding, Load};
use super::tenant::{Part, Tenant};
use super::world::{POLL, World};
use crate::moment::Moment;

impl Tenant {
    /// What it may have by the published loan and its reserve.
    pub(super) fn allowed(&self, part: Part) -> Amounts {
        self.loan.gpus[part.position].allowance.zip(Amounts::all(part.lending.reserve), u64::max)
    }

    /// What it counts as holding.
    pub(super) fn held(&self, part: Part) -> Amounts {
        let mut most = self.ceiling(part).unwrap_or_default().zip(self.allowed(part), u64::max);
        let Some(claim) = self.claim(part) else { return most };
        // The guard cannot tell how much of what it was granted one that must leave still has, and takes its word.
        if self.loan.must_leave {
            most.resident = most.total;
        }
        if self.memory.stays_from.is_some_and(|from| self.read >= from) {
            most.fixed = most.total;
        }
        let held = claim.zip(most, u64::min);
        if part.lending.swaps { Amounts { fixed: held.fixed.min(held.resident), ..held } } else { held }
    }

    /// Memory can become unable to move unasked, as when a copy fails. But a report that is read during a free looks the
    /// same, so it takes a second one. Gives the time from which that counts, while it is awaited.
    pub(super) fn doubt_what_stays(&mut self, now: Moment) -> Option<Moment> {
        let claims_more = |&part: &Part| {
            let most = self.ceiling(part).unwrap_or_default().fixed.max(self.allowed(part).fixed);
            part.lending.swaps && self.claim(part).is_some_and(|claim| claim.fixed.min(self.held(part).resident) > most)
        };
        let from = self.parts.iter().any(claims_more).then(|| self.memory.stays_from.unwrap_or(now + POLL));
        self.memory.stays_from = from;
        from.filter(|&from| self.read < from)
    }

    fn claim(&self, part: Part) -> Option<Amounts> {
        Some(part.sound(self.report.as_ref()?.gpus[part.position].standing))
    }

    fn ceiling(&self, part: Part) -> Option<Amounts> {
        self.memory.ceilings.iter().find(|(position, _)| *position == part.position).map(|&(_, ceiling)| ceiling)
    }
}

impl Part {
    /// Nothing can move in a slice that does not swap.
    pub(super) fn sound(self, amounts: Amounts) -> Amounts {
        if self.lending.swaps { amounts } else { Amounts::all(amounts.total) }
    }
}

/// A tenant that is new to this arbiter may have taken more than its loan shows: before it had to ask, or as an earlier
/// arbiter lowered the loan. That is believed as far as the card has room for it.
pub(super) fn set_first_ceilings(world: &World, tenants: &mut [Tenant]) {
    for index in 0..tenants.len() {
        for at in 0..tenants[index].parts.len() {
            let (tenant, part) = (&tenants[index], tenants[index].parts[at]);
            let Some(claim) = tenant.ceiling(part).is_none().then(|| tenant.claim(part)).flatten() else { continue };
            let mut ceiling = claim.zip(Amounts::all(part.limit.0), u64::min);
            if ceiling.zip(tenant.allowed(part), u64::saturating_sub) != Amounts::default() {
                ceiling = ceiling.zip(room(world, tenants, index, part), u64::min);
            }
            tenants[index].memory.ceilings.push((part.position, ceiling));
        }
    }
}

/// What the others leave to it by their word, within their loans.
fn room(world: &World, tenants: &[Tenant], index: usize, part: Part) -> Amounts {
    let holding = |other: &Tenant| {
        let &its = other.parts.iter().find(|its| its.card == part.card)?;
        let amounts = other.claim(its)?.zip(other.allowed(its), u64::min);
        Some(Holding { reserve: its.reserved, swaps: its.lending.swaps, amounts, processes: 0 })
    };
    let others = tenants.iter().enumerate().filter(|&(other, _)| other != index);
    let others: Load = others.filter_map(|(_, other)| holding(other)).collect();
    let left = |taken| world.cards[part.card].undisturbed.lendable.0.saturating_sub(taken) + part.reserved.0;
    // One that has never had a loan may be on the card by a reserve that has since gone to a new guarantee.
    let has_had_loan = part.lending.swaps && tenants[index].loan != Loan::default();
    let resident = left(if has_had_loan { others.resident } else { others.fixed });
    Amounts { total: left(others.fixed), resident, fixed: resident }
}
