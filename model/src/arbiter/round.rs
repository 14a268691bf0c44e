//! One decision in the making: what each tenant is believed to hold, and what it is about to be allowed.

use std::ops::Range;

use gpuslice_region::swap::{Amounts, GpuLoan, Loan, Shortage};

use super::belief::set_first_ceilings;
use super::decision::Decision;
use super::pool::{Holding, Load, Pool};
use super::tenant::{Part, Tenant};
use super::world::{POLL, World};
use crate::moment::Moment;
use crate::units::Bytes;

/// A tenant on one card.
#[derive(Debug, Clone, Copy)]
pub(super) struct Seat {
    pub tenant: usize,
    pub part: Part,
    pub processes: u64,
    /// Its report, as far as that can be true.
    pub held: Amounts,
    /// At least what it holds.
    pub wanted: Amounts,
    /// What it may have by the published loan and its reserve.
    pub before: Amounts,
    /// The same, by the loan in the making.
    pub allowance: Amounts,
    pub shortage: Option<Shortage>,
}

impl Seat {
    pub fn reserve(&self) -> u64 {
        self.part.lending.reserve
    }

    /// The most that it can have at any moment until the next decision.
    pub fn cover(&self) -> Amounts {
        self.before.zip(self.held, u64::max).zip(self.allowance, u64::max)
    }

    pub fn holding(&self, amounts: Amounts) -> Holding {
        Holding { reserve: self.part.reserved, swaps: self.part.lending.swaps, amounts, processes: self.processes }
    }

    /// An update that raises the reserve may yet fail, so swap space is counted by the old one.
    pub fn holding_for_space(&self, amounts: Amounts) -> Holding {
        Holding { reserve: Bytes(self.reserve()), ..self.holding(amounts) }
    }

    /// What it is never told to leave.
    pub fn floor(&self) -> u64 {
        self.held.fixed.max(self.part.reserved.0)
    }

    /// The room that it must have to go on, if it waits.
    pub fn need(&self) -> u64 {
        self.wanted.resident.min(self.allowance.total)
    }

    /// One that keeps within its reserve need not prepare to leave.
    pub fn may_be_moved(&self) -> bool {
        self.part.lending.swaps && self.wanted.total.max(self.allowance.resident) > self.reserve()
    }

    pub fn is_leaving(&self) -> bool {
        self.held.resident > self.allowance.resident
    }
}

/// What one decision has settled for a tenant.
#[derive(Debug, Clone, Default)]
pub(super) struct Outcome {
    pub seats: Range<usize>,
    /// It has asked for memory, and is neither granted nor refused it yet.
    pub is_pending: bool,
    pub is_evicted: bool,
    /// Room is being made for it, and none is taken from it.
    pub is_served: bool,
    /// It has just been given what it asked for, so it may well ask for more.
    pub is_granted: bool,
    pub is_reread: bool,
    pub space: u64,
}

pub(super) struct Round<'a> {
    pub world: &'a World,
    pub tenants: &'a mut [Tenant],
    pub seats: Vec<Seat>,
    /// The seats of each card.
    pub by_card: Vec<Vec<usize>>,
    /// By tenant.
    pub outcomes: Vec<Outcome>,
    /// By card: somebody waits for what it has, so none of that is lent ahead of need.
    pub is_contested: Vec<bool>,
    pub decision: Decision,
}

impl<'a> Round<'a> {
    pub fn new(world: &'a World, tenants: &'a mut [Tenant]) -> Self {
        let (mut seats, mut by_card) = (Vec::with_capacity(tenants.len()), vec![Vec::new(); world.cards.len()]);
        let mut outcomes = Vec::with_capacity(tenants.len());
        let mut doubts = Vec::new();
        set_first_ceilings(world, tenants);
        for (index, tenant) in tenants.iter_mut().enumerate() {
            let first = seats.len();
            doubts.extend(tenant.doubt_what_stays(world.now).map(|until| (index, until)));
            for &part in &tenant.parts {
                by_card[part.card].push(seats.len());
                seats.push(seat(index, tenant, part));
            }
            tenant.memory.ceilings.clear();
            tenant.memory.ceilings.extend(seats[first..].iter().map(|seat| (seat.part.position, seat.cover())));
            outcomes.push(Outcome { seats: first..seats.len(), ..Outcome::default() });
        }
        let is_contested = vec![false; world.cards.len()];
        let mut round = Self { world, tenants, seats, by_card, outcomes, is_contested, decision: Decision::default() };
        for (index, until) in doubts {
            round.outcomes[index].is_reread = world.now >= until;
            round.look_again(until);
        }
        round
    }

