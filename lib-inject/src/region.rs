//! This process's mapping of what the host shares with its slice: the policy, kept current, and the ledger.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::AtomicU64;

use gpuslice_region::ledger::{self, Ledger};
use gpuslice_region::{GpuPolicy, LEDGER_FILE, LogLevel, POLICY_FILE, Policy, policy_file};
use linux_raw_sys::general::{O_RDONLY, O_RDWR};
use syscalls::Errno;

use crate::log::{self, Throttle};
use crate::sys::{self, File, Futex, Mutex};

pub type Mapped = &'static [AtomicU64];

pub struct Region {
    pub ledger: Ledger<Mapped>,
    pub folder: String,
    policy_words: Mapped,
    /// The policy as last read, with its sequence number.
    policy: Mutex<(u64, Arc<Policy>)>,
    errors: Throttle,
}

/// Why the slice cannot be opened. The process then gets no GPU.
#[derive(Debug)]
pub enum OpenError {
    /// A system call that the limiter cannot do without has failed.
    Syscall(&'static str, Errno),
    File(String, Errno),
    Policy(String, policy_file::Error),
    Ledger(String),
    /// The loan or the swap file.
    Damaged(String),
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RESTART: &str = "restart the container";
        const ALLOW_IT: &str = "allow it in the seccomp profile";
        let text = |errno: &Errno| errno.description().unwrap_or("failed");
        match self {
            Self::Syscall(call, errno) => write!(f, "the limiter's {call} failed: {}; {ALLOW_IT}", text(errno)),
            Self::File(path, Errno::ENODATA) => write!(f, "{path} is damaged: it is too short; {RESTART}"),
            Self::File(path, Errno::EROFS) => write!(f, "{path} is read-only here; bind it writable into the sandbox"),
            Self::File(path, errno @ (Errno::EPERM | Errno::ENOSYS)) => {
                write!(
                    f,
                    "cannot open and map {path}: {}; allow openat, fstat, mmap and madvise in the seccomp profile",
                    text(errno)
                )
            }
            Self::File(path, errno) => write!(f, "cannot open {path}: {}; {RESTART}", text(errno)),
            Self::Policy(path, error) => write!(f, "{path}: {error}; {RESTART}"),
            Self::Ledger(path) => write!(f, "{path}: the ledger is damaged; {RESTART}"),
            Self::Damaged(path) => write!(f, "{path} is damaged; {RESTART}"),
        }
    }
}

impl Region {
    pub fn open(folder: &str) -> Result<Self, OpenError> {
        // Without it a forked child could pass for its parent, and the host could not name the process.
        if sys::pid() == 0 {
            return Err(OpenError::Syscall("getpid", Errno::EPERM));
        }
        let policy_path = format!("{folder}/{POLICY_FILE}");
        let policy_words = map(&policy_path, O_RDONLY, policy_file::SIZE)?;
        let (sequence, policy) =
            policy_file::read(&policy_words).map_err(|error| OpenError::Policy(policy_path, error))?;
        let ledger_path = format!("{folder}/{LEDGER_FILE}");
        let Some(ledger) = Ledger::open(map(&ledger_path, O_RDWR, ledger::SIZE)?) else {
            return Err(OpenError::Ledger(ledger_path));
        };
        describe(&policy);
        let policy = Mutex::new((sequence, Arc::new(policy)));
        Ok(Self { ledger, folder: folder.into(), policy_words, policy, errors: Throttle::default() })
    }

    /// The policy in force. If the host publishes one that cannot be read, the last good one stays.
    pub fn policy(&self) -> Arc<Policy> {
        let mut current = self.policy.lock();
        if current.0 != self.sequence()
            && let Ok((sequence, policy)) = policy_file::read(&self.policy_words)
        {
            describe(&policy);
            *current = (sequence, Arc::new(policy));
        }
        current.1.clone()
    }

    /// The limits on the card at this position of the policy.
    pub fn gpu(&self, gpu: usize) -> GpuPolicy {
        let closed = GpuPolicy { memory_limit: Some(0), ..GpuPolicy::default() };
        self.policy().gpus.get(gpu).copied().unwrap_or(closed)
    }

    pub fn sequence(&self) -> u64 {
        policy_file::sequence(&self.policy_words)
    }

    /// What the gate's threads sleep on. The host wakes them for a new policy, and a process for a new context.
    pub fn policy_futex(&self) -> Futex<'static> {
        Futex::low_half(&self.policy_words[policy_file::SEQUENCE_OFFSET / 8])
    }

    pub fn log(&self, level: LogLevel, message: fmt::Arguments) {
        log::write(&self.policy(), level, message);
    }

    /// Says why the GPU is refused.
    pub fn error(&self, message: fmt::Arguments) {
        self.errors.write(&self.policy(), LogLevel::Error, message);
    }
}

pub fn map(path: &str, flags: u32, size: usize) -> Result<Mapped, OpenError> {
    let words = File::open(path, flags).and_then(|file| file.map(size, flags == O_RDWR));
    words.map_err(|errno| OpenError::File(path.into(), errno))
}

fn describe(policy: &Policy) {
    if policy.log_level < LogLevel::Info {
        return;
    }
    for gpu in &policy.gpus {
        let memory = gpu.memory_limit.map_or("no limit".into(), |bytes| format!("{}", log::Size(bytes)));
        let compute = gpu.window.map_or("no cap".into(), |window| format!("{}%", window.length_percent));
        let (index, uuid) = (gpu.nvml_index, gpu.uuid);
        log::write(policy, LogLevel::Info, format_args!("GPU {index} ({uuid}): memory {memory}, compute {compute}"));
    }
}
