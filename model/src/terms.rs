//! What a host's config says of every request.

use crate::Result;
use crate::cards::Inventory;
use crate::request::Request;
use crate::rules::Rules;
use crate::settings::Settings;

#[derive(Debug, Clone, Default)]
pub struct Terms {
    pub placement: Rules,
    /// Fills in the keys that a request leaves out.
    pub default_request: Request,
    pub max_request: Request,
    /// What a new slice keeps.
    pub settings: Settings,
}

impl Terms {
    /// Refuses a driver outside the checked branches, unless the config allows it.
    pub fn check_driver(&self, inventory: &Inventory) -> Result<()> {
        if self.settings.allow_unchecked_driver { Ok(()) } else { inventory.check_driver() }
    }

    /// Whether a container that is granted a GPU needs a slice even if it asks for none.
    pub fn bind_every_gpu(&self) -> bool {
        self.default_request.asks() || self.max_request.asks()
    }
}
