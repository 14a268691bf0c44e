//! Finds the driver's libraries and programs.

#![forbid(unsafe_code)]

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use gpuslice_model::capability::Capability;
use gpuslice_model::cards::{DriverFile, Location};
use gpuslice_model::{Error, Result};

use crate::ld_cache;

pub const CUDA: &str = "libcuda.so.1";
pub const NVML: &str = "libnvidia-ml.so.1";

pub const OPENCL: &str = "libnvidia-opencl.so.1";
/// It is Vulkan's driver too.
pub const GLX: &str = "libGLX_nvidia.so.0";
pub const EGL: &str = "libEGL_nvidia.so.0";
/// The weights of OptiX's denoiser, which go with the libraries.
pub const OPTIX_DATA: &str = "nvoptix.bin";

/// What programs open, by name. A name that ends in a dot is followed by the driver's version.
const LIBRARIES: [(Capability, &[&str]); 3] =
    [(Capability::Base, &BASE), (Capability::Graphics, &GRAPHICS), (Capability::Ngx, &["libnvidia-ngx.so.1"])];
const BASE: [&str; 17] = [
    CUDA,
    OPENCL,
    "libnvidia-ptxjitcompiler.so.1",
    "libnvidia-nvvm.so.4",
    "libnvidia-nvvm70.so.4",
    "libnvidia-gpucomp.so.",
    "libnvidia-tileiras.so.",
    "libnvidia-pkcs11.so.",
    "libnvidia-pkcs11-openssl3.so.",
    "libcudadebugger.so.1",
    NVML,
    "libnvidia-cfg.so.1",
    "libnvidia-nscq.so.2",
    "libnvcuvid.so.1",
    "libnvidia-encode.so.1",
    "libnvidia-opticalflow.so.1",
    "libvdpau_nvidia.so.1",
];
const GRAPHICS: [&str; 22] = [
    GLX,
    EGL,
    "libGLESv1_CM_nvidia.so.1",
    "libGLESv2_nvidia.so.2",
    "libnvidia-eglcore.so.",
    "libnvidia-glcore.so.",
    "libnvidia-glsi.so.",
    "libnvidia-glvkspirv.so.",
    "libnvidia-tls.so.",
    "libnvidia-rtcore.so.",
    "libnvidia-present.so.",
    "libnvidia-vulkan-producer.so.",
    "libnvidia-wayland-client.so.",
    "libnvoptix.so.1",
    "libnvidia-allocator.so.1",
    "libnvidia-api.so.1",
    "libnvidia-fbc.so.1",
    "libnvidia-egl-gbm.so.1",
    "libnvidia-egl-wayland.so.1",
    "libnvidia-egl-wayland2.so.1",
    "libnvidia-egl-xcb.so.1",
    "libnvidia-egl-xlib.so.1",
];
/// The node by which a folder of the driver's nodes is known.
pub(super) const CONTROL: &str = "nvidiactl";
const PROGRAMS: [&str; 1] = ["nvidia-smi"];
/// Where NVIDIA's driver container shows its files.
const DRIVER_CONTAINER: &str = "/run/nvidia/driver";
/// Where GKE and NixOS keep the libraries.
const HOSTS_OWN_FOLDERS: [&str; 2] = ["home/kubernetes/bin/nvidia/lib64", "run/opengl-driver/lib"];

/// `last_seen` is tried last: it may have come from an `LD_LIBRARY_PATH` that this process lacks.
pub fn locate(driver_root: Option<&Path>, last_seen: Option<&Path>) -> Result<Location> {
    let roots = driver_root.map_or(vec!["/".into(), DRIVER_CONTAINER.into()], |root: &Path| vec![root.to_owned()]);
    refuse_wsl(&roots[0])?;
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
    Ok(Location { nodes: nodes_folder(&root, driver_root.is_some()), root, libraries })
}

/// The nodes need not lie with the libraries. After a boot there may be none yet, and NVML makes them in `/dev`.
fn nodes_folder(root: &Path, is_configured: bool) -> PathBuf {
    let (own, hosts) = (root.join("dev"), PathBuf::from("/dev"));
    let order = if is_configured { [&own, &hosts] } else { [&hosts, &own] };
    let with_nodes = order.into_iter().find(|folder| folder.join(CONTROL).exists());
    with_nodes.unwrap_or(if own.is_dir() { &own } else { &hosts }).clone()
}

