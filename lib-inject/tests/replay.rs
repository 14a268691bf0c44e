//! Requests that were recorded on a card go through the limiter, and the ledger must give the card's own figures.
//!
//! `tests/traces/record.py` makes the traces, and `record.c` beside it describes their lines.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{c_int, c_ulong, c_void};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{slice, thread};

use gpuslice_limiter::{Errno, Ioctl, Kernel, Limiter};
use gpuslice_region::ledger::{self, LedgerFile};
use gpuslice_region::{GpuPolicy, GpuUuid, LEDGER_FILE, LogLevel, POLICY_FILE, Policy, Window, policy_file};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
const CARD: GpuUuid = GpuUuid([7; 16]);
const GRAPHICS: [&str; 3] = ["vulkan", "vulkan-compute", "egl"];
const CONTROL: u64 = 0x2a;
const ALLOC: u64 = 0x2b;
const HEAP: u64 = 0x4a;
const ASK_UUID: u32 = 0x2080_014a;
const MEMORY_INFO: u32 = 0x2080_1303;
const GATE: u32 = 0x2080_110b;
const CHANNEL_STATE: u32 = 0xb06f_010f;
const TIME_SLICE: u32 = 0xa06c_0103;
const SAMPLES: u32 = 0x2080_2096;
const EXPORT_ONE: u32 = 0x3d05;
const EXPORT: u32 = 0x3d0b;
const NO_MEMORY: u32 = 0x51;
const NOT_SUPPORTED: u32 = 0x56;
const GRAPHICS_ENGINE: u32 = 1;

/// A client and a handle.
type Channel = (u32, u32);
/// The channels that a gate has closed at some time.
static CLOSED: Mutex<BTreeSet<Channel>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// What the driver answered to the request that is being replayed: its struct, and the parameters behind it.
    static ANSWER: RefCell<Option<(Vec<u8>, Vec<u8>)>> = const { RefCell::new(None) };
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(*bytes[offset..].first_chunk().unwrap())
}

/// Gives the recorded answer, and answers the limiter's own requests as a card on which every channel has work.
unsafe fn recorded_kernel(_: c_int, code: c_ulong, request: *mut c_void) -> Result<c_int, Errno> {
    // SAFETY: the code states the request's size.
    let request = unsafe { slice::from_raw_parts_mut(request.cast::<u8>(), (code >> 16 & 0x3fff) as usize) };
    let pointer = request.get(16..24).map(|bytes| u64::from_le_bytes(bytes.try_into().unwrap()));
    // SAFETY: only called for requests that have so many bytes of parameters behind that pointer.
    let params = |size| unsafe { slice::from_raw_parts_mut(pointer.unwrap() as *mut u8, size) };
    if code & 0xff == CONTROL && [ASK_UUID, GATE, CHANNEL_STATE, TIME_SLICE, SAMPLES].contains(&word(request, 8)) {
        let params = params(word(request, 24) as usize);
        match word(request, 8) {
            ASK_UUID => params[12..28].copy_from_slice(&CARD.0),
            GATE if params[0] != 0 => {
                let channel = |index| (word(params, 24 + 4 * index), word(params, 280 + 4 * index));
                CLOSED.lock().unwrap().extend((0..word(params, 4) as usize).map(channel));
            }
            CHANNEL_STATE => params[0] = 2,
            SAMPLES => request[28..].copy_from_slice(&NOT_SUPPORTED.to_le_bytes()),
            _ => {}
        }
        return Ok(0);
    }
    let (answer, answer_params) = ANSWER.take().expect("the limiter sent a request that the program did not");
    request.copy_from_slice(&answer);
    if !answer_params.is_empty() {
        params(answer_params.len()).copy_from_slice(&answer_params);
    }
    Ok(0)
}

struct OpenLedger(File);

impl LedgerFile for OpenLedger {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        self.0.read_exact_at(buffer, offset).unwrap();
    }

    fn is_locked(&self, offset: u64) -> bool {
        let inode = std::os::unix::fs::MetadataExt::ino(&self.0.metadata().unwrap());
        has_lock(&format!(":{inode} {offset} "))
    }

    fn is_exported(&self, token: u64) -> bool {
        has_lock(&format!(" {token} "))
    }
}

/// All the locks are this process's own. Unlike `/proc/locks`, these lists skip nothing while other tests lock.
fn has_lock(text: &str) -> bool {
    let infos = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    infos.filter_map(|entry| fs::read_to_string(entry.path()).ok()).any(|info| info.contains(text))
}

/// NVML's figures after one step of the program, beside the ledger's.
#[derive(Debug)]
struct Step {
    name: String,
    process: u64,
    card: u64,
    charged: u64,
}

struct Replay {
    folder: TempDir,
    limiter: &'static Limiter,
    /// Stand-ins for the recorded descriptors: opens of one file, as they were of the control node.
    descriptors: HashMap<u32, File>,
    /// NVML leaves managed memory out, so it is replayed only where a test is about it.
    managed: bool,
    /// Whether to go on past the last step, to where a graphics program frees all that it has.
    exits: bool,
    /// Those that the program has made on the engine that draws and computes.
    channels: BTreeSet<Channel>,
}

