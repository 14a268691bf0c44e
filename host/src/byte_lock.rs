//! POSIX locks on one byte of a file. They last through `exec`, no child inherits them, and the kernel names their holder.
//!
//! Closing any descriptor of the file drops all of a process's locks on it.

#![forbid(unsafe_code)]

use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::unistd::Pid;

/// `F_RDLCK`, `F_WRLCK` and `F_UNLCK`.
#[derive(Debug, Clone, Copy)]
pub enum Mode {
    Shared = 0,
    Exclusive = 1,
    Unlocked = 2,
}

/// It neither waits nor allocates, so a forked child may call it.
pub fn set(file: impl AsFd, byte: i64, mode: Mode) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_SETLK(&request(byte, mode))).map(drop)
}

/// Another process that has a lock on the byte. In another PID namespace, it has no positive number here.
pub fn holder(file: impl AsFd, byte: i64) -> nix::Result<Option<Pid>> {
    let mut lock = request(byte, Mode::Exclusive);
    fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
    Ok((lock.l_type != Mode::Unlocked as libc::c_short).then_some(Pid::from_raw(lock.l_pid)))
}

fn request(byte: i64, mode: Mode) -> libc::flock {
    libc::flock { l_type: mode as libc::c_short, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 }
}
