//! Makes, finds and reads a slice's ledger.
//!
//! The ledger is the one file that a tenant can write, so it has a tmpfs to itself that is no larger than it. That is
//! mounted in the hook's mount namespace, which may be an engine's private one. From any other, the same file is
//! reached through a container that has it.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::fs::{self, File, OpenOptions};
use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuslice_model::slice::{FileId, Slice};
use gpuslice_model::units::HostPid;
use gpuslice_model::{Context, Error, Result};
use gpuslice_region::LEDGER_FILE;
use gpuslice_region::ledger::{self, LedgerFile, Usage};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, makedev, openat2, statx};
use rustix::io::Errno;

use super::layout::Store;
use crate::budget::Budget;
use crate::{cgroup, disk, process};

const FOLDER: &str = "ledger";
/// How many of a container's processes are tried. Only one that has changed its root or is exiting is no way in.
const MAX_WAYS_IN: usize = 8;

/// A path-only descriptor of a ledger.
pub struct Found {
    pub file: OwnedFd,
    /// The process in whose mount namespace it was found, if not in ours.
    pub through: Option<HostPid>,
}

/// The ledger for a container that is about to join the slice. It makes one if need be, and notes it in `slice`.
pub fn provide(store: Store, slice: &mut Slice) -> Result<Found> {
    let in_use = slice.tenants().any(|member| member.attached.is_some());
    // What a pod's last container left is kept for its peak and its refusals, unless it is damaged.
    let found = find(store, slice).filter(|found| in_use || is_whole(found));
    if let Some(found) = found {
        return Ok(found);
    }
    if in_use {
        return Err(Error::host("the ledger that the pod's containers share is lost").with_cure("restart the pod"));
    }
    let folder = store.folder(slice).join(FOLDER);
    remove(&store.folder(slice));
    disk::make_folder(&folder)?;
    let file = create(&folder).context(|| format!("cannot make the ledger's tmpfs at {}", folder.display()))?;
    slice.ledger = identity(&file);
    Ok(Found { file, through: None })
}

fn create(folder: &Path) -> std::io::Result<OwnedFd> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    let options = format!("size={},nr_inodes=8,mode=700", ledger::SIZE);
    mount(Some("gpuslice"), folder, Some("tmpfs"), flags, Some(options.as_str()))?;
    let file = File::create_new(folder.join(LEDGER_FILE))?;
    file.set_permissions(fs::Permissions::from_mode(0o666))?;
    file.set_len(ledger::SIZE as u64)?;
    file.write_all_at(&ledger::header(), 0)?;
    Ok(open_path(&folder.join(LEDGER_FILE))?)
}

/// Removes the ledger in a slice's folder. Removing a mount point also unmounts it in other namespaces.
pub(super) fn remove(slice_folder: &Path) {
    let folder = slice_folder.join(FOLDER);
    let _ = umount2(&folder, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
    let _ = fs::remove_dir(folder);
}

fn find(store: Store, slice: &Slice) -> Option<Found> {
    let wanted = slice.ledger?;
    let is_it = |file: &OwnedFd| identity(file) == Some(wanted);
    if let Some(file) = open_path(&store.folder(slice).join(FOLDER).join(LEDGER_FILE)).ok().filter(is_it) {
        return Some(Found { file, through: None });
    }
    slice.tenants().filter(|member| process::is_visible(&member.holder)).find_map(|member| {
        let attached = member.attached.as_ref()?;
        let others = std::iter::once_with(|| attached.cgroup.as_ref().and_then(cgroup::processes)).flatten().flatten();
        std::iter::once(member.holder.pid).chain(others).take(MAX_WAYS_IN).find_map(|pid| {
            let file = open_inside(pid, &attached.folder.join(LEDGER_FILE)).filter(is_it)?;
            Some(Found { file, through: Some(pid) })
        })
    })
}

fn open_path(path: &Path) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

/// A tenant may have put a file system that never answers on the way, so the path is only looked up in the kernel's
/// cache, where mount points always are.
fn open_inside(pid: HostPid, path: &Path) -> Option<OwnedFd> {
    let root = open_path(&PathBuf::from(format!("/proc/{pid}/root"))).ok()?;
    let open =
        |flags| openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT | flags);
    // A mount anywhere on the host disturbs such a lookup, and kernels before 5.12 do not have it.
    let attempts = (0..16).map(|_| open(ResolveFlags::CACHED));
    match attempts.into_iter().find(|attempt| !matches!(attempt, Err(Errno::AGAIN)))? {
        Err(Errno::INVAL) => open(ResolveFlags::NO_MAGICLINKS).ok(),
        Err(Errno::NOSYS) => crate::walk::in_root(&root, path).ok(),
        file => file.ok(),
    }
}

