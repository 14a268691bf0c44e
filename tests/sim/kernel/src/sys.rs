//! The system calls that the kernel's bookkeeping rests on.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::LazyLock;

/// The host's monotonic clock: a kernel's own time is in no time namespace.
pub fn monotonic_ns() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let mut fields = offsets.split_ascii_whitespace().skip(1).map(|field| field.parse().unwrap_or(0));
        fields.next().unwrap_or(0) * 1_000_000_000 + fields.next().unwrap_or(0)
    });
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec * 1_000_000_000 + time.tv_nsec - *OFFSET).unsigned_abs()
}

/// Maps the start of `file` for good. The call is raw, as a real kernel's work is not seen by interposers.
pub fn map(file: &File, length: usize) -> io::Result<*mut libc::c_void> {
    let (protection, flags) = (i64::from(libc::PROT_READ | libc::PROT_WRITE), i64::from(libc::MAP_SHARED));
    let (anywhere, fd) = (null_mut::<u8>(), i64::from(file.as_raw_fd()));
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    match unsafe { libc::syscall(libc::SYS_mmap, anywhere, length, protection, flags, fd, 0i64) } {
        -1 => Err(io::Error::last_os_error()),
        address => Ok(address as *mut libc::c_void),
    }
}

/// Keeps the locks of `file` until this process exits or execs, whatever descriptors it closes.
///
/// A forked child keeps them too, until it closes its descriptors: a real card keeps a dead parent's memory that long.
pub fn hold_for_life(file: File) -> io::Result<()> {
    let page = map(&file, 1)?;
    // SAFETY: nothing reads the page, in this process or a child.
    unsafe { libc::madvise(page, 1, libc::MADV_DONTFORK) };
    std::mem::forget(file);
    Ok(())
}

/// For starting a thread that takes none of the program's signals.
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are a valid set, and the thread's mask is put back as it was.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        result
    }
}

fn byte_lock(fd: RawFd, command: libc::c_int, kind: libc::c_int, byte: u64) -> Option<libc::flock> {
    let (l_type, l_start) = (kind.try_into().ok()?, byte.try_into().ok()?);
    let mut lock = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
    // SAFETY: both lock commands take a `flock`.
    (unsafe { libc::fcntl(fd, command, &mut lock) } == 0).then_some(lock)
}

/// Takes a lock that lasts as long as the open file behind `fd`.
pub fn try_lock(fd: RawFd, byte: u64) -> bool {
    byte_lock(fd, libc::F_OFD_SETLK, libc::F_WRLCK, byte).is_some()
}

pub fn try_shared_lock(fd: RawFd, byte: u64) -> bool {
    byte_lock(fd, libc::F_OFD_SETLK, libc::F_RDLCK, byte).is_some()
}

pub fn is_locked(file: &File, byte: u64) -> bool {
    byte_lock(file.as_raw_fd(), libc::F_OFD_GETLK, libc::F_WRLCK, byte)
        .is_none_or(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
}

fn character_device(fd: RawFd) -> Option<libc::stat> {
    // SAFETY: zeroes are a valid `stat`, which fstat only writes.
    let (result, stat) = unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut stat), stat)
    };
    (result == 0 && stat.st_mode & libc::S_IFMT == libc::S_IFCHR).then_some(stat)
}

pub fn device_number(fd: RawFd) -> Option<u64> {
    character_device(fd).map(|stat| stat.st_rdev)
}

/// Tells apart nodes of one device, whose locks are separate.
pub fn file_identity(fd: RawFd) -> Option<u64> {
    character_device(fd).map(|stat| stat.st_dev.rotate_left(32) ^ stat.st_ino)
}

/// The library that this code was linked into.
pub fn own_library() -> Option<PathBuf> {
    // SAFETY: zeroes are a valid `Dl_info`, and on success its file name is a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(own_library as *const libc::c_void, &mut info) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
