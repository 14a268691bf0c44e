//! Requests with any content, answered by a driver that says anything. Once the clients are freed and the
//! descriptors closed, nothing may be left charged.
//!
//! Each struct is an allocation of exactly its stated size, so AddressSanitizer sees a read past its end. Pointers and
//! descriptors are the target's own: the limiter follows those as the driver would.

#![no_main]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{c_int, c_ulong, c_void};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use gpuslice_limiter::{Errno, Ioctl, Kernel, Limiter};
use gpuslice_region::ledger::{self, LedgerFile};
use gpuslice_region::{GpuPolicy, LEDGER_FILE, LogLevel, POLICY_FILE, Policy, policy_file};
use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;
use tempfile::TempDir;

const LIMIT: u64 = 1 << 32;
const FREE: u32 = 0x29;
const CONTROL: u32 = 0x2a;
const ALLOC: u32 = 0x2b;
const TRANSFER: u32 = 211;
/// Each request's number and size.
const SHAPES: [(u32, usize); 7] =
    [(FREE, 16), (CONTROL, 32), (ALLOC, 48), (ALLOC, 32), (0x34, 28), (0x35, 24), (0x4a, 184)];
/// Each class or command, and the size of its parameters.
const CLASSES: [(u32, usize); 6] = [(0x40, 128), (0x41, 4), (0x80, 56), (0x2080, 4), (0xa06c, 20), (0xc86f, 8)];
const COMMANDS: [(u32, usize); 8] = [
    (0x3d05, 24),
    (0x3d06, 20),
    (0x3d0b, 2128),
    (0x3d0c, 652),
    (0x2080_1303, 1028),
    (0x2080_1301, 16),
    (0xa06c_0101, 2),
    (0xa06c_0103, 8),
];

#[derive(Arbitrary, Debug)]
struct Call {
    shape: u8,
    kind: u8,
    odd_shape: Option<(u8, u8)>,
    odd_params_size: Option<u16>,
    wrapped: bool,
    /// Small numbers for the first fields, so that names meet.
    names: [u8; 5],
    /// Words to set in the struct and in its parameters.
    words: Vec<(u8, u32)>,
    params: Vec<(u16, u32)>,
    answer: Answer,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Answer {
    /// The status stays as the request has it.
    Returns,
    Fails,
    ChangesSize(u64),
}

thread_local! {
    /// The answer to the call whose argument and parameters lie at these addresses.
    static SCRIPT: Cell<Option<(*mut c_void, *mut [u8], Answer)>> = const { Cell::new(None) };
}

/// The limiter's own requests succeed and change nothing, so every card has the UUID of zeros.
unsafe fn kernel(_: c_int, _: c_ulong, argument: *mut c_void) -> Result<c_int, Errno> {
    match SCRIPT.get().filter(|script| script.0 == argument) {
        Some((_, _, Answer::Fails)) => return Err(Errno::EIO),
        // SAFETY: `send` keeps the parameters for the length of the call.
        Some((_, params, Answer::ChangesSize(bytes))) => put(unsafe { &mut *params }, 64, &bytes.to_le_bytes()),
        _ => {}
    }
    Ok(0)
}

fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    if let Some(place) = bytes.get_mut(offset..offset + value.len()) {
        place.copy_from_slice(value);
    }
}

fn get(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_le_bytes(*word))
}

fn address(bytes: &mut [u8]) -> [u8; 8] {
    (bytes.as_mut_ptr() as u64).to_le_bytes()
}

struct Slice {
    limiter: Limiter,
    folder: TempDir,
}

static SLICE: LazyLock<Slice> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let gpus = vec![GpuPolicy { memory_limit: Some(LIMIT), ..GpuPolicy::default() }];
    let policy = Policy { gpus, log_level: LogLevel::Off, ..Policy::default() };
    fs::write(folder.path().join(POLICY_FILE), policy_file::create(&policy).unwrap()).unwrap();
    let mut content = ledger::header().to_vec();
    content.resize(ledger::SIZE, 0);
    fs::write(folder.path().join(LEDGER_FILE), content).unwrap();
    Slice { limiter: Limiter::open(folder.path().to_str().unwrap(), Kernel(kernel)).unwrap(), folder }
});

/// The ledger, less what only a descriptor keeps.
struct Ledger(File);

