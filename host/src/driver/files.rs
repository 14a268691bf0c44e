//! Finds the driver's libraries and programs.

#![forbid(unsafe_code)]

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use gpuslice_model::cards::{DriverFile, Location};
use gpuslice_model::{Error, Result};

use crate::ld_cache;

pub const CUDA: &str = "libcuda.so.1";
pub const NVML: &str = "libnvidia-ml.so.1";

/// What compute and video programs open, by name. A name that ends in a dot is followed by the driver's version.
const LIBRARIES: [&str; 11] = [
    CUDA,
    "libcuda.so",
    NVML,
    "libnvidia-ptxjitcompiler.so.1",
    "libnvidia-nvvm.so.4",
    "libnvidia-nvvm70.so.4",
    "libnvidia-gpucomp.so.",
    "libnvidia-tileiras.so.",
    "libcudadebugger.so.1",
    "libnvcuvid.so.1",
    "libnvidia-encode.so.1",
];
const PROGRAMS: [&str; 1] = ["nvidia-smi"];
/// Where NVIDIA's driver container shows its files.
const DRIVER_CONTAINER: &str = "/run/nvidia/driver";

/// `last_seen` is tried last: it may have come from an `LD_LIBRARY_PATH` that this process lacks.
pub fn locate(driver_root: Option<&Path>, last_seen: Option<&Path>) -> Result<Location> {
    let roots = driver_root.map_or(vec!["/".into(), DRIVER_CONTAINER.into()], |root: &Path| vec![root.to_owned()]);
    let has_nvml = |folder: &PathBuf| library_in(folder, NVML).is_some();
    let usual = roots.iter().find_map(|root| Some((root.clone(), usual_folders(root).find(has_nvml)?)));
    let unusual = || {
        let folders = loader_folders().into_iter().chain(last_seen.map(PathBuf::from));
        Some(("/".into(), folders.filter(|_| driver_root.is_none()).find(has_nvml)?))
    };
    let (root, libraries) = usual.or_else(unusual).ok_or_else(|| {
        let roots = roots.iter().map(|root| root.display().to_string()).collect::<Vec<_>>().join(" or ");
        Error::host(format!("no NVIDIA driver: {NVML} is in no usual folder under {roots}"))
            .with_cure("install the driver, or set driver_root in the config file")
    })?;
    let on_host = driver_root.is_none() && Path::new("/dev/nvidiactl").exists();
    Ok(Location { nodes: if on_host { "/dev".into() } else { root.join("dev") }, root, libraries })
}

/// The file behind a library's name.
pub fn library(location: &Location, name: &str) -> Result<PathBuf> {
    library_in(&location.libraries, name).ok_or_else(|| {
        let folder = location.libraries.display();
        Error::host(format!("{name} is missing from {folder}")).with_cure("install the driver's compute libraries")
    })
}

/// The libraries that a container gets. Drivers differ in which they have.
pub fn all_libraries(location: &Location, version: &str) -> Vec<DriverFile> {
    let find = |name: &str| {
        let name = if name.ends_with('.') { format!("{name}{version}") } else { name.into() };
        // The driver's own version comes first: the bare `libcuda.so` may be the toolkit's stub.
        let versioned = format!("{}.so.{version}", name.split(".so").next()?);
        let linked = if name == "libcuda.so" { CUDA } else { &name };
        let path = [&versioned, linked].iter().find_map(|name| location.libraries.join(name).canonicalize().ok())?;
        Some(DriverFile { name, path })
    };
    LIBRARIES.into_iter().filter_map(find).collect()
}

pub fn all_programs(location: &Location) -> Vec<DriverFile> {
    let find = |name: &str| Some(DriverFile { name: name.into(), path: program(location, name)? });
    PROGRAMS.into_iter().filter_map(find).collect()
}

pub fn program(location: &Location, name: &str) -> Option<PathBuf> {
    let folders = [location.libraries.join("../bin"), location.root.join("usr/bin"), location.root.join("bin")];
    folders.iter().find_map(|folder| folder.join(name).canonicalize().ok())
}

fn usual_folders(root: &Path) -> impl Iterator<Item = PathBuf> {
    let multiarch = [format!("usr/lib/{ARCH}-linux-gnu"), format!("usr/lib/{ARCH}-linux-gnu/nvidia/current")];
    let plain = ["usr/lib64", "lib64", "usr/local/nvidia/lib64", "usr/local/nvidia/lib", "usr/lib", "lib"];
    // Debian links only some libraries into the multiarch folder, and keeps all of them below it.
    multiarch.into_iter().rev().chain(plain.map(String::from)).map(move |folder| root.join(folder))
}

/// Where the host's loader would look.
fn loader_folders() -> Vec<PathBuf> {
    let cache = ld_cache::parse(&fs::read(ld_cache::PATH).unwrap_or_default());
    let cached = cache.iter().filter(|entry| entry.name == NVML && entry.is_native());
    let variable = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    (std::env::split_paths(&variable).filter(|folder| folder.is_absolute() && !folder.ends_with("stubs")))
        .chain(cached.filter_map(|entry| Some(Path::new(&entry.path).parent()?.into())))
        .collect()
}

/// `libx.so.1`, or where `ldconfig` never made that link, `libx.so.580.95.05`.
fn library_in(folder: &Path, name: &str) -> Option<PathBuf> {
    let versioned = || {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let files = fs::read_dir(folder).ok()?.flatten();
        let files = files.filter(|file| file.file_name().to_string_lossy().starts_with(stem));
        files.filter_map(|file| file.path().canonicalize().ok()).max()
    };
    folder.join(name).canonicalize().ok().or_else(versioned)
}
