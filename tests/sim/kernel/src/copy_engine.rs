//! The copy engine, for channels that are fed as a real card's are: by GPFIFO entries, a put counter and the doorbell.
//!
//! libcuda's own channels are not. So the thread that watches the doorbell starts only when somebody asks for a
//! channel's token. The engine copies whole pages between the card and pinned memory, and takes no time.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Thread};
use std::time::Duration;

use crate::abi::{DOORBELL, Handle, Status, status};
use crate::addresses::Target;
use crate::contents::PAGE_BYTES;
use crate::entry::Kernel;
use crate::host_memory::Window;
use crate::machine::{Card, quirk};
use crate::objects::{Kind, Objects};
use crate::steps::Step;
use crate::{PAGE, sys};

/// The pause between looks at the doorbell doubles from one to the other while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

mod method {
    pub const SET_OBJECT: u32 = 0;
    pub const SEMAPHORE: u32 = 0x240;
    pub const SEMAPHORE_PAYLOAD: u32 = 0x248;
    pub const LAUNCH: u32 = 0x300;
    pub const SOURCE: u32 = 0x400;
    pub const DESTINATION: u32 = 0x408;
    pub const LENGTH: u32 = 0x418;
}
const INCREMENTING: u32 = 1;
const LAUNCH_TRANSFER: u32 = 3;
const LAUNCH_RELEASE: u32 = 1 << 3;
const LAUNCH_PITCH_LAYOUTS: u32 = 3 << 7;

type Fault = String;

#[derive(Default)]
pub(crate) struct CopyEngine {
    /// The client and handle of each channel, by its token less one.
    channels: Vec<(Handle, Handle)>,
    /// With the index of each one's card.
    pub doorbells: Vec<(usize, Window)>,
    thread: Option<Thread>,
}

impl CopyEngine {
    /// A copy is likely to follow.
    pub fn stir(&self) {
        self.thread.iter().for_each(Thread::unpark);
    }

    /// The cards whose doorbell has been rung with a channel's token.
    fn take_rings(&self) -> Vec<usize> {
        let is_token = |token: u32| (1..=self.channels.len()).contains(&(token as usize));
        let was_rung = |window: &Window| window.word(DOORBELL).is_some_and(|word| is_token(word.swap(0, SeqCst)));
        self.doorbells.iter().filter(|(_, window)| was_rung(window)).map(|(card, _)| *card).collect()
    }
}

fn watch_doorbells() {
    let Some(kernel) = Kernel::get() else { return };
    let mut pause = SHORTEST_PAUSE;
    loop {
        let began = std::time::Instant::now();
        thread::park_timeout(pause);
        let was_stirred = began.elapsed() < pause;
        let (machine, cards) = {
            let objects = kernel.objects();
            (objects.machine, objects.copy_engine.take_rings())
        };
        pause = if was_stirred || !cards.is_empty() { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        for card in cards {
            kernel.enter(Some(Step::Copy)).run_copies(&machine.cards()[card]);
        }
    }
}

impl Objects {
    pub fn work_token(&mut self, client: Handle, handle: Handle) -> Result<u32, Status> {
        self.channel_mut(client, handle)?.is_fed = true;
        let CopyEngine { channels, thread, .. } = &mut self.copy_engine;
        if thread.is_none() {
            let start = || thread::Builder::new().name("sim-copy-engine".into()).spawn(watch_doorbells);
            let started = sys::with_signals_blocked(start).map_err(|_| status::INSUFFICIENT_RESOURCES)?;
            *thread = Some(started.thread().clone());
        }
        channels.push((client, handle));
        channels.len().try_into().map_err(|_| status::INSUFFICIENT_RESOURCES)
    }

    /// One ring may hide another, so it stands for all of the card's channels.
    fn run_copies(&mut self, card: &Card) {
        for (client, handle) in self.copy_engine.channels.clone() {
            if self.card_of(client, handle).is_ok_and(|its| its.index == card.index) {
                self.run_copies_of(card, client, handle);
            }
        }
    }

    pub fn run_copies_of(&mut self, card: &Card, client: Handle, handle: Handle) {
        if let Err(what) = self.run_channel(card, client, handle) {
            self.report_fault(&what);
        }
    }

    fn run_channel(&mut self, card: &Card, client: Handle, handle: Handle) -> Result<(), Fault> {
        let Some(channel) = self.channel_mut(client, handle).ok().filter(|it| it.is_fed && !it.closed) else {
            return Ok(());
        };
        let entries = channel.take_entries().ok_or("a channel has no USERD, or its put counter is past its ring")?;
        if entries.is_empty() {
            return Ok(());
        }
        let class = self.copy_class(client, handle).ok_or("a copy went to a channel that is not ready for it")?;
        let mut run = Run { objects: self, card, class, progress: self.progress(card), registers: BTreeMap::new() };
        entries.into_iter().try_for_each(|entry| run.entry(entry))
    }

    /// The class of the channel's copy object, if the channel is registered, and in a group that is scheduled.
    fn copy_class(&self, client: Handle, handle: Handle) -> Option<u32> {
        let object = self.get(client, handle).ok()?;
        let is_ready = matches!(&object.kind, Kind::Channel(channel) if channel.is_registered)
            && matches!(self.get(client, object.parent).ok()?.kind, Kind::CopyGroup { scheduled: true });
        let class = |child: &Handle| match self.get(client, *child).ok()?.kind {
            Kind::CopyObject { class } => Some(class),
            _ => None,
        };
        object.children.iter().find_map(class).filter(|_| is_ready)
    }
}

/// The work that one ring of the doorbell found on one channel.
struct Run<'a> {
    objects: &'a Objects,
    card: &'a Card,
    class: u32,
    progress: u64,
    registers: BTreeMap<u32, u32>,
}