impl LedgerFile for Ledger {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        self.0.read_exact_at(buffer, offset).unwrap();
    }

    fn is_locked(&self, offset: u64) -> bool {
        let (l_type, l_start) = (libc::F_WRLCK as i16, offset as i64);
        let mut lock = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        // SAFETY: the kernel reads and writes one flock.
        assert_eq!(unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) }, 0);
        lock.l_type != libc::F_UNLCK as i16
    }

    fn is_exported(&self, _: u64) -> bool {
        false
    }
}

fn used() -> u64 {
    let ledger = Ledger(File::open(SLICE.folder.path().join(LEDGER_FILE)).unwrap());
    ledger::read(&ledger).unwrap().gpus[0].used_bytes
}

fn send(number: u32, request: &mut [u8], params: &mut [u8], answer: Answer) {
    let code = 0xc000_4600 | (request.len() as c_ulong) << 16 | c_ulong::from(number);
    SCRIPT.set(Some((request.as_mut_ptr().cast(), params, answer)));
    // SAFETY: the request has the size that the code states, and `Call::send` has set each pointer in it.
    let _ = SLICE.limiter.ioctl(&unsafe { Ioctl::new(-1, code, request.as_mut_ptr().cast()) });
}

impl Call {
    /// Gives each number that the limiter may have taken for a client.
    fn send(&self, descriptor: &File) -> [u32; 3] {
        let (number, size) = SHAPES[usize::from(self.shape) % SHAPES.len()];
        let (number, size) = self.odd_shape.map_or((number, size), |(number, size)| (number.into(), size.into()));
        let mut request = vec![0; size];
        for (place, name) in self.names.iter().enumerate().take(if number == 0x34 { 5 } else { 3 }) {
            put(&mut request, place * 4, &u32::from(name % 8).to_le_bytes());
        }
        let (kinds, kind_at) = if number == CONTROL { (&COMMANDS[..], 8) } else { (&CLASSES[..], 12) };
        if matches!(number, ALLOC | CONTROL) {
            put(&mut request, kind_at, &kinds[usize::from(self.kind) % kinds.len()].0.to_le_bytes());
        }
        for (word, value) in &self.words {
            put(&mut request, usize::from(*word) * 4, &value.to_le_bytes());
        }

        // An object's parameters have the size of its class, and a control's the size that it states.
        let kind = get(&request, kind_at);
        let usual = kinds.iter().find(|known| known.0 == kind).map_or(0, |known| known.1);
        let size = self.odd_params_size.filter(|_| number == CONTROL).map_or(usual, usize::from);
        let mut params = vec![0; size];
        for (word, value) in &self.params {
            put(&mut params, usize::from(*word) * 4 % size.max(1), &value.to_le_bytes());
        }
        let mut list = [0x16, 0, 0, 0, 9, 9, 9, 9].repeat(get(&params, 0).min(1024) as usize);
        match kind {
            0x3d05 => put(&mut params, 16, &descriptor.as_raw_fd().to_le_bytes()),
            0x3d06 | 0x3d0b | 0x3d0c => put(&mut params, 0, &descriptor.as_raw_fd().to_le_bytes()),
            0x2080_1301 => put(&mut params, 8, &address(&mut list)),
            _ => {}
        }
        if matches!(number, ALLOC | CONTROL) {
            put(&mut request, 16, &address(&mut params));
        }
        if number == CONTROL {
            put(&mut request, 24, &(size as u32).to_le_bytes());
        }

        if self.wrapped || number == TRANSFER {
            let size = request.len() as u32;
            let mut wrapper = [&number.to_le_bytes()[..], &size.to_le_bytes(), &address(&mut request)].concat();
            send(TRANSFER, &mut wrapper, &mut params, self.answer);
        } else {
            send(number, &mut request, &mut params, self.answer);
        }
        [0, 8, 44].map(|offset| get(&request, offset))
    }
}

fuzz_target!(|calls: Vec<Call>| {
    let descriptor = tempfile::tempfile().unwrap();
    let mut clients = BTreeSet::new();
    for call in calls.iter().take(32) {
        clients.extend(call.send(&descriptor));
    }
    assert!(used() <= LIMIT);
    drop(descriptor);
    for client in clients {
        send(FREE, &mut [client, client, client, 0].map(u32::to_le_bytes).concat(), &mut [], Answer::Returns);
    }
    assert_eq!(used(), 0);
});
