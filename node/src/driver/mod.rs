//! NVIDIA's driver on the host: its files, its device nodes, and what it says of the cards.

mod cuda;
pub mod files;
mod inventory;
pub mod nodes;
mod nvml;
mod outside;
mod query;
pub mod survey;

pub use inventory::{CHECKED_BRANCHES, Card, Inventory};
pub use nvml::Nvml;
pub(crate) use query::check_lock;
pub use survey::Survey;