impl<'a> Run<'a> {
    fn resolve(&self, address: u64) -> Result<(&'a Target, u64), Fault> {
        let found = self.objects.addresses.resolve(self.card.index, address);
        found.ok_or_else(|| format!("a copy went through {address:#x}, which is not mapped"))
    }

    fn word(&self, address: u64) -> Result<&'a AtomicU32, Fault> {
        match self.resolve(address)? {
            (Target::Host(pinned), offset) => pinned.word(offset),
            _ => None,
        }
        .ok_or_else(|| format!("{address:#x} is no word of pinned memory"))
    }

    fn entry(&mut self, address: u64) -> Result<(), Fault> {
        let entry = u64::from(self.word(address + 4)?.load(SeqCst)) << 32 | u64::from(self.word(address)?.load(SeqCst));
        let (start, count) = (entry & 0xff_ffff_fffc, entry >> 42 & 0x1f_ffff);
        let words = (0..count).map(|at| Ok(self.word(start + 4 * at)?.load(SeqCst)));
        let mut words = words.collect::<Result<Vec<_>, Fault>>()?.into_iter();
        while let Some(header) = words.next() {
            if header >> 29 != INCREMENTING {
                return Err(format!("the method header {header:#x} is not simulated"));
            }
            for at in 0..header >> 16 & 0x1fff {
                self.method(((header & 0xfff) + at) * 4, words.next().ok_or("a pushbuffer ends within a method")?)?;
            }
        }
        Ok(())
    }

    fn method(&mut self, method: u32, value: u32) -> Result<(), Fault> {
        match method {
            method::SET_OBJECT if value == self.class => {}
            method::LAUNCH => self.launch(value)?,
            method::SEMAPHORE..=method::SEMAPHORE_PAYLOAD | method::SOURCE..=method::LENGTH => {
                self.registers.insert(method, value);
            }
            _ => return Err(format!("the method {method:#x} is not simulated with the value {value:#x}")),
        }
        Ok(())
    }

    fn register(&self, method: u32) -> Result<u32, Fault> {
        self.registers.get(&method).copied().ok_or_else(|| format!("a launch came without the method {method:#x}"))
    }

    fn address(&self, method: u32) -> Result<u64, Fault> {
        Ok(u64::from(self.register(method)?) << 32 | u64::from(self.register(method + 4)?))
    }

    fn launch(&self, flags: u32) -> Result<(), Fault> {
        if flags & LAUNCH_TRANSFER != 0 {
            let (from, to) = (self.address(method::SOURCE)?, self.address(method::DESTINATION)?);
            let length = u64::from(self.register(method::LENGTH)?);
            if flags & LAUNCH_PITCH_LAYOUTS != LAUNCH_PITCH_LAYOUTS || !length.is_multiple_of(PAGE) {
                return Err(format!("a copy of {length} bytes with the flags {flags:#x} is not simulated"));
            }
            (0..length).step_by(PAGE_BYTES).try_for_each(|done| self.copy_page(from + done, to + done))?;
        }
        if flags & LAUNCH_RELEASE != 0 {
            self.word(self.address(method::SEMAPHORE)?)?.store(self.register(method::SEMAPHORE_PAYLOAD)?, SeqCst);
        }
        Ok(())
    }

    fn copy_page(&self, from: u64, to: u64) -> Result<(), Fault> {
        match (self.resolve(from)?, self.resolve(to)?) {
            ((Target::Video(memory), offset), (Target::Host(pinned), at)) if offset.is_multiple_of(PAGE) => {
                pinned.with_bytes(at, PAGE_BYTES, |host| memory.contents().save(offset, self.progress, host))
            }
            ((Target::Host(pinned), at), (Target::Video(memory), offset)) if offset.is_multiple_of(PAGE) => {
                let mut contents = memory.contents();
                let copied = pinned.with_bytes(at, PAGE_BYTES, |host| contents.load(offset, host));
                if self.objects.machine.has(quirk::BAD_COPIES) {
                    contents.spoil(offset);
                }
                copied
            }
            _ => None,
        }
        .ok_or_else(|| format!("the copy from {from:#x} to {to:#x} is not of a page between the card and the host"))
    }
}
