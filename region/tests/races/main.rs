//! The ledger's protocol and the policy's publication, in every interleaving.

mod explorer;
mod ledger;
mod policy;
mod tenant;
