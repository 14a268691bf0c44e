//! The limiter that this executable carries.

#![forbid(unsafe_code)]

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;

use gpuslice_node::Result;
use gpuslice_node::config::Config;
use gpuslice_node::state::disk;

const BYTES: &[u8] = include_bytes!(env!("GPUSLICE_LIMITER"));

/// Puts the limiter in the state folder under a name made from its content, and gives its path. A file is only ever
/// replaced or unlinked, never written to, so running containers keep the limiter that they have.
pub fn unpack(config: &Config) -> Result<PathBuf> {
    let mut hash = DefaultHasher::new();
    hash.write(BYTES);
    let folder = config.state_dir.join("lib");
    let path = folder.join(format!("libgpuslice-{:016x}.so", hash.finish()));
    let is_there = || fs::read(&path).is_ok_and(|bytes| bytes == BYTES);
    if is_there() {
        return Ok(path);
    }
    let _lock = disk::lock(&folder)?;
    if !is_there() {
        for older in disk::list(&folder)? {
            let _ = fs::remove_file(older);
        }
        disk::write(&path, BYTES, 0o755)?;
    }
    Ok(path)
}
