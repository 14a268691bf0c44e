//! Makes and finds the files that a tenant can write: the ledger and the swap file.
//!
//! Each has a tmpfs to itself that is no larger than it. That is mounted in the hook's mount namespace, which may be an
//! engine's private one. From any other, the same file is reached through a container that has it.

use std::fs::{self, File, OpenOptions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuslice_model::slice::{FileId, Slice};
use gpuslice_model::units::HostPid;
use gpuslice_model::{Context, Result};
use nix::libc;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, makedev, openat2, statx};
use rustix::io::Errno;

use super::layout::Store;
use crate::{cgroup, disk, process};

/// How many of a container's processes are tried. Only one that has changed its root or is exiting is no way in.
const MAX_WAYS_IN: usize = 8;

/// One of those files.
pub(super) struct Writable {
    /// Also that of its tmpfs, in the slice's folder.
    pub name: &'static str,
    /// Of a new one.
    pub size: usize,
    pub header: fn() -> [u8; 16],
}

/// A path-only descriptor of such a file.
pub struct Found {
    pub file: OwnedFd,
    /// The process in whose mount namespace it was found, if not in ours.
    pub through: Option<HostPid>,
}

impl Writable {
    /// Makes it anew.
    pub fn create(&self, store: Store, slice: &Slice) -> Result<Found> {
        let folder = store.folder(slice).join(self.name);
        self.remove(&store.folder(slice));
        disk::make_folder(&folder)?;
        let create = || -> std::io::Result<OwnedFd> {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            let options = format!("size={},nr_inodes=8,mode=700", self.size);
            mount(Some("gpuslice"), &folder, Some("tmpfs"), flags, Some(options.as_str()))?;
            let file = File::create_new(folder.join(self.name))?;
            file.set_permissions(fs::Permissions::from_mode(0o666))?;
            file.set_len(self.size as u64)?;
            file.write_all_at(&(self.header)(), 0)?;
            Ok(open_path(&folder.join(self.name))?)
        };
        let file = create().context(|| format!("cannot make the {}'s tmpfs at {}", self.name, folder.display()))?;
        Ok(Found { file, through: None })
    }

    /// Removing a mount point also unmounts it in other namespaces.
    pub fn remove(&self, slice_folder: &Path) {
        let folder = slice_folder.join(self.name);
        let _ = umount2(&folder, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        let _ = fs::remove_dir(folder);
    }

    pub fn find(&self, store: Store, slice: &Slice, wanted: FileId) -> Option<Found> {
        let is_it = |file: &OwnedFd| identity(file) == Some(wanted);
        if let Some(file) = open_path(&store.folder(slice).join(self.name).join(self.name)).ok().filter(is_it) {
            return Some(Found { file, through: None });
        }
        slice.tenants().filter(|member| process::is_visible(&member.holder)).find_map(|member| {
            let attached = member.attached.as_ref()?;
            let others = std::iter::once_with(|| attached.cgroup.as_ref().and_then(cgroup::processes));
            std::iter::once(member.holder.pid).chain(others.flatten().flatten()).take(MAX_WAYS_IN).find_map(|pid| {
                let file = open_inside(pid, &attached.folder.join(self.name)).filter(is_it)?;
                Some(Found { file, through: Some(pid) })
            })
        })
    }

    /// Its length, if it still starts as a new one does.
    pub fn length_if_marked(&self, found: &Found) -> Option<u64> {
        let (file, mut header) = (found.open(false)?, [0; 16]);
        file.read_exact_at(&mut header, 0).ok().filter(|()| header == (self.header)())?;
        file.metadata().ok().map(|file| file.len())
    }
}

impl Found {
    pub(super) fn identity(&self) -> Option<FileId> {
        identity(&self.file)
    }

    /// Without `O_NONBLOCK`, a tenant's lease on the file would hold the caller up.
    pub(super) fn open(&self, to_write: bool) -> Option<File> {
        OpenOptions::new().read(true).write(to_write).custom_flags(libc::O_NONBLOCK).open(link(&self.file)).ok()
    }
}

/// A path for an open file.
pub(super) fn link(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub(super) fn open_path(path: &Path) -> rustix::io::Result<OwnedFd> {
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
