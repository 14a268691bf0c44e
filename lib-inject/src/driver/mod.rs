//! The kernel driver's interface: the requests that the program sends, and the few that the limiter sends itself.

pub mod abi;
mod controls;
#[allow(unsafe_code)]
mod raw;
mod request;

use core::ffi::CStr;

pub use controls::{Failure, Link, SampleLayout, UtilisationSample};
pub use raw::{Field, Ioctl, Kernel};
pub use request::{Alloc, Made, Request, VideoMemory};

pub const CONTROL_NODE: &CStr = c"/dev/nvidiactl";

/// The driver's name for an object: a handle, which means something only within its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub client: u32,
    pub handle: u32,
}

impl Name {
    /// Another object of the same client.
    pub fn sibling(self, handle: u32) -> Self {
        Self { handle, ..self }
    }

    /// A client is the root of its own tree.
    pub fn is_client(self) -> bool {
        self.client == self.handle
    }
}

impl From<Name> for u64 {
    fn from(name: Name) -> Self {
        Self::from(name.client) << 32 | Self::from(name.handle)
    }
}
