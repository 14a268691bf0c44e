//! The signals that go from `gpuslice run` to its program.

use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};

pub const PASSED_ON: [Signal; 10] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT]
};

/// Blocks these signals and `SIGCHLD`, and gives a descriptor from which they are read.
pub fn catch(signals: &[Signal]) -> nix::Result<SignalFd> {
    let set: SigSet = signals.iter().copied().filter(|&signal| !is_nohup(signal)).chain([Signal::SIGCHLD]).collect();
    set.thread_block()?;
    SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC)
}

fn is_nohup(signal: Signal) -> bool {
    let status = || std::fs::read_to_string("/proc/self/status").ok();
    let ignored = |status: String| {
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
    };
    signal == Signal::SIGHUP && status().and_then(ignored).is_some_and(|ignored| ignored & 1 != 0)
}

/// A signal on its way, as one byte on the socket.
#[derive(Clone, Copy)]
pub struct Passed {
    pub signal: Signal,
    /// A terminal signals the program's whole process group, and `kill` only the program.
    pub to_group: bool,
}

impl Passed {
    const GROUP: u8 = 0x80;

    pub fn from_info(info: &siginfo) -> Option<Self> {
        let signal = Signal::try_from(info.ssi_signo.cast_signed()).ok()?;
        let job_control = matches!(signal, Signal::SIGTSTP | Signal::SIGCONT);
        Some(Self { signal, to_group: info.ssi_code == libc::SI_KERNEL || job_control })
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        Some(Self { signal: Signal::try_from(i32::from(byte & !Self::GROUP)).ok()?, to_group: byte & Self::GROUP != 0 })
    }

    pub fn to_byte(self) -> u8 {
        self.signal as u8 | if self.to_group { Self::GROUP } else { 0 }
    }
}