fn identity(file: &OwnedFd) -> Option<FileId> {
    let status = statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    Some(FileId(makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino))
}

/// Without `O_NONBLOCK`, a tenant's lease on the file would hold the caller up.
fn open_to_read(found: &Found) -> Option<File> {
    let path = format!("/proc/self/fd/{}", found.file.as_raw_fd());
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()
}

fn is_whole(found: &Found) -> bool {
    let Some(file) = open_to_read(found) else { return false };
    let mut header = [0; 16];
    file.read_exact_at(&mut header, 0).is_ok()
        && header == ledger::header()
        && file.metadata().is_ok_and(|file| file.len() == ledger::SIZE as u64)
}

/// Reads ledgers. Make a new one for each pass over the slices: it keeps the host's list of locks.
pub struct Reader<'a> {
    store: Store<'a>,
    lock_starts: OnceCell<HashSet<u64>>,
}

impl<'a> Reader<'a> {
    pub fn new(store: Store<'a>) -> Self {
        Self { store, lock_starts: OnceCell::new() }
    }

    /// What the slice says that it uses. `None` if it has no ledger yet, or has ruined it.
    pub fn usage(&self, slice: &Slice) -> Option<Usage> {
        let file = open_to_read(&find(self.store, slice)?)?;
        let open = OpenLedger { file, budget: Budget::default(), lock_starts: &self.lock_starts };
        ledger::read(&open).filter(|_| !open.budget.is_spent())
    }
}

struct OpenLedger<'a> {
    file: File,
    budget: Budget,
    lock_starts: &'a OnceCell<HashSet<u64>>,
}

impl LedgerFile for OpenLedger<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        // A short file leaves zeros, which count as nothing.
        let _ = self.file.read_exact_at(buffer, offset);
    }

    fn is_locked(&self, offset: u64) -> bool {
        const WRITE: libc::c_short = 1;
        const UNLOCKED: libc::c_short = 2;
        let mut lock = libc::flock { l_type: WRITE, l_whence: 0, l_start: offset.cast_signed(), l_len: 1, l_pid: 0 };
        self.budget.allows_a_step()
            && fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && lock.l_type != UNLOCKED
    }

    fn is_exported(&self, token: u64) -> bool {
        let list = || self.budget.excusing(lock_starts);
        !self.budget.is_spent() && self.lock_starts.get_or_init(list).contains(&token)
    }
}

/// The tokens of the host's OFD locks, from lines such as `3: OFDLCK ADVISORY READ -1 00:05:12 START END`.
fn lock_starts() -> HashSet<u64> {
    let budget = Budget::default();
    let lines = File::open("/proc/locks").into_iter().flat_map(|file| BufReader::new(file).lines());
    (lines.map_while(std::io::Result::ok).take_while(|_| budget.allows_a_step()))
        .filter(|line| line.contains("OFDLCK") && !line.contains("->"))
        .filter_map(|line| line.split_ascii_whitespace().nth_back(1)?.parse().ok())
        .map(ledger::token_of)
        .collect()
}