/// There libcuda talks to Windows through `/dev/dxg`, and makes none of the requests that the limiter reads.
fn refuse_wsl(root: &Path) -> Result<()> {
    let nodes = nodes_folder(root, true);
    if nodes.join("dxg").exists() && !nodes.join(CONTROL).exists() {
        return Err(Error::host(
            "this host is WSL2, whose GPU is reached through /dev/dxg, where no limit can be held",
        )
        .with_cure("use a host with NVIDIA's Linux driver"));
    }
    Ok(())
}

/// The file behind a library's name.
pub fn library(location: &Location, name: &str) -> Result<PathBuf> {
    library_in(&location.libraries, name).ok_or_else(|| {
        let folder = location.libraries.display();
        Error::host(format!("{name} is missing from {folder}")).with_cure("install the driver's compute libraries")
    })
}

/// The libraries that a container can get. Drivers differ in which they have.
pub fn all_libraries(location: &Location, version: &str) -> Vec<DriverFile> {
    let (main, multiarch) = (&location.libraries, location.root.join(format!("usr/lib/{ARCH}-linux-gnu")));
    let find = |capability, name: &str| {
        let name = if name.ends_with('.') { format!("{name}{version}") } else { name.into() };
        // The driver's own version comes first: a link may be left from another.
        let versioned = format!("{}.so.{version}", name.split(".so").next()?);
        let mut paths = vec![main.join(&versioned), main.join(&name)];
        paths.extend(name.contains("vdpau").then(|| main.join("vdpau").join(&versioned)));
        // Debian keeps those that have a version in their name, or belong to no one driver, in the usual folder.
        paths.extend(main.starts_with(&multiarch).then(|| multiarch.join(&name)));
        let path = paths.iter().find(|path| path.exists())?.canonicalize().ok()?;
        Some(DriverFile { name, path, capability })
    };
    let names = LIBRARIES.iter().flat_map(|&(capability, names)| names.iter().map(move |name| (capability, name)));
    let optix = shared(location, &format!("nvidia/{OPTIX_DATA}"));
    let optix = optix.map(|path| DriverFile { name: OPTIX_DATA.into(), path, capability: Capability::Graphics });
    names.filter_map(|(capability, name)| find(capability, name)).chain(optix).collect()
}

pub fn all_programs(location: &Location) -> Vec<DriverFile> {
    let find = |name: &str| {
        Some(DriverFile { name: name.into(), path: program(location, name)?, capability: Capability::Base })
    };
    PROGRAMS.into_iter().filter_map(find).collect()
}

/// One of the driver's files that most hosts have below `/usr/share`.
pub(super) fn shared(location: &Location, path: &str) -> Option<PathBuf> {
    let beside = location.libraries.parent().into_iter().flat_map(|top| [top.join("share"), top.into()]);
    let usual = ["etc", "usr/local/share", "usr/share"].map(|folder| location.root.join(folder));
    beside.chain(usual).map(|folder| folder.join(path)).find(|path| path.exists())?.canonicalize().ok()
}

pub fn program(location: &Location, name: &str) -> Option<PathBuf> {
    let folders = [location.libraries.join("../bin"), location.root.join("usr/bin"), location.root.join("bin")];
    folders.iter().find_map(|folder| folder.join(name).canonicalize().ok())
}

fn usual_folders(root: &Path) -> impl Iterator<Item = PathBuf> {
    let multiarch = [format!("usr/lib/{ARCH}-linux-gnu"), format!("usr/lib/{ARCH}-linux-gnu/nvidia/current")];
    let plain = ["usr/lib64", "lib64", "usr/local/nvidia/lib64", "usr/local/nvidia/lib", "usr/lib", "lib"];
    // Debian links only some libraries into the multiarch folder, and keeps all of them below it.
    multiarch
        .into_iter()
        .rev()
        .chain(plain.into_iter().chain(HOSTS_OWN_FOLDERS).map(String::from))
        .map(move |folder| root.join(folder))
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
