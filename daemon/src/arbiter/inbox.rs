//! All that wakes the arbiter: inotify, and the word of its other threads.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use gpuslice_host::clock;
use gpuslice_model::moment::Moment;
use gpuslice_model::units::{Bytes, Uuid};
use gpuslice_model::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

const LIMITS: &str = "raise the sysctls fs.inotify.max_user_instances and max_user_watches";

pub enum Message {
    /// What programs outside any slice held on each card, when the driver was asked.
    Measured { outsiders: BTreeMap<Uuid, Bytes>, asked: Moment },
    /// A change of swap space has ended, and the file has so much.
    Space { job: u64, bytes: u64, outcome: Result<()> },
}

pub struct Inbox {
    inotify: Inotify,
    messages: Receiver<Message>,
    pub address: Address,
}

#[derive(Clone)]
pub struct Address {
    messages: Sender<Message>,
    wake: Arc<OwnedFd>,
}

impl Address {
    pub fn send(&self, message: Message) {
        let _ = self.messages.send(message);
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

impl Inbox {
    pub fn open() -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK);
        let inotify =
            inotify.context(|| "the arbiter cannot start inotify").map_err(|error| error.with_cure(LIMITS))?;
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).context(|| "cannot make an eventfd")?;
        let (sender, messages) = mpsc::channel();
        Ok(Self { inotify, messages, address: Address { messages: sender, wake: wake.into() } })
    }

    /// `None` if there is no such file.
    pub fn watch(&self, path: &Path, events: AddWatchFlags) -> Result<Option<WatchDescriptor>> {
        match self.inotify.add_watch(path, events) {
            Err(nix::Error::ENOENT) => Ok(None),
            watch => {
                let watch = watch.context(|| format!("the arbiter cannot watch {}", path.display()));
                watch.map(Some).map_err(|error| error.with_cure(LIMITS))
            }
        }
    }

    pub fn unwatch(&self, watch: WatchDescriptor) {
        let _ = self.inotify.rm_watch(watch);
    }

    /// Sleeps until then, or says that something has come.
    pub fn wait(&self, until: Moment) -> bool {
        let mut files = [PollFd::new(&self.inotify, PollFlags::IN), PollFd::new(&self.address.wake, PollFlags::IN)];
        poll(&mut files, Timespec::try_from(clock::until(until)).ok().as_ref()) != Ok(0)
    }

    /// All that was there at the call. A tenant that rings without pause cannot keep the caller here.
    pub fn events(&self) -> Vec<InotifyEvent> {
        /// What one `read_events` takes at the least, unless that empties the queue.
        const BYTES_AT_ONCE: u64 = 2048;
        let reads = rustix::io::ioctl_fionread(&self.inotify).unwrap_or(0).div_ceil(BYTES_AT_ONCE);
        (0..reads).map_while(|_| self.inotify.read_events().ok()).flatten().collect()
    }

    pub fn messages(&self) -> Vec<Message> {
        let _ = rustix::io::read(&self.address.wake, &mut [0; 8]);
        self.messages.try_iter().collect()
    }
}
