//! The bytes that host and container share: the policy and the ledger.
