//! The arbiter's decisions: who may hold how much of a card's unreserved memory.

mod pool;

pub use pool::{Holding, Pool};
