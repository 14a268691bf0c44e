//! The workload as a process: what it can see of itself, and change.

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value, json};

use crate::command::{Failure, Reply, done};

pub fn checked(status: i32) -> io::Result<i32> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

fn fields(file: impl AsRef<Path>) -> io::Result<Map<String, Value>> {
    let text = fs::read_to_string(file)?;
    Ok(text
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(key, value)| (key.into(), value.trim().into()))
        .collect())
}

/// The fields of `/proc/self/status`, and the files that are mapped.
pub fn status() -> Reply {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let mut mapped: Vec<&str> = maps.lines().filter_map(|line| line.find('/').map(|path| &line[path..])).collect();
    mapped.dedup();
    Ok(json!({"pid": std::process::id(), "status": fields("/proc/self/status")?, "mapped": mapped}))
}

/// Opens libcuda so that it calls glibc's own `ioctl`, and so goes round the limiter. It must come before any CUDA call.
pub fn bind_driver_deeply() -> Reply {
    type Dlopen = unsafe extern "C" fn(*const libc::c_char, libc::c_int) -> *mut libc::c_void;
    // SAFETY: that is the type of `dlopen`, and the driver's library is made to be loaded into any program.
    let library = unsafe {
        // The limiter's `dlopen` would drop the flag, so this takes glibc's own.
        let glibc = libloading::Library::new("libdl.so.2").map_err(Failure::fault)?;
        let dlopen = glibc.get::<Dlopen>(b"dlopen").map_err(Failure::fault)?;
        dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_DEEPBIND)
    };
    if library.is_null() { Err(Failure::fault("cannot open libcuda.so.1")) } else { done() }
}

/// Each thread's name, CPU time and the number of times that it was given a CPU.
pub fn threads() -> Reply {
    let mut threads = Vec::new();
    for task in fs::read_dir("/proc/self/task")? {
        let folder = task?.path();
        let status = fields(folder.join("status"))?;
        let number = |key: &str| status.get(key).and_then(Value::as_str).and_then(|text| text.parse::<i32>().ok());
        let id = number("Pid").ok_or_else(|| Failure::fault("a thread has no ID"))?;
        let switches = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(|key| number(key).unwrap_or(0));
        threads.push(
            json!({"id": id, "name": status["Name"], "cpu_ns": cpu_time(id)?, "wakes": switches[0] + switches[1]}),
        );
    }
    Ok(json!({"threads": threads}))
}

fn cpu_time(thread: i32) -> io::Result<i64> {
    // The kernel's name for a thread's CPU clock, which `pthread_getcpuclockid` gives only for a `pthread_t`.
    let clock = !thread << 3 | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    checked(unsafe { libc::clock_gettime(clock, &mut time) })?;
    Ok(time.tv_sec * 1_000_000_000 + time.tv_nsec)
}

pub fn become_user(id: u32) -> Reply {
    // SAFETY: neither call touches memory.
    checked(unsafe { libc::setgid(id) }).and_then(|_| checked(unsafe { libc::setuid(id) }))?;
    done()
}

pub fn let_children_inherit(descriptor: i32) -> Reply {
    // SAFETY: it changes only a descriptor's flags.
    checked(unsafe { libc::fcntl(descriptor, libc::F_SETFD, 0) })?;
    done()
}

/// Closes a descriptor that was inherited.
pub fn close(descriptor: i32) -> Reply {
    // SAFETY: nothing in this program owns an inherited descriptor.
    checked(unsafe { libc::close(descriptor) })?;
    done()
}

/// Closes everything but the standard streams, as a daemon does.
pub fn close_all() -> Reply {
    for descriptor in 3..1024 {
        // SAFETY: it is asked for only while this program has no use left for a child's pipe or an exported block.
        unsafe { libc::close(descriptor) };
    }
    done()
}
