//! Finds the programs that ours hand over to.

#![forbid(unsafe_code)]

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpuslice_model::{Context, Error, Result};

pub const SHIM: &str = "gpuslice-runtime";
pub const HOOK: &str = "gpuslice-hook";
/// By this argument, followed by the runtime's `--root`, the shim tells the hook which container it reserved for.
pub const ROOT_ARGUMENT: &str = "--runtime-root=";
/// Engines start a runtime with a short `PATH` or none.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The runtime that the shim hands each call to. `configured` is the config's `runtime`.
pub fn next(configured: Option<&Path>) -> Result<PathBuf> {
    let runtime = match configured {
        Some(runtime) => which(runtime).ok_or_else(|| {
            Error::host(format!("the config's runtime, {}, is not a program on this host", runtime.display()))
                .with_cure("correct it")
        }),
        None => which("runc".as_ref()).or_else(|| which("crun".as_ref())).ok_or_else(|| {
            Error::host("neither runc nor crun is installed")
                .with_cure("install one, or set runtime in the config file")
        }),
    }?;
    if runtime.canonicalize().is_ok_and(|real| real.ends_with(SHIM)) {
        return Err(
            Error::host(format!("the next runtime, {}, is {SHIM} itself", runtime.display())).with_cure("name runc")
        );
    }
    Ok(runtime)
}

/// Whether the runtime is NVIDIA's, which adds GPUs and the driver's files by itself.
pub fn is_toolkit(runtime: &Path) -> bool {
    let is_named = |path: &Path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("nvidia-container-runtime"))
    };
    is_named(runtime) || runtime.canonicalize().is_ok_and(|real| is_named(&real))
}

/// One of our executables, which are installed in one folder.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe().context(|| "cannot find this executable")?.with_file_name(name);
    which(&path)
        .ok_or_else(|| Error::host(format!("{} is missing", path.display())).with_cure("install gpuslice again"))
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// A bare name is looked for in `PATH`, and then in the usual folders.
pub fn which(program: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // The working directory may be a bundle, so only absolute folders count. Joining keeps an absolute `program`.
    let folders = std::env::split_paths(&path).chain(std::env::split_paths(USUAL_PATH));
    folders.filter(|folder| folder.is_absolute()).map(|folder| folder.join(program)).find(|path| is_executable(path))
}
