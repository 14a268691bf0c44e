//! Which code serves each kind of request, and what the program is told.

use core::ffi::c_int;

use syscalls::Errno;

use super::handler::{CallError, Handler};
use crate::driver::{DriverCall, Field};

impl Handler<'_> {
    pub fn serve(mut self, call: DriverCall) -> Result<c_int, Errno> {
        let outcome = match call {
            DriverCall::Alloc(alloc) => self.alloc(&alloc),
            DriverCall::Free(id) => self.free(id),
            DriverCall::Duplicate { parent, handle, source } => self.duplicate(parent, handle, source),
            DriverCall::Share(id) => self.share(id),
            DriverCall::Export { fd, objects } => self.export(fd, &objects),
            DriverCall::Import { fd, parent, objects } => self.import(fd, parent, &objects),
            DriverCall::MemoryInfo { subdevice, totals, free } => self.show_slice(subdevice, |limit, room| {
                let cut = |figure: &Field<u32>, bytes: u64| {
                    figure.set(figure.get().min((bytes >> 10).try_into().unwrap_or(u32::MAX)))
                };
                totals.iter().for_each(|figure| cut(figure, limit));
                free.iter().for_each(|figure| cut(figure, room));
            }),
            DriverCall::HeapInfo { device, total, free } => self.show_slice(device, |limit, room| {
                total.set(total.get().min(limit));
                free.set(free.get().min(room));
            }),
            DriverCall::Schedule(group) => self.send().map(|()| self.gate.scheduled(self.account, group)),
            DriverCall::TimeSlice(group) => self.send().and_then(|()| self.restore_time_slice(group)),
            DriverCall::Other => self.send(),
        };
        match outcome {
            Err(CallError::Failed(errno)) => return Err(errno),
            Err(CallError::Refused(status)) => self.status.set(status),
            Err(CallError::Declined) | Ok(()) => {}
        }
        Ok(0)
    }
}