impl Replay {
    fn new(memory_limit: Option<u64>) -> Self {
        Self::under(GpuPolicy { memory_limit, ..GpuPolicy::default() })
    }

    fn under(limits: GpuPolicy) -> Self {
        let folder = TempDir::new().unwrap();
        let gpus = vec![GpuPolicy { uuid: CARD, ..limits }];
        let policy = Policy { gpus, log_level: LogLevel::Off, ..Policy::default() };
        fs::write(folder.path().join(POLICY_FILE), policy_file::create(&policy).unwrap()).unwrap();
        let ledger = File::create(folder.path().join(LEDGER_FILE)).unwrap();
        ledger.write_all_at(&ledger::header(), 0).unwrap();
        ledger.set_len(ledger::SIZE as u64).unwrap();
        fs::write(folder.path().join("node"), "").unwrap();
        let limiter = Limiter::open(folder.path().to_str().unwrap(), Kernel(recorded_kernel)).unwrap();
        let (descriptors, channels) = Default::default();
        Self { folder, limiter: Box::leak(limiter.into()), descriptors, managed: false, exits: true, channels }
    }

    /// The steps up to the end of the trace, or up to the first request that the limiter refuses.
    fn run(&mut self, name: &str) -> Vec<Step> {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/traces/{name}.trace"));
        let mut steps = Vec::new();
        let trace = fs::read_to_string(path).unwrap();
        let exit = trace.lines().rev().take_while(|line| !self.exits && !line.starts_with("figure")).count();
        for line in trace.lines().take(trace.lines().count() - exit) {
            let words: Vec<_> = line.split(' ').collect();
            let number = |index: usize| words[index].parse::<u64>().unwrap();
            match words[0] {
                "ioctl" if !self.ioctl(words[1].parse().unwrap(), number(2), &words[3..]) => break,
                "map" if self.managed => drop(self.limiter.map_managed(number(2), || Ok(number(1))).unwrap()),
                "unmap" => self.limiter.unmap(number(1), number(2), || Ok(())).unwrap(),
                "close" => drop(self.descriptors.remove(&words[1].parse().unwrap())),
                "figure" => {
                    let (name, charged) = (words[3..].join(" "), self.charged());
                    steps.push(Step { name, process: number(1), card: number(2), charged });
                }
                _ => {}
            }
        }
        steps
    }

    /// Says whether the request reached the driver.
    fn ioctl(&mut self, fd: u32, number: u64, structs: &[&str]) -> bool {
        let after =
            |before: usize| unspell(if structs[before + 1] == "=" { structs[before] } else { structs[before + 1] });
        let (mut request, mut answer, mut params, mut answer_params) =
            (unspell(structs[0]), after(0), unspell(structs[2]), after(2));
        if number == CONTROL && word(&request, 8) == ASK_UUID {
            return true;
        }
        let fd_at = match (number, word(&request, 8)) {
            (CONTROL, EXPORT_ONE) => Some(16),
            (CONTROL, EXPORT..=0x3dff) => Some(0),
            _ => None,
        };
        if let Some(at) = fd_at {
            let stand_in = self.descriptor(word(&params, at)).to_le_bytes();
            params[at..at + 4].copy_from_slice(&stand_in);
            answer_params[at..at + 4].copy_from_slice(&stand_in);
        }
        if number == ALLOC
            && word(&request, 12) & 0xff == 0x6f
            && !params.is_empty()
            && word(&params, 128) == GRAPHICS_ENGINE
        {
            self.channels.insert((word(&answer, 0), word(&answer, 8)));
        }
        if !params.is_empty() {
            request[16..24].copy_from_slice(&(params.as_mut_ptr() as u64).to_le_bytes());
            answer[16..24].copy_from_slice(&request[16..24]);
        }
        ANSWER.set(Some((answer, answer_params)));
        let code = 0xc000_4600 | (request.len() as u64) << 16 | number;
        // SAFETY: the request has the recorded size, and the one pointer that the limiter follows leads to `params`.
        let ioctl = unsafe { Ioctl::new(self.descriptor(fd), code, request.as_mut_ptr().cast()) };
        self.limiter.ioctl(&ioctl).expect("the limiter does not know a recorded layout");
        let reached = ANSWER.take().is_none();
        assert!(reached || word(&request, if number == HEAP { 20 } else { 40 }) == NO_MEMORY);
        reached
    }

    fn descriptor(&mut self, recorded: u32) -> c_int {
        let node = self.folder.path().join("node");
        self.descriptors.entry(recorded).or_insert_with(|| File::open(node).unwrap()).as_raw_fd()
    }

    fn charged(&self) -> u64 {
        let ledger = OpenLedger(File::open(self.folder.path().join(LEDGER_FILE)).unwrap());
        ledger::read(&ledger).unwrap().gpus[0].used_bytes
    }
}

