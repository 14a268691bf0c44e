//! Swap space. It is counted at the grant, and allocated when the tenant wants it.

use std::time::Duration;

use gpuslice_region::swap::CHUNK;

use super::decision::Space;
use super::pool::Holding;
use super::round::Round;

/// A program that frees and allocates in a loop keeps its space.
const KEPT_UNWANTED: Duration = Duration::from_secs(1);

/// What a slice counts against `[swap] max`, from its holdings on all its cards. Blocks leave whole and in any order,
/// so once it borrows anything, any of its memory may have to.
pub fn space_counted(holdings: impl IntoIterator<Item = Holding>) -> u64 {
    let (mut borrows, mut bytes) = (false, 0);
    for holding in holdings.into_iter().filter(|holding| holding.swaps) {
        let total = holding.amounts.total.max(holding.reserve.0);
        borrows |= total > holding.reserve.0;
        if total > 0 {
            bytes += (total / CHUNK + holding.processes.clamp(1, 1 + total / CHUNK)) * CHUNK;
        }
    }
    if borrows { bytes } else { 0 }
}

impl Round<'_> {
    fn space_promised(&self, tenant: usize) -> u64 {
        space_counted(self.seats_of(tenant).iter().map(|seat| seat.holding_for_space(seat.cover())))
    }

    pub(super) fn space_of(&self, tenant: usize) -> u64 {
        self.space_promised(tenant).max(self.tenants[tenant].allocated)
    }

    pub(super) fn all_space_counted(&self) -> u64 {
        (0..self.tenants.len()).map(|tenant| self.space_of(tenant)).sum()
    }

    fn space_wanted(&self, tenant: usize) -> u64 {
        let tenant = &self.tenants[tenant];
        tenant.report.as_ref().map_or(tenant.allocated, |report| report.space_wanted.next_multiple_of(CHUNK))
    }

    pub(super) fn is_giving_back_space(&self, tenant: usize) -> bool {
        self.tenants[tenant].allocated > self.space_promised(tenant).max(self.space_wanted(tenant))
    }

    pub(super) fn plan_space(&mut self) {
        let (most, now) = (self.world.swap_space.0, self.world.now);
        let unallocated = most.saturating_sub(self.tenants.iter().map(|tenant| tenant.allocated).sum());
        for index in 0..self.tenants.len() {
            let (allocated, wanted) = (self.tenants[index].allocated, self.space_wanted(index));
            let spares = &mut self.tenants[index].memory.spares_space;
            *spares = (wanted < allocated).then(|| spares.unwrap_or(now));
            let bytes = if let Some(since) = *spares {
                self.look_again(since + KEPT_UNWANTED);
                let is_due = now >= since + KEPT_UNWANTED || self.tenants[index].loan.space < allocated;
                if is_due { wanted } else { allocated.min(self.space_promised(index).max(wanted)) }
            } else if wanted > allocated {
                // A suspended slice moves its reserve too, into what is promised to nobody.
                let is_suspended = self.tenants[index].is_suspended;
                let unpromised = if is_suspended { most.saturating_sub(self.all_space_counted()) } else { 0 };
                wanted.min(self.space_of(index) + unpromised).min(allocated + unallocated) / CHUNK * CHUNK
            } else {
                allocated
            };
            self.outcomes[index].space = bytes.min(self.tenants[index].cut_to.unwrap_or(allocated));
            if bytes != allocated {
                let is_urgent = self.tenants[index].is_suspended || self.is_leaving(index);
                self.decision.space.push((index, Space { bytes, is_urgent }));
            }
        }
        self.decision.space.sort_by_key(|(_, space)| !space.is_urgent);
    }
}
