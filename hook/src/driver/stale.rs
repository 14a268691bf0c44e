//! Covers an image's libraries of another driver, where a program would find them before the right ones.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use gpuslice_bundle::Spec;
use gpuslice_host::driver::files::{CUDA, NVML};
use gpuslice_host::ld_cache::Entry;
use gpuslice_model::requirement::version;

use super::mounted::{SHOWN, or_log};
use super::{compat, links};
use crate::mounts::link;
use crate::rootfs::Rootfs;

/// A bound on the work that a container's variables and cache can ask for.
const MAX_FOLDERS: usize = 64;

/// `in_use` is the version of the libcuda that the container gets.
pub fn cover(rootfs: &Rootfs, spec: &Spec, names: &[&String], cached: &[Entry], in_use: &str) {
    let usual = links::library_folder(rootfs);
    let searched = spec.variables.get("LD_LIBRARY_PATH").into_iter().flat_map(std::env::split_paths);
    let cached = cached.iter().filter(|entry| entry.is_native() && [CUDA, NVML].contains(&entry.name.as_str()));
    let folders: BTreeSet<PathBuf> = [usual.clone(), compat::FOLDER.into()]
        .into_iter()
        .chain(searched.map(|folder| spec.cwd.join(folder)))
        .chain(cached.filter_map(|entry| Some(Path::new(&entry.path).parent()?.into())))
        .take(MAX_FOLDERS)
        .collect();
    for folder in &folders {
        if !rootfs.resolve(folder).is_ok_and(|folder| rootfs.is_in_layer(&folder)) {
            continue;
        }
        for name in names {
            let path = folder.join(name);
            // A newer compat driver in a folder of the image's choice, or a wrapper, is meant to come first.
            let is_wrong = |file: File| is_one_of(&file, name) && (*folder == usual || is_stale(&file, in_use));
            if rootfs.open_plain(&path).is_some_and(is_wrong) {
                or_log(&path, rootfs.cover(&path, &Path::new(SHOWN).join(name)));
            }
        }
    }
}

/// A link may lead to another maker's library, as `libGLX_indirect.so.0` does to Mesa's.
fn is_one_of(file: &File, name: &str) -> bool {
    let stem = name.split(".so").next().unwrap_or(name);
    fs::read_link(link(file))
        .is_ok_and(|path| path.file_name().is_some_and(|own| own.to_string_lossy().starts_with(stem)))
}

/// Empty, as a mount point that was committed, or of an older driver, which cannot work with a newer module.
fn is_stale(file: &File, in_use: &str) -> bool {
    let own_version = || {
        let path = fs::read_link(link(file)).ok()?;
        version(path.file_name()?.to_str()?.split_once(".so.").map(|(_, text)| text).filter(|text| text.contains('.'))?)
    };
    file.metadata().is_ok_and(|file| file.len() == 0) || own_version().is_some_and(|own| Some(own) < version(in_use))
}
