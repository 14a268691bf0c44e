//! Has a container's loaders find the driver's libraries.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpuslice_bundle::Spec;
use gpuslice_host::driver::files::CUDA;
use gpuslice_host::ld_cache;

use crate::mounts::Tree;
use crate::rootfs::Rootfs;

/// Where the cache says that they are. A sandbox often makes a new `/dev`, but has this folder if it has the cache.
/// The shim cannot mount them here: the runtime would make the mount points in an `/etc` that may be the host's.
const BESIDE_THE_CACHE: &str = "/etc/.gpuslice-driver";
const LARGEST_CACHE: u64 = 8 << 20;
/// Keeps the driver in the loader's cache when the container runs `ldconfig`.
const LOADER_CONFIG: &str = "/etc/ld.so.conf.d/00-gpuslice.conf";
const NIX_STORE: &str = "/nix/store";
/// Nix's loader reads no cache of ours. Its programs that link the driver have this folder in their search path.
const NIX_DRIVER: &str = "/run/opengl-driver/lib";

/// Adds the libraries that the shim mounted to the loader's cache, where they are found whatever the environment.
/// The cache is replaced and not mounted over, or the container's own `ldconfig` would fail.
pub fn list(rootfs: &mut Rootfs, spec: &Spec) -> io::Result<()> {
    let (mounted, folder) = (spec.driver_folder().join("lib"), Path::new(BESIDE_THE_CACHE));
    let paths = spec.mounts.iter().map(|mount| mount.destination()).filter(|path| path.parent() == Some(&mounted));
    let entry = |path: &PathBuf| {
        let name = path.file_name()?.to_str()?;
        Some(ld_cache::Entry::native(name.into(), format!("{BESIDE_THE_CACHE}/{name}")))
    };
    let ours: Vec<_> = paths.filter_map(entry).collect();
    if ours.is_empty() {
        return Ok(());
    }
    let show_at = |rootfs: &mut Rootfs, path: &Path| rootfs.mount(Tree::of_file(rootfs.resolve(&mounted)?)?, path);
    show_at(rootfs, folder)?;
    if rootfs.resolve(NIX_STORE).is_ok()
        && rootfs.resolve(Path::new(NIX_DRIVER).join(CUDA)).is_err()
        && let Err(error) = show_at(rootfs, NIX_DRIVER.as_ref())
    {
        log::info!("cannot put the driver in {NIX_DRIVER}: {error}");
    }

    let old = rootfs.read(ld_cache::PATH, LARGEST_CACHE)?;
    let new = ld_cache::merge(ours, ld_cache::parse(&old));
    if new == old {
        return Ok(());
    }
    match rootfs.replace(ld_cache::PATH.as_ref(), &new) {
        // It is a mount already, so one more does no harm.
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            rootfs.replace(&mounted.join("ld.so.cache"), &new)?;
            rootfs.mount(Tree::of_file(rootfs.resolve(mounted.join("ld.so.cache"))?)?, ld_cache::PATH.as_ref())?;
        }
        replaced => replaced?,
    }
    let config = Path::new(LOADER_CONFIG);
    if config.parent().is_some_and(|parent| rootfs.resolve(parent).is_ok())
        && let Err(error) = rootfs.replace(config, &[folder.as_os_str().as_bytes(), b"\n"].concat())
    {
        log::info!("cannot write {LOADER_CONFIG}: {error}");
    }
    Ok(())
}
