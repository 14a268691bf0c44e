//! Lists the driver in the loader's cache, where it is found whatever the environment.
//!
//! A mount over the cache would make the container's own `ldconfig` fail, and entries in the file would outlast the
//! driver. So the cache becomes a link into [`SHOWN`]: the mount there has ours, and the folder below it the image's.

use std::io;
use std::path::{Path, PathBuf};

use gpuslice_host::ld_cache::{self, Entry};

use super::links::{Alias, names};
use super::mounted::{Mounted, SHOWN, or_log};
use crate::mounts::Tree;
use crate::rootfs::Rootfs;

const NAME: &str = "ld.so.cache";
const LARGEST: u64 = 8 << 20;
/// Keeps the driver in the cache when the container runs `ldconfig`. The first file wins, and images have names such as
/// `00-cuda-compat.conf` and `000_cuda.conf`. This comes before them in any locale.
const LOADER_CONFIG: &str = "/etc/ld.so.conf.d/0-000-gpuslice.conf";

/// The image's entries, of which it keeps a copy below the mount. Call it before that is made.
pub fn of_the_image(rootfs: &mut Rootfs) -> io::Result<Vec<Entry>> {
    let mut bytes = rootfs.read(ld_cache::PATH, LARGEST)?;
    let (ours, theirs): (Vec<_>, Vec<_>) =
        ld_cache::parse(&bytes).into_iter().partition(|entry| Path::new(&entry.path).starts_with(SHOWN));
    // The container's `ldconfig` has listed them, in an earlier run.
    if !ours.is_empty() {
        bytes = ld_cache::merge(Vec::new(), theirs.clone());
    }
    let copy = Path::new(SHOWN).join(NAME);
    if rootfs.is_own(Path::new("/etc")) && rootfs.read(&copy, LARGEST).is_ok_and(|kept| kept != bytes) {
        rootfs.replace(&copy, &bytes)?;
    }
    Ok(theirs)
}

/// Writes the cache that has both, and gives its path.
pub fn write(rootfs: &mut Rootfs, mounted: &Mounted, aliases: &[Alias], theirs: &[Entry]) -> io::Result<PathBuf> {
    let entry = |name: &String| Entry::native(name.clone(), format!("{SHOWN}/{name}"));
    let ours = names(mounted, aliases).map(entry).collect();
    let path = mounted.folder.join(NAME);
    rootfs.replace(&path, &ld_cache::merge(ours, theirs.into()))?;
    Ok(path)
}

/// Has the loader read the cache that was written.
pub fn switch(rootfs: &mut Rootfs, written: &Path) -> io::Result<()> {
    match rootfs.link(ld_cache::PATH.as_ref(), &Path::new(SHOWN.trim_start_matches("/etc/")).join(NAME)) {
        // It is a mount already, so one more does no harm.
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            rootfs.mount(Tree::of_file(rootfs.resolve(written)?)?, ld_cache::PATH.as_ref())?;
        }
        linked => linked?,
    }
    let config = Path::new(LOADER_CONFIG);
    if config.parent().is_some_and(|parent| rootfs.resolve(parent).is_ok()) {
        or_log(config, rootfs.replace(config, format!("{SHOWN}\n").as_bytes()));
    }
    Ok(())
}
