//! Which code serves each kind of request, and what the program is told.

use core::ffi::c_int;

use syscalls::Errno;

use super::call::{Call, Stop};
use crate::driver::{Field, Request};

impl Call<'_> {
    pub fn serve(mut self, request: Request) -> Result<c_int, Errno> {
        let outcome = match request {
            Request::Alloc(alloc) => self.alloc(&alloc),
            Request::Free(name) => self.free(name),
            Request::Duplicate { parent, handle, source } => self.duplicate(parent, handle, source),
            Request::Share(name) => self.share(name),
            Request::Export { fd, objects } => self.export(fd, &objects),
            Request::Import { fd, parent, objects } => self.import(fd, parent, &objects),
            Request::Figures { subdevice, totals, free } => self.show_slice(subdevice, |limit, room| {
                let cut = |figure: &Field<u32>, bytes: u64| {
                    figure.set(figure.get().min((bytes >> 10).try_into().unwrap_or(u32::MAX)))
                };
                totals.iter().for_each(|figure| cut(figure, limit));
                free.iter().for_each(|figure| cut(figure, room));
            }),
            Request::HeapFigures { device, total, free } => self.show_slice(device, |limit, room| {
                total.set(total.get().min(limit));
                free.set(free.get().min(room));
            }),
            Request::Schedule(group) => self.send().map(|()| self.gate.scheduled(self.account, group)),
            Request::TimeSlice(group) => self.send().and_then(|()| self.restore_time_slice(group)),
            Request::Other => self.send(),
        };
        match outcome {
            Err(Stop::Failed(errno)) => return Err(errno),
            Err(Stop::Refused(status)) => self.status.set(status),
            Err(Stop::Declined) | Ok(()) => {}
        }
        Ok(0)
    }
}
