//! The limiter that this executable carries.

use std::fs::{self, OpenOptions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuslice_host::config::Config;
use gpuslice_host::{disk, lock};
use gpuslice_model::Result;

const BYTES: &[u8] = include_bytes!(env!("GPUSLICE_LIMITER"));
const MODE: u32 = 0o755;

/// Puts the limiter in the state folder under a name made from its content, and gives its path. A file is only ever
/// replaced or unlinked, never written to, so running containers keep the limiter that they have.
pub fn unpack(config: &Config) -> Result<PathBuf> {
    let mut hash = DefaultHasher::new();
    hash.write(BYTES);
    let folder = config.state_dir.join("lib");
    let path = folder.join(format!("libgpuslice-{:016x}.so", hash.finish()));
    // For a user who cannot read it the loader only warns, and the program runs with no limit.
    let has_its_mode = || fs::metadata(&path).is_ok_and(|file| file.mode() & 0o777 == MODE);
    let is_there = || has_its_mode() && read(&path).is_ok_and(|bytes| bytes == BYTES);
    if is_there() {
        return Ok(path);
    }
    let _lock = lock::take(&folder)?;
    if !is_there() {
        for older in disk::list(&folder)? {
            let _ = fs::remove_file(older);
        }
        disk::write(&path, BYTES, MODE)?;
    }
    Ok(path)
}

/// A file on which a tenant holds a lease is not waited for, and so is replaced.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}
