//! One context's channels, and the controls on them.

use alloc::vec::Vec;

use gpuslice_region::DEFAULT_TIME_SLICE_US;
use syscalls::Errno;

use crate::account::Account;
use crate::driver::{ControlError, Link, ObjectId, abi};

/// How long a context may take to be set up if the program never says that it is.
const SETUP_NS: u64 = 1_000_000_000;

/// Where a context lives.
#[derive(Clone, Copy)]
pub struct CardHandle {
    pub gpu: usize,
    pub link: Link,
    /// The card's controls go through a subdevice of the context's own client.
    pub subdevice: Option<ObjectId>,
}

impl CardHandle {
    pub fn subdevice(self) -> Result<ObjectId, ControlError> {
        self.subdevice.ok_or(ControlError::Status(abi::NOT_SUPPORTED))
    }

    /// Tries the gate on no channel. Any answer but a denial means that the control is there.
    pub fn try_gate(self) -> Result<(), ControlError> {
        match self.link.set_gate(self.subdevice()?, &[], false) {
            Err(ControlError::Status(status)) if !matches!(status, abi::NO_PERMISSION | abi::NOT_SUPPORTED) => Ok(()),
            outcome => outcome,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Channels {
    Open,
    Closed,
    /// A control has failed, perhaps halfway.
    Unsure,
}

pub struct Context {
    pub group: ObjectId,
    pub card: CardHandle,
    pub channels: Vec<u32>,
    /// Channels that are not yet set up. `None` unless the program schedules them one by one, as graphics do.
    unscheduled: Option<Vec<u32>>,
    /// The gate leaves it alone before this monotonic time: opening would start channels that are not set up.
    pub ready_at: u64,
    pub state: Channels,
    /// Swapping has closed it, and only swapping opens it again.
    pub is_held: bool,
    /// When one of the program's calls opened it, until the gate's thread has counted that.
    pub forced_open_at: Option<u64>,
    /// The time slice that the limiter has set.
    pub time_slice: Option<u32>,
}

impl Context {
    pub fn new(group: ObjectId, card: CardHandle, now: u64) -> Self {
        let (channels, unscheduled, is_held, forced_open_at, time_slice) = Default::default();
        let (ready_at, state) = (now + SETUP_NS, Channels::Open);
        Self { group, card, channels, unscheduled, ready_at, state, is_held, forced_open_at, time_slice }
    }

    pub fn has(&self, id: ObjectId) -> bool {
        let mut channels = self.channels.iter().chain(self.unscheduled.iter().flatten());
        id == self.group || id.client == self.group.client && channels.any(|&channel| channel == id.handle)
    }

    pub fn add_channel(&mut self, channel: u32) {
        self.unscheduled.as_mut().unwrap_or(&mut self.channels).push(channel);
    }

    pub fn remove_channels(&mut self, ids: &[ObjectId]) {
        for channels in self.unscheduled.iter_mut().chain([&mut self.channels]) {
            channels.retain(|&channel| !ids.contains(&self.group.sibling(channel)));
        }
    }

    /// The program has let the group run, or one of its channels.
    pub fn scheduled(&mut self, id: ObjectId) {
        self.ready_at = 0;
        if id == self.group {
            self.channels.extend(self.unscheduled.take().into_iter().flatten());
        } else {
            let unscheduled = self.unscheduled.get_or_insert_default();
            self.channels.extend(unscheduled.extract_if(.., |channel| *channel == id.handle));
        }
    }

    /// A closing that fails may have closed some channels, so it is undone.
    pub fn close(&mut self) -> Result<(), ControlError> {
        if self.state == Channels::Closed {
            return Ok(());
        }
        self.state = Channels::Unsure;
        self.set_gate(abi::gate::MAX_ENTRIES, true).inspect_err(|_| {
            // The closing's failure is the one to report. If this fails too, the next step tries again.
            let _ = self.open();
        })?;
        self.state = Channels::Closed;
        Ok(())
    }

    /// If the driver will not open all channels at once, each is tried by itself: one bad channel must not keep the
    /// rest closed.
    pub fn open(&mut self) -> Result<(), ControlError> {
        if self.state != Channels::Open {
            self.state = Channels::Unsure;
            self.set_gate(abi::gate::MAX_ENTRIES, false).or_else(|_| self.set_gate(1, false))?;
            self.state = Channels::Open;
        }
        Ok(())
    }

    /// Closes the channels, and says whether any has work left. In doubt, yes.
    pub fn wants_card(&mut self, account: &Account) -> bool {
        let (ledger, gpu) = (&account.region.ledger, self.card.gpu);
        if self.close().is_err() {
            return true;
        }
        for index in 0..self.channels.len() {
            let Ok(state) = self.card.link.channel_state(self.group.sibling(self.channels[index])) else {
                return true;
            };
            if state != 0 {
                if state & abi::channel_state::PENDING != 0 {
                    ledger.note_pending_work(gpu);
                }
                // Each question takes 0.1 ms, and this channel is likely to have work next time too.
                self.channels.swap(0, index);
                return true;
            }
        }
        !self.channels.is_empty() && !ledger.shows_pending_work(gpu)
    }

    pub fn set_time_slice(&mut self, us: Option<u32>) -> Result<(), ControlError> {
        if self.time_slice != us {
            self.card.link.set_time_slice(self.group, us.unwrap_or(DEFAULT_TIME_SLICE_US))?;
            self.time_slice = us;
        }
        Ok(())
    }

    fn set_gate(&mut self, at_once: usize, close: bool) -> Result<(), ControlError> {
        let subdevice = self.card.subdevice()?;
        let mut outcome = Ok(());
        for channels in self.channels.chunks(at_once) {
            outcome = outcome.and(self.card.link.set_gate(subdevice, channels, close));
        }
        // The program has closed the driver's descriptor, and with it the channels are gone.
        if matches!(outcome, Err(ControlError::Syscall(Errno::EBADF | Errno::ENOTTY))) {
            self.channels.clear();
            return Ok(());
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Kernel;
    use crate::sys::Fd;

    const GROUP: ObjectId = ObjectId { client: 1, handle: 2 };

    fn with_one_channel() -> Context {
        let link = Link { kernel: Kernel(|_, _, _| Ok(0)), fd: Fd(-1) };
        let mut context = Context::new(GROUP, CardHandle { gpu: 0, link, subdevice: None }, 5);
        context.add_channel(10);
        context
    }

    #[test]
    fn channels_that_are_scheduled_one_by_one_are_each_gated_from_then_on() {
        let mut context = with_one_channel();
        context.scheduled(GROUP.sibling(10));
        context.add_channel(11);
        assert_eq!((context.ready_at, &context.channels[..]), (0, &[10][..]));
        assert!(context.has(GROUP.sibling(11)));
        context.scheduled(GROUP.sibling(11));
        assert_eq!(context.channels, [10, 11]);
    }

    #[test]
    fn scheduling_the_group_gates_all_its_channels_and_those_to_come() {
        let mut context = with_one_channel();
        context.scheduled(GROUP.sibling(10));
        context.add_channel(11);
        context.scheduled(GROUP);
        context.add_channel(12);
        assert_eq!(context.channels, [10, 11, 12]);
    }
}
