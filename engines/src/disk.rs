//! The host's files, which a container that installs gpuslice sees under a folder of its own.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuslice_model::Error;

use crate::{Change, Files};

/// Linux's own bound on the links in one path.
const MAX_LINKS: usize = 40;

pub struct Disk {
    root: PathBuf,
}

impl Disk {
    pub fn new(root: &Path) -> Result<Self> {
        Ok(Self { root: root.canonicalize().with_context(|| format!("cannot open {}", root.display()))? })
    }

    /// Whether these are this process's own files, so that a program which it runs sees the same.
    pub fn is_own(&self) -> bool {
        self.root == Path::new("/")
    }

    /// Where this process finds the host's `path`. Links are followed as the host would, so a linked config stays a link.
    pub fn locate(&self, path: &Path) -> Result<PathBuf> {
        let (mut found, mut rest, mut links) = (self.root.clone(), path.to_owned(), 0);
        loop {
            let mut components = rest.components();
            let Some(next) = components.next() else { return Ok(found) };
            let mut after = components.as_path().to_owned();
            match next {
                Component::RootDir => found.clone_from(&self.root),
                Component::ParentDir if found != self.root => drop(found.pop()),
                Component::Normal(name) => match fs::read_link(found.join(name)) {
                    Ok(target) => (after, links) = (target.join(after), links + 1),
                    Err(_) => found.push(name),
                },
                _ => {}
            }
            ensure!(links <= MAX_LINKS, "{} is a loop of symbolic links", path.display());
            rest = after;
        }
    }

    /// Makes one change, and returns the backup that holds what was there.
    pub fn apply(&self, change: &Change, backup_folder: &Path) -> Result<Option<PathBuf>> {
        let path = self.locate(&change.path)?;
        if self.read(&change.path)?.as_deref() != change.before.as_deref().map(str::as_bytes) {
            let cause = format!("another program has just changed {}", change.path.display());
            return Err(Error::unavailable(cause).with_cure("run the command again").into());
        }
        let like = fs::metadata(&path).ok();
        let backup = match &change.before {
            Some(before) => Some(self.back_up(&change.path, before, backup_folder, like.as_ref())?),
            None => None,
        };
        match &change.after {
            Some(after) if change.executable => replace(&path, after, None, 0o755),
            Some(after) => replace(&path, after, like.as_ref(), 0o644),
            // The name itself goes: a link left dangling would stop the engine.
            None => fs::remove_file(self.locate(&change.path.with_file_name(""))?.join(file_name(&change.path))),
        }
        .map_err(|error| failure("write", &change.path, &error))?;
        Ok(backup)
    }

    /// Takes back a change that was made.
    pub fn revert(&self, change: &Change) -> Result<()> {
        let path = self.locate(&change.path)?;
        match &change.before {
            Some(before) => replace(&path, before, fs::metadata(&path).ok().as_ref(), 0o644),
            None => fs::remove_file(&path),
        }
        .map_err(|error| failure("restore", &change.path, &error))
    }

    /// An earlier backup is never overwritten, and is used again when it holds the same.
    fn back_up(&self, original: &Path, content: &str, folder: &Path, like: Option<&fs::Metadata>) -> Result<PathBuf> {
        let mut number = 1;
        loop {
            let backup = folder.join(format!("{}.gpuslice-backup-{number}", file_name(original)));
            match self.read(&backup)? {
                Some(held) if held != content.as_bytes() => number += 1,
                Some(_) => return Ok(backup),
                None => {
                    replace(&self.locate(&backup)?, content, like, 0o600)
                        .map_err(|error| failure("write", &backup, &error))?;
                    return Ok(backup);
                }
            }
        }
    }
}

impl Files for Disk {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match fs::read(self.locate(path)?) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failure("read", path, &error)),
        }
    }

    fn is_executable(&self, path: &Path) -> bool {
        self.locate(path).is_ok_and(|path| gpuslice_host::runtime::is_executable(&path))
    }

    fn glob(&self, pattern: &Path) -> Result<Vec<PathBuf>> {
        let is_fixed = |folder: &&Path| !folder.to_string_lossy().contains(['*', '?', '[']);
        let fixed = pattern.ancestors().find(is_fixed).unwrap_or(Path::new("/"));
        let folder = self.locate(fixed)?;
        let located = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern.strip_prefix(fixed)?);
        let mut paths = Vec::new();
        for found in glob::glob(&located.to_string_lossy()).with_context(|| format!("in {}", pattern.display()))? {
            let found = found?;
            if !found.is_dir() {
                paths.push(fixed.join(found.strip_prefix(&folder)?));
            }
        }
        Ok(paths)
    }
}

/// Writes a file by rename, so that an engine reads the old or the new content and never a part. It gets the owner and
/// mode of `like`, or else `mode`.
fn replace(path: &Path, content: &str, like: Option<&fs::Metadata>, mode: u32) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new().prefix(".gpuslice-").tempfile_in(folder)?;
    file.write_all(content.as_bytes())?;
    if let Some(like) = like {
        fchown(file.as_file(), Some(like.uid()), Some(like.gid()))?;
    }
    file.as_file().set_permissions(Permissions::from_mode(like.map_or(mode, MetadataExt::mode)))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn failure(verb: &str, path: &Path, error: &io::Error) -> anyhow::Error {
    let because = |cause: &str| Error::host(format!("cannot {verb} {}: {cause}", path.display()));
    match error.kind() {
        ErrorKind::PermissionDenied => because("permission denied").with_cure("run this as root"),
        ErrorKind::ResourceBusy => because("it is a mount point").with_cure("mount its folder, not the file"),
        ErrorKind::IsADirectory => because("it is a folder").with_cure("name a file"),
        _ => because(&error.to_string()),
    }
    .into()
}