    pub fn seats_of(&self, tenant: usize) -> &[Seat] {
        &self.seats[self.outcomes[tenant].seats.clone()]
    }

    pub fn seats_on(&self, card: usize) -> impl Iterator<Item = &Seat> {
        self.by_card[card].iter().map(|&seat| &self.seats[seat])
    }

    /// The card's load if each seat had what `amounts` gives. One that gives `None` is left out.
    pub fn load(&self, card: usize, amounts: impl Fn(&Seat) -> Option<Amounts>) -> Load {
        self.seats_on(card).filter_map(|seat| Some(seat.holding(amounts(seat)?))).collect()
    }

    /// Has those of these tenants read again whose reports are from before `since`. Says whether there are none.
    pub fn are_fresh(&mut self, tenants: Vec<usize>, since: Moment) -> bool {
        let since = since.max(self.world.now - POLL).min(self.world.now);
        let stale = tenants.into_iter().filter(|&tenant| self.tenants[tenant].read < since);
        stale.map(|tenant| self.outcomes[tenant].is_reread = true).count() == 0
    }

    /// Whether the card may have less to lend than it seems to.
    pub fn is_unsure(&self, card: usize) -> bool {
        self.world.now < self.world.cards[card].unsure_until
    }

    pub fn look_again(&mut self, at: Moment) {
        if at > self.world.now {
            self.decision.next = Some(self.decision.next.map_or(at, |next| next.min(at)));
        }
    }

    pub fn finish(mut self) -> Decision {
        let is_crowded: Vec<bool> = (0..self.by_card.len()).map(|card| self.is_crowded(card)).collect();
        for (index, (tenant, outcome)) in self.tenants.iter().zip(&self.outcomes).enumerate() {
            let (old, seats) = (&tenant.loan, &self.seats[outcome.seats.clone()]);
            let mut loan = Loan {
                answered: tenant.asks().unwrap_or(old.answered),
                space: outcome.space,
                must_leave: outcome.is_evicted || seats.iter().any(Seat::is_leaving),
                suspended: tenant.is_suspended,
                crowded: seats.iter().any(|seat| seat.may_be_moved() && is_crowded[seat.part.card]),
                ..Loan::default()
            };
            for seat in seats {
                // The reserve alone is no loan, and must not outlast an update that lowers it.
                let allowance = seat.allowance.zip(
                    Amounts::all(seat.reserve()),
                    |own, reserve| {
                        if own > reserve { own } else { 0 }
                    },
                );
                loan.gpus[seat.part.position] = GpuLoan { allowance, shortage: seat.shortage };
            }
            if loan != *old {
                self.decision.loans.push((index, loan));
            }
            if outcome.is_reread {
                self.decision.reread.push(index);
            }
        }
        self.decision
    }

    /// Whether the card's tenants do not fit together. It stays so until they leave a tenth free, lest it flicker.
    fn is_crowded(&self, card: usize) -> bool {
        let was = self.seats_on(card).any(|seat| self.tenants[seat.tenant].loan.crowded);
        let whole = |seat: &Seat| seat.wanted.total.min(seat.allowance.total);
        let load = self.load(card, |seat| Some(Amounts { fixed: seat.held.fixed, ..Amounts::all(whole(seat)) }));
        let pool = self.world.cards[card].pool;
        let lendable = if was && load.holders > 1 { pool.lendable.scaled(9, 10) } else { pool.lendable };
        Pool { lendable, ..pool }.overfilled(load) > 0
    }
}

fn seat(index: usize, tenant: &Tenant, part: Part) -> Seat {
    let (before, held) = (tenant.allowed(part), tenant.held(part));
    let report = tenant.report.as_ref().map(|report| report.gpus[part.position]);
    let asked = report.filter(|_| tenant.is_waiting());
    let asked = asked.map(|report| part.sound(report.wanted).zip(Amounts::all(part.limit.0), u64::min));
    let shortage = tenant.loan.gpus[part.position].shortage;

    // What it took before it saw a lower loan, or before it had to ask, stays its own unless it was told to leave.
    let mut allowance = before.zip(held, u64::max);
    if part.lending.swaps && (tenant.is_suspended || tenant.loan.must_leave) {
        let kept = if tenant.is_suspended { part.lending.reserve } else { before.resident };
        allowance.resident = kept.max(held.fixed);
    }
    Seat {
        tenant: index,
        part,
        processes: report.map_or(0, |report| report.processes),
        held,
        wanted: asked.map_or(held, |asked| asked.zip(held, u64::max)),
        before,
        allowance,
        shortage: shortage.filter(|_| tenant.asks().is_none_or(|asks| asks == tenant.loan.answered)),
    }
}
