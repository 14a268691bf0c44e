//! The limiter that this executable carries.

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuslice_host::{disk, lock};
use gpuslice_model::Result;

const BYTES: &[u8] = include_bytes!(env!("GPUSLICE_LIMITER"));
const NAME: &str = concat!("libgpuslice-", env!("GPUSLICE_LIMITER_HASH"), ".so");
const MODE: u32 = 0o755;

/// Puts the limiter in the state folder under a name made from its content, and gives its path. A file is only ever
/// replaced or unlinked, never written to, so running containers keep the limiter that they have.
pub fn unpack(state_dir: &Path) -> Result<PathBuf> {
    let folder = state_dir.join("lib");
    let path = folder.join(NAME);
    let is_there = || is_intact(&path).unwrap_or(false);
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
fn is_intact(path: &Path) -> io::Result<bool> {
    let mut file = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
    let facts = file.metadata()?;
    // For a user who cannot read it the loader only warns, and the program runs with no limit.
    if facts.mode() & 0o777 != MODE || facts.len() != BYTES.len() as u64 {
        return Ok(false);
    }
    // A buffer for all of it would cost more in page faults than the reading does.
    let mut buffer = [0; 16 << 10];
    for wanted in BYTES.chunks(buffer.len()) {
        let found = &mut buffer[..wanted.len()];
        file.read_exact(found)?;
        if found != wanted {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_intact_only_with_every_byte_and_no_more() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(NAME);
        let passes = |bytes: &[u8]| {
            disk::write(&path, bytes, MODE).unwrap();
            is_intact(&path).unwrap()
        };
        assert!(passes(BYTES));
        assert!(!passes(&[BYTES, b"\0"].concat()));
        for at in [0, BYTES.len() / 2, BYTES.len() - 1] {
            let mut damaged = BYTES.to_vec();
            damaged[at] ^= 1;
            assert!(!passes(&damaged), "{at}");
        }
    }
}