fn unspell(text: &str) -> Vec<u8> {
    let (size, digits) = text.split_once(':').unwrap();
    let pairs = (0..digits.len()).step_by(2);
    let mut bytes: Vec<u8> = pairs.map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect();
    bytes.resize(size.parse().unwrap(), 0);
    bytes
}

#[test]
fn the_ledger_equals_the_cards_figure_for_the_process_after_every_step() {
    for trace in ["routes", "torch-native", "torch-expandable"].into_iter().chain(GRAPHICS) {
        let steps = Replay::new(None).run(trace);
        assert!(steps.len() >= 4, "{trace}");
        for step in steps {
            assert_eq!(step.charged / MIB, step.process / MIB, "{trace}: {}", step.name);
        }
    }
}

#[test]
fn exported_memory_is_charged_for_as_long_as_the_card_keeps_it() {
    let steps = Replay::new(None).run("exported");
    assert!(steps[1].card > steps[1].process + 64 * MIB, "the trace should hold memory of no process: {steps:?}");
    for step in steps {
        assert!(step.card.abs_diff(step.charged) <= 16 * MIB, "{step:?}");
    }
}

#[test]
fn managed_memory_is_charged_while_it_is_mapped() {
    let steps = Replay { managed: true, ..Replay::new(None) }.run("managed");
    let beyond_nvml: Vec<_> = steps.iter().map(|step| (step.charged - step.process) / MIB).collect();
    assert_eq!(beyond_nvml, [2, 2 + 96, 2]);
}

#[test]
fn a_limit_stops_the_trace_at_the_step_where_the_card_passed_it() {
    let whole = Replay::new(None).run("routes");
    for limit in [768 * MIB, 1024 * MIB, 1536 * MIB] {
        let fitting = whole.iter().take_while(|step| step.process <= limit).count();
        assert!(fitting < whole.len());
        assert_eq!(Replay::new(Some(limit)).run("routes").len(), fitting, "under {} MiB", limit / MIB);
    }
}

#[test]
fn a_limit_stops_vulkan_and_opengl_at_the_step_where_the_card_passed_it() {
    for trace in GRAPHICS {
        let whole = Replay::new(None).run(trace);
        for limit in [48 * MIB, 256 * MIB, 512 * MIB] {
            let fitting = whole.iter().take_while(|step| step.process <= limit).count();
            assert!(0 < fitting && fitting < whole.len());
            assert_eq!(Replay::new(Some(limit)).run(trace).len(), fitting, "{trace} under {} MiB", limit / MIB);
        }
    }
}

#[test]
fn a_cap_closes_every_channel_on_which_vulkan_and_opengl_draw_or_compute() {
    let window = Some(Window { start_percent: 0, length_percent: 25 });
    let mut replays =
        GRAPHICS.map(|_| Replay { exits: false, ..Replay::under(GpuPolicy { window, ..GpuPolicy::default() }) });
    for (replay, trace) in replays.iter_mut().zip(GRAPHICS) {
        replay.run(trace);
        assert!(!replay.channels.is_empty(), "{trace}");
    }
    let made: BTreeSet<_> = replays.iter().flat_map(|replay| replay.channels.clone()).collect();
    let deadline = Instant::now() + Duration::from_secs(30);
    while *CLOSED.lock().unwrap() != made && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(CLOSED.lock().unwrap().clone(), made);
    // Their threads live on, and use the descriptors.
    std::mem::forget(replays.map(|replay| replay.descriptors));
}

#[test]
fn every_figure_of_memory_is_cut_to_the_slice_and_no_other() {
    // Indices of driver 615: sizes, protected memory, free and reclaimable memory, and then the size of the L2 cache.
    let indices: [u32; 11] = [0x7, 0x8, 0x9, 0xa, 0x20, 0x33, 0x12, 0x16, 0x34, 0x44, 0x1b];
    let mut replay = Replay { exits: false, ..Replay::new(Some(2048 * MIB)) };
    let used = replay.run("egl").last().unwrap().charged;
    let &(client, _) = replay.channels.first().unwrap();
    let entries = indices.into_iter().flat_map(|index| [index, 80 << 20]);
    let mut params: Vec<u8> = [11].into_iter().chain(entries).flat_map(u32::to_le_bytes).collect();
    let head = [client, 0xbeef_0003, MEMORY_INFO, 0].map(u32::to_le_bytes).concat();
    let mut request = [head, [params.as_mut_ptr() as u64, params.len() as u64].map(u64::to_le_bytes).concat()].concat();
    ANSWER.set(Some((request.clone(), Vec::new())));

    // SAFETY: the request has its size, and leads to `params`.
    let ioctl = unsafe { Ioctl::new(replay.descriptor(0), 0xc020_4600 | CONTROL, request.as_mut_ptr().cast()) };
    replay.limiter.ioctl(&ioctl).unwrap();

    let shown: Vec<_> = (0..11).map(|entry| u64::from(word(&params, 8 + 8 * entry)) << 10).collect();
    assert_eq!(shown, [&[2048 * MIB; 6][..], &[2048 * MIB - used; 4], &[80 << 30]].concat());
}
