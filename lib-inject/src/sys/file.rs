//! Descriptors: opening, mapping, reading and locking them.

use alloc::ffi::CString;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use linux_raw_sys::general::{
    AT_FDCWD, F_OFD_GETLK, F_OFD_SETLK, MADV_DONTFORK, MAP_SHARED, O_CLOEXEC, O_NOCTTY, O_RDWR, PROT_READ, PROT_WRITE,
    S_IFCHR, S_IFMT, flock, stat,
};
use syscalls::{Errno, Sysno, syscall};

/// A descriptor that may be the program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fd(pub i32);

/// A descriptor that the limiter opened, closed on drop and at `exec`.
pub struct File(Fd);

/// What `stat` says of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub filesystem: u64,
    pub inode: u64,
    pub size: u64,
    /// The device number, if it is a character device.
    pub device: Option<u64>,
}

/// An open file description's lock. It ends with the last descriptor or mapping of that description, in any process.
#[derive(Clone, Copy)]
pub enum Lock {
    Shared = 0,
    Exclusive = 1,
    None = 2,
}

impl Identity {
    /// One number for the file, whatever path led to it.
    pub fn key(self) -> u64 {
        self.filesystem.rotate_left(32) ^ self.inode
    }

    fn from(call: impl FnOnce(*mut stat) -> Result<usize, Errno>) -> Result<Self, Errno> {
        let mut found = MaybeUninit::<stat>::zeroed();
        call(found.as_mut_ptr())?;
        // SAFETY: any bytes are a stat.
        let found = unsafe { found.assume_init() };
        Ok(Self {
            filesystem: found.st_dev,
            inode: found.st_ino,
            size: found.st_size.cast_unsigned(),
            device: (found.st_mode & S_IFMT == S_IFCHR).then_some(found.st_rdev),
        })
    }
}

pub fn identity_of(path: &CStr) -> Result<Identity, Errno> {
    // SAFETY: the kernel reads a C string and writes one stat.
    Identity::from(|found| unsafe { syscall!(Sysno::newfstatat, Fd(AT_FDCWD).raw(), path.as_ptr(), found, 0) })
}

impl Fd {
    pub const STDERR: Self = Self(2);

    pub(super) fn raw(self) -> u32 {
        self.0.cast_unsigned()
    }

    pub fn identity(self) -> Result<Identity, Errno> {
        // SAFETY: the kernel writes one stat.
        Identity::from(|found| unsafe { syscall!(Sysno::fstat, self.raw(), found) })
    }

    pub fn write_at(self, bytes: &[u8], offset: u64) -> Result<(), Errno> {
        // SAFETY: the kernel reads the bytes.
        unsafe { syscall!(Sysno::pwrite64, self.raw(), bytes.as_ptr(), bytes.len(), offset) }.map(drop)
    }

    /// Sets or drops a lock, without waiting.
    pub fn lock(self, lock: Lock, start: u64, length: u64) -> Result<(), Errno> {
        self.lock_call(F_OFD_SETLK, lock, start, length).map(drop)
    }

    /// Whether another open file description locks any of these bytes.
    pub fn is_locked(self, start: u64, length: u64) -> Result<bool, Errno> {
        Ok(self.lock_call(F_OFD_GETLK, Lock::Exclusive, start, length)?.l_type != Lock::None as i16)
    }

    fn lock_call(self, command: u32, lock: Lock, start: u64, length: u64) -> Result<flock, Errno> {
        let (l_start, l_len) = (start.cast_signed(), length.cast_signed());
        let mut range = flock { l_type: lock as i16, l_whence: 0, l_start, l_len, l_pid: 0 };
        // SAFETY: the kernel reads and writes one flock.
        unsafe { syscall!(Sysno::fcntl, self.raw(), command, &raw mut range) }.map(|_| range)
    }
}

impl File {
    /// Opens a path; a file that this creates is for all users of the container, as far as the umask allows.
    pub fn open(path: &str, flags: u32) -> Result<Self, Errno> {
        let path = CString::new(path).map_err(|_| Errno::EINVAL)?;
        let flags = flags | O_CLOEXEC | O_NOCTTY;
        // SAFETY: the kernel reads a C string.
        let fd = unsafe { syscall!(Sysno::openat, Fd(AT_FDCWD).raw(), path.as_ptr(), flags, 0o666) }?;
        Ok(Self(Fd(fd.try_into().map_err(|_| Errno::EBADF)?)))
    }

    pub(super) fn from_fd(fd: Fd) -> Self {
        Self(fd)
    }

    /// Moves the descriptor off 0, 1 and 2, where a program that had closed them would write into it.
    pub fn above_stdio(self) -> Result<Self, Errno> {
        // SAFETY: takes no pointer.
        let fd = unsafe { syscall!(Sysno::fcntl, self.raw(), linux_raw_sys::general::F_DUPFD_CLOEXEC, 3) }?;
        Ok(Self(Fd(fd.try_into().map_err(|_| Errno::EBADF)?)))
    }

    pub fn read_to_end(&self) -> Result<Vec<u8>, Errno> {
        let mut content = Vec::new();
        let mut chunk = [0u8; 1024];
        loop {
            // SAFETY: the kernel writes at most the chunk's length.
            match unsafe { syscall!(Sysno::read, self.raw(), chunk.as_mut_ptr(), chunk.len()) }? {
                0 => return Ok(content),
                length => content.extend(chunk.iter().take(length)),
            }
        }
    }

    /// Maps the first `length` bytes for the rest of this process's life. A forked child does not get the mapping.
    pub fn map(&self, length: usize, writable: bool) -> Result<&'static [AtomicU64], Errno> {
        if self.identity()?.size < length as u64 {
            return Err(Errno::ENODATA);
        }
        let access = if writable { PROT_READ | PROT_WRITE } else { PROT_READ };
        // SAFETY: a new mapping at an address of the kernel's choice, which is never unmapped. Other processes change
        // it, so it is only seen as atomics.
        unsafe {
            let start = syscall!(Sysno::mmap, 0, length, access, MAP_SHARED, self.raw(), 0)?;
            syscall!(Sysno::madvise, start, length, MADV_DONTFORK)?;
            Ok(core::slice::from_raw_parts(start as *const AtomicU64, length / 8))
        }
    }
}

/// A file whose description holds this process's locks.
///
/// A mapping keeps the description while the process lives, even if the program closes every descriptor. The descriptor
/// stays open too, for a forked child: the card keeps a dead parent's memory for as long as a child has the driver's
/// descriptors, and the child loses this one at the same moment as those. If the program closes it, what was locked
/// through it stays locked until the process ends.
#[derive(Default)]
pub struct KeptFile {
    path: String,
    /// And which file that was. Never closed: the program may have closed it and reused its number.
    file: Option<(ManuallyDrop<File>, u64)>,
}

impl KeptFile {
    pub fn new(path: String) -> Self {
        Self { path, file: None }
    }

    pub fn fd(&mut self) -> Result<Fd, Errno> {
        if let Some((file, key)) = &self.file
            && file.identity().is_ok_and(|found| found.key() == *key)
        {
            return Ok(***file);
        }
        let file = File::open(&self.path, O_RDWR)?.above_stdio()?;
        file.map(8, false)?;
        let (fd, key) = (*file, file.identity()?.key());
        self.file = Some((ManuallyDrop::new(file), key));
        Ok(fd)
    }
}

impl Deref for File {
    type Target = Fd;

    fn deref(&self) -> &Fd {
        &self.0
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's own.
        let _ = unsafe { syscall!(Sysno::close, self.raw()) };
    }
}
