//! `openat2` with `RESOLVE_IN_ROOT`, for kernels before 5.6, such as Ubuntu 20.04's.
//!
//! The kernel is given one name at a time and follows no link. `..` goes back to a descriptor that was reached from
//! the root, so a folder that is renamed meanwhile cannot lead out of it.

#![forbid(unsafe_code)]

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, fstat, openat, readlinkat};
use rustix::io::Errno;

const NO_FOLLOW: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// The kernel's own bound.
const MAX_SYMLINKS: usize = 40;

/// A path-only descriptor of what a process with the root `root` would find at `path`.
pub fn in_root(root: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let mut trail: Vec<OwnedFd> = Vec::new();
    let (mut rest, mut symlinks) = (path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let Some(next) = components.next() else { return trail.pop().map_or_else(|| root.try_clone(), Ok) };
        let mut after = components.as_path().to_owned();
        let here = trail.last().unwrap_or(root);
        match next {
            Component::RootDir => trail.clear(),
            Component::ParentDir if kind(here)? != FileType::Directory => return Err(Errno::NOTDIR.into()),
            Component::ParentDir => drop(trail.pop()),
            Component::Normal(name) => {
                let file = openat(here, name, NO_FOLLOW, Mode::empty())?;
                if kind(&file)? != FileType::Symlink {
                    trail.push(file);
                } else if symlinks < MAX_SYMLINKS {
                    symlinks += 1;
                    let target = readlinkat(&file, "", Vec::new())?;
                    after = PathBuf::from(OsString::from_vec(target.into_bytes())).join(after);
                } else {
                    return Err(Errno::LOOP.into());
                }
            }
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
}

pub fn kind(file: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode))
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_with;
    use std::os::unix::fs::symlink;
    use std::{env, fs};

    use rustix::fs::{ResolveFlags, open, openat2};

    use super::*;

    #[test]
    fn it_finds_what_the_kernel_finds() {
        let outside = tempfile::tempdir().unwrap();
        let top = outside.path().join("root");
        fs::create_dir_all(top.join("etc/deep")).unwrap();
        fs::write(top.join("etc/file"), "").unwrap();
        fs::write(outside.path().join("file"), "").unwrap();
        let links = [("absolute", "/etc"), ("up", "../../.."), ("etc/relative", "deep"), ("loop", "loop")];
        for (name, target) in links.into_iter().chain([("host", outside.path().to_str().unwrap())]) {
            symlink(target, top.join(name)).unwrap();
        }

        let root = open(&top, OFlags::PATH, Mode::empty()).unwrap();
        let outcome = |file: io::Result<OwnedFd>| file.map(|file| fstat(file).unwrap().st_ino).map_err(|e| e.kind());
        let names = ["", "/", ".", "..", "etc", "file", "deep", "absolute", "up", "relative", "loop", "host", "none"];
        for path in names.iter().flat_map(|a| names.iter().flat_map(move |b| names.map(|c| format!("{a}/{b}/{c}")))) {
            // A `Path` forgets a last `/` or `.`, which the hook never writes.
            let path: PathBuf = Path::new(&path).components().collect();
            let mut tries = repeat_with(|| openat2(&root, &path, OFlags::PATH, Mode::empty(), ResolveFlags::IN_ROOT));
            // The kernel gives no answer if any process renamed or mounted something meanwhile.
            let kernels = match tries.find(|file| !matches!(file, Err(Errno::AGAIN))).unwrap() {
                Err(Errno::NOSYS) => {
                    assert!(env::var_os("CI").is_none(), "CI allows no skip, and this kernel has no openat2");
                    return eprintln!("skipped: this kernel has no openat2 to compare with");
                }
                file => file.map_err(io::Error::from),
            };
            assert_eq!(outcome(in_root(&root, &path)), outcome(kernels), "{}", path.display());
        }
    }
}
