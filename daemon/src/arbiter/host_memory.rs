//! How much swap space the host can give. A swap must never cause an OOM kill.

use std::fs;
use std::path::Path;
use std::time::Duration;

use gpuslice_host::config::Config;
use gpuslice_model::moment::Moment;
use gpuslice_model::units::Bytes;

use crate::shared::swap_max;

const READ_EVERY: Duration = Duration::from_millis(500);
/// A twentieth of the host's memory is left to it, within these bounds.
const LEFT: (Bytes, Bytes) = (Bytes::mib(256), Bytes::gib(4));

/// `[swap] max`, or less if the host has no more.
pub struct SwapLimit {
    max: Bytes,
    last: Option<(Moment, Bytes)>,
}

impl SwapLimit {
    pub fn new(config: &Config) -> Self {
        Self { max: config.terms().swap_max, last: None }
    }

    /// `allocated` is what all swap files have now.
    pub fn at(&mut self, config: &Config, allocated: u64, now: Moment) -> Bytes {
        self.last.take_if(|&mut (read, _)| now >= read + READ_EVERY);
        let read = || {
            self.max = swap_max(config).unwrap_or(self.max);
            (now, self.max.min(Bytes(allocated) + spare()))
        };
        self.last.get_or_insert_with(read).1
    }
}

/// How much more this process can allocate, by the host's figure and by the limits of its cgroup.
pub fn spare() -> Bytes {
    let text = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let (memory, own) = (text("/proc/meminfo".as_ref()), text("/proc/self/cgroup".as_ref()));
    let kib = |name| Bytes(figure(&memory, name).unwrap_or(0).saturating_mul(1024));
    let host = kib("MemAvailable:") - kib("MemTotal:").scaled(1, 20).clamp(LEFT.0, LEFT.1);

    let own = Path::new(own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let below_limit = |cgroup: &Path| {
        let cgroup = Path::new("/sys/fs/cgroup").join(cgroup);
        let limit = Bytes(text(&cgroup.join("memory.max")).trim().parse().ok()?);
        let used = text(&cgroup.join("memory.stat"));
        // The rest is mostly cache, which gives way.
        Some(limit - Bytes(figure(&used, "anon")?) - Bytes(figure(&used, "shmem")?) - LEFT.0)
    };
    own.ancestors().filter_map(below_limit).fold(host, Bytes::min)
}

/// From a line such as `MemTotal: 16 kB` or `anon 4096`.
fn figure(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_ascii_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}
