//! Requests that were recorded on a card go through the limiter, and the ledger must give the card's own figures.
//!
//! `tests/traces/record.py` makes the traces, and `record.c` beside it describes their lines.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{c_int, c_ulong, c_void};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::slice;

use gpuslice_limiter::{Errno, Ioctl, Kernel, Limiter};
use gpuslice_region::ledger::{self, LedgerFile};
use gpuslice_region::{GpuPolicy, GpuUuid, LEDGER_FILE, LogLevel, POLICY_FILE, Policy, policy_file};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
const CARD: GpuUuid = GpuUuid([7; 16]);
const CONTROL: u64 = 0x2a;
const ASK_UUID: u32 = 0x2080_014a;
const EXPORT: u32 = 0x3d0b;
const NO_MEMORY: u32 = 0x51;

thread_local! {
    /// What the driver answered to the request that is being replayed: its struct, and the parameters behind it.
    static ANSWER: RefCell<Option<(Vec<u8>, Vec<u8>)>> = const { RefCell::new(None) };
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(*bytes[offset..].first_chunk().unwrap())
}

/// Gives the recorded answer, and answers the limiter's own question about the card's UUID.
unsafe fn recorded_kernel(_: c_int, code: c_ulong, request: *mut c_void) -> Result<c_int, Errno> {
    // SAFETY: the code states the request's size.
    let request = unsafe { slice::from_raw_parts_mut(request.cast::<u8>(), (code >> 16 & 0x3fff) as usize) };
    let pointer = request.get(16..24).map(|bytes| u64::from_le_bytes(bytes.try_into().unwrap()));
    // SAFETY: only called for requests that have so many bytes of parameters behind that pointer.
    let params = |size| unsafe { slice::from_raw_parts_mut(pointer.unwrap() as *mut u8, size) };
    if code & 0xff == CONTROL && word(request, 8) == ASK_UUID {
        params(28)[12..].copy_from_slice(&CARD.0);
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
}

impl Replay {
    fn new(memory_limit: Option<u64>) -> Self {
        let folder = TempDir::new().unwrap();
        let gpus = vec![GpuPolicy { uuid: CARD, memory_limit, ..GpuPolicy::default() }];
        let policy = Policy { gpus, log_level: LogLevel::Off, ..Policy::default() };
        fs::write(folder.path().join(POLICY_FILE), policy_file::create(&policy).unwrap()).unwrap();
        let ledger = File::create(folder.path().join(LEDGER_FILE)).unwrap();
        ledger.write_all_at(&ledger::header(), 0).unwrap();
        ledger.set_len(ledger::SIZE as u64).unwrap();
        fs::write(folder.path().join("node"), "").unwrap();
        let limiter = Limiter::open(folder.path().to_str().unwrap(), Kernel(recorded_kernel)).unwrap();
        Self { folder, limiter: Box::leak(limiter.into()), descriptors: HashMap::new(), managed: false }
    }

    /// The steps up to the end of the trace, or up to the first request that the limiter refuses.
    fn run(&mut self, name: &str) -> Vec<Step> {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/traces/{name}.trace"));
        let mut steps = Vec::new();
        for line in fs::read_to_string(path).unwrap().lines() {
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
        if number == CONTROL && word(&request, 8) >= EXPORT && word(&request, 8) >> 8 == EXPORT >> 8 {
            let stand_in = self.descriptor(word(&params, 0)).to_le_bytes();
            params[..4].copy_from_slice(&stand_in);
            answer_params[..4].copy_from_slice(&stand_in);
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
        assert!(reached || word(&request, 40) == NO_MEMORY);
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
    for trace in ["routes", "torch-native", "torch-expandable"] {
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
