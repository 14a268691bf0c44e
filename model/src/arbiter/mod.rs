//! The arbiter's decisions: who may hold how much of a card's unreserved memory, and of the swap space.
//!
//! [`decide`] tells the whole way. Its caller publishes the loans, reads again each tenant whose loan it has lowered
//! and each that is named, and calls it again until it asks for nothing. Room that one call takes away is only given
//! out by the next, which has seen that the tenant did not use it meanwhile.

mod belief;
mod cards;
mod decision;
mod following;
mod grants;
mod news;
mod order;
mod pool;
mod room;
mod round;
mod space;
mod steps;
mod tenant;
#[cfg(test)]
mod tests;
mod turns;
mod world;

pub use cards::{Card, Cards};
pub use decision::{Awaited, Decision, News, Space};
pub use pool::{Holding, Pool};
pub use space::space_counted;
pub use tenant::{Memory, Part, Tenant, lowers};
pub use world::World;

use round::Round;

/// Of the tenants it changes only their [`Memory`].
pub fn decide(world: &World, tenants: &mut [Tenant]) -> Decision {
    let mut round = Round::new(world, tenants);
    round.keep_promises();
    round.answer_asks();
    round.follow_tenants();
    round.clear_guarantees();
    round.serve_waiters();
    round.lend_ahead();
    round.plan_space();
    round.gather_news();
    round.finish()
}
