//! The protocols of the ledger and of swap, and the policy's publication, in every interleaving.

mod explorer;
mod ledger;
mod policy;
mod swap;
mod tenant;
