//! The requests by which the program and the card come to see the same pages.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;

use crate::abi::{AllocMemory, MapMemory, Status, class, status};
use crate::host_memory::{Pinned, Window};
use crate::objects::{Kind, Objects};
use crate::sys;

impl Objects {
    /// Video memory can be mapped once, from its start. What the CPU sees there is apart from what copies see.
    pub fn map_for_cpu(&mut self, request: &MapMemory) -> Result<(), Status> {
        let card = self.card_of(request.client, request.device)?;
        sys::device_number(request.fd).filter(|_| request.offset == 0).ok_or(status::INVALID_ARGUMENT)?;
        let window = || Window::behind(request.fd, request.length).map_err(|_| status::INSUFFICIENT_RESOURCES);
        match &self.get(request.client, request.memory)?.kind {
            Kind::Usermode => self.copy_engine.doorbells.push((card.index, window()?)),
            Kind::Memory(memory) if request.length <= memory.bytes => {
                memory.window.set(window()?).map_err(|_| status::NOT_SUPPORTED)?;
            }
            _ => return Err(status::INVALID_ARGUMENT),
        }
        Ok(())
    }

    pub fn pin(&mut self, node: RawFd, request: &mut AllocMemory) -> Result<(), Status> {
        if !self.registered_nodes.contains(&node) {
            return Err(status::INVALID_CLIENT);
        }
        if request.class != class::PINNED_MEMORY {
            return Err(status::NOT_SUPPORTED);
        }
        let place = self.place(request.client, request.parent, request.handle)?;
        let length = request.limit.checked_add(1).ok_or(status::INVALID_ARGUMENT)?;
        let pinned = Pinned::new(request.address, length).map_err(|_| status::INVALID_ADDRESS)?;
        request.handle = self.add(place, Kind::Pinned(Arc::new(pinned)));
        Ok(())
    }
}
