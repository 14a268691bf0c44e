//! A slice on the mock driver, with its real files and kernel locks. Each of its processes is a `Limiter`.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_short};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use gpuslice_limiter::{Errno, Ioctl, Kernel, Limiter};
use gpuslice_region::ledger::{self, LedgerFile, TOKEN_SPAN, Usage};
use gpuslice_region::{GpuPolicy, LEDGER_FILE, LogLevel, POLICY_FILE, Policy, policy_file};
use tempfile::{NamedTempFile, TempDir};

use crate::driver::{self, DRIVER, Driver, Kind, OK, ObjectId};
use crate::wire::{self, DriverCall, PAGE};

pub const LIMITS: [u64; 2] = [24 * PAGE, 16 * PAGE];

pub struct Slice {
    folder: TempDir,
    /// Descriptors to export to, which every process has. Any file takes the limiter's marks.
    descriptors: [NamedTempFile; 2],
    clients_made: u32,
}

/// It is killed when it is dropped.
pub struct Process {
    pub limiter: &'static Limiter,
    pub clients: [u32; 2],
    /// Its requests go inside the transfer wrapper.
    pub wraps: bool,
    ledger: Option<File>,
}

impl Slice {
    pub fn new() -> Self {
        Self::with_limits(LIMITS)
    }

    pub fn with_limits(limits: [u64; 2]) -> Self {
        DRIVER.set(Driver::default());
        let folder = tempfile::tempdir().unwrap();
        let gpu = |gpu| GpuPolicy { uuid: wire::uuid(gpu), memory_limit: Some(limits[gpu]), ..GpuPolicy::default() };
        let policy = Policy { gpus: vec![gpu(0), gpu(1)], log_level: LogLevel::Off, ..Policy::default() };
        fs::write(folder.path().join(POLICY_FILE), policy_file::create(&policy).unwrap()).unwrap();
        let ledger = File::create(folder.path().join(LEDGER_FILE)).unwrap();
        ledger.set_len(ledger::SIZE as u64).unwrap();
        ledger.write_all_at(&ledger::header(), 0).unwrap();
        Self { folder, descriptors: [(); 2].map(|()| NamedTempFile::new().unwrap()), clients_made: 0 }
    }

    pub fn start(&mut self) -> Process {
        let limiter = Limiter::open(self.folder.path().to_str().unwrap(), Kernel(driver::ioctl)).unwrap();
        self.clients_made += 2;
        let clients = [0, 1].map(|index| 0xc1d0_0000 + self.clients_made + index);
        let mut process = Process { limiter: Box::leak(limiter.into()), clients, wraps: false, ledger: None };
        // Its first look at a card opens the description that holds its locks.
        let before = self.descriptors_of_the_ledger();
        process.figures(0);
        let opened = self.descriptors_of_the_ledger().difference(&before).copied().next();
        // SAFETY: the limiter never closes it, and is not called once the process is dropped.
        process.ledger = opened.map(|fd| unsafe { File::from_raw_fd(fd) });
        process
    }

    pub fn descriptor(&self, index: usize) -> c_int {
        self.descriptors[index].as_raw_fd()
    }

    /// Closes a descriptor, and opens a new one.
    pub fn close(&mut self, index: usize) {
        DRIVER.with_borrow_mut(|driver| driver.exported.retain(|&(fd, _), _| fd != self.descriptor(index)));
        self.descriptors[index] = NamedTempFile::new().unwrap();
    }

    /// As the host reads it.
    pub fn usage(&self) -> Usage {
        ledger::read(&Host { slice: self, ledger: File::open(self.ledger_path()).unwrap() }).unwrap()
    }

    pub fn charged(&self, gpu: usize) -> u64 {
        self.usage().gpus[gpu].used_bytes
    }

    fn ledger_path(&self) -> PathBuf {
        self.folder.path().join(LEDGER_FILE).canonicalize().unwrap()
    }

    fn descriptors_of_the_ledger(&self) -> BTreeSet<c_int> {
        let (ledger, entries) = (self.ledger_path(), fs::read_dir("/proc/self/fd").unwrap().flatten());
        let ours = entries.filter(|entry| entry.path().read_link().is_ok_and(|path| path == ledger));
        ours.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
    }
}

