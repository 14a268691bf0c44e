//! What the slices that ask the arbiter have on one card, and whether a reservation leaves them enough.

use std::collections::BTreeMap;

use crate::arbiter::{Holding, Pool};
use crate::units::Bytes;

#[derive(Debug, Clone, Default)]
pub struct Lent {
    /// By the slice's key.
    pub holdings: BTreeMap<String, Holding>,
    /// What is on the card, and in no reserve and none of those holdings.
    pub outsiders: Bytes,
}

impl Lent {
    /// What borrowers have been granted above their reserves, on the card or not.
    pub(super) fn borrowed(&self) -> Bytes {
        let borrowers = self.holdings.values().filter(|holding| holding.swaps);
        borrowers.map(|holding| Bytes(holding.amounts.total) - holding.reserve).sum()
    }

    /// Whether they could all still run in `pool`, where the slice with this key has reserved so much more.
    pub(super) fn can_all_run(&self, pool: Pool, key: Option<&str>, more: Bytes) -> bool {
        let grown = |(its, holding): (&String, &Holding)| Holding {
            reserve: holding.reserve + if Some(its.as_str()) == key { more } else { Bytes(0) },
            ..*holding
        };
        // What a slice with no `memory` holds counts as taken already.
        self.holdings.values().all(|holding| !holding.swaps) || pool.can_all_run(self.holdings.iter().map(grown))
    }
}
