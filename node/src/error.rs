//! The one error type of the host's crates. Its text is the message that a user reads.

#![forbid(unsafe_code)]

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request cannot be granted on this host, however long it waits.
    #[error("{0}")]
    Refused(String),
    /// The request would fit once other slices end.
    #[error("{0}")]
    NoRoom(String),
    /// A lock is stuck, or the driver does not answer. That may pass by itself.
    #[error("{0}")]
    Unavailable(String),
    /// The host is at fault: its config, its driver or a system call.
    #[error("{0}")]
    Host(String),
}

/// Turns a lower error into [`Error::Host`], saying what was being done and to which path.
pub trait Context<T> {
    fn context<S: Display>(self, what: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context<S: Display>(self, what: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::Host(format!("{}: {cause}", what())))
    }
}