impl Process {
    /// Gives the request's status.
    pub fn send(&self, mut request: DriverCall) -> Result<u32, Errno> {
        self.call(&mut request)
    }

    #[track_caller]
    pub fn must(&self, request: DriverCall) {
        assert_eq!(self.send(request), Ok(OK));
    }

    /// A client's device for a card. Whatever is missing is made, under a handle that may have been another card's.
    pub fn device(&self, client: usize, gpu: usize) -> ObjectId {
        let client = self.clients[client];
        let kind = |handle| DRIVER.with_borrow(|driver| driver.kind((client, handle)));
        if kind(client).is_err() {
            self.must(DriverCall::alloc((0, 0), client, wire::CLIENT, &[]));
        }
        if let Some(found) = (1..=2).find(|&handle| matches!(kind(handle), Ok(Kind::Device(card)) if card == gpu)) {
            return (client, found);
        }
        let handle = (1..=2).find(|&handle| kind(handle).is_err()).unwrap();
        self.must(DriverCall::alloc((client, client), handle, wire::DEVICE, &[gpu.try_into().unwrap()]));
        // The other device has none, so that the limiter must make its own.
        if handle == 1 {
            self.must(DriverCall::alloc((client, handle), 3, wire::SUBDEVICE, &[]));
        }
        (client, handle)
    }

    /// The total and the free memory that the program is shown.
    pub fn figures(&self, gpu: usize) -> [u64; 2] {
        let mut request = DriverCall::heap(self.device(0, gpu), wire::HEAP_INFO, 0);
        assert_eq!(self.call(&mut request), Ok(OK));
        [24, 32].map(|offset| u64::from_le_bytes(*request.bytes[offset..].first_chunk().unwrap()))
    }

    fn call(&self, request: &mut DriverCall) -> Result<u32, Errno> {
        if !request.params.is_empty() {
            wire::put(&mut request.bytes, 16, (request.params.as_mut_ptr() as u64).to_le_bytes());
        }
        let (number, size, block) = (request.number, request.bytes.len() as u64, request.bytes.as_mut_ptr());
        let mut wrapper = [size << 32 | number, block as u64];
        let (code, argument) = match self.wraps {
            true => (16 << 16 | wire::TRANSFER, wrapper.as_mut_ptr().cast()),
            false => (size << 16 | number, block.cast()),
        };
        // SAFETY: the code states the struct's size, and each pointer in it has just been set.
        self.limiter.ioctl(&unsafe { Ioctl::new(-1, 0xc000_4600 | code, argument) })?;
        Ok(u32::from_le_bytes(*request.bytes[wire::status_offset(number, size)..].first_chunk().unwrap()))
    }
}

impl Drop for Process {
    /// Does what the kernel does for a killed process, and gives the limiter no word of it.
    fn drop(&mut self) {
        DRIVER.with_borrow_mut(|driver| driver.objects.retain(|name, _| !self.clients.contains(&name.0)));
        lock_call(self.ledger.as_ref().unwrap(), libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0);
    }
}

struct Host<'a> {
    slice: &'a Slice,
    ledger: File,
}

impl LedgerFile for Host<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        self.ledger.read_exact_at(buffer, offset).unwrap();
    }

    fn is_locked(&self, offset: u64) -> bool {
        is_locked(&self.ledger, offset, 1)
    }

    fn is_exported(&self, token: u64) -> bool {
        self.slice.descriptors.iter().any(|file| is_locked(&file.reopen().unwrap(), token, TOKEN_SPAN))
    }
}

fn is_locked(file: &File, start: u64, length: u64) -> bool {
    lock_call(file, libc::F_OFD_GETLK, libc::F_WRLCK, start, length) != libc::F_UNLCK
}

fn lock_call(file: &File, command: c_int, kind: c_int, start: u64, length: u64) -> c_int {
    let (l_type, l_start, l_len) = (c_short::try_from(kind).unwrap(), start.cast_signed(), length.cast_signed());
    let mut lock = libc::flock { l_type, l_whence: 0, l_start, l_len, l_pid: 0 };
    // SAFETY: the kernel reads and writes one flock.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }, 0);
    lock.l_type.into()
}
