//! Puts the driver where programs look that do not ask the loader: linkers, ollama, and the loaders of Vulkan, EGL and
//! OpenCL. The names are those that NVIDIA's toolkit makes.

use std::env::consts::ARCH;
use std::io;
use std::path::{Path, PathBuf};

use gpuslice_host::driver::files::{CUDA, GLX, NVML, OPTIX_DATA};
use gpuslice_host::edits::USR_BIN;
use gpuslice_model::cards::{Inventory, Manifest};

use super::mounted::{Mounted, SHOWN, or_log};
use crate::mounts::Tree;
use crate::rootfs::{Rootfs, make_link};

/// Names that programs link or open, and the libraries that they stand for.
const ALIASES: [(&str, &str); 7] = [
    ("libcuda.so", CUDA),
    ("libnvidia-ml.so", NVML),
    ("libnvcuvid.so", "libnvcuvid.so.1"),
    ("libnvidia-encode.so", "libnvidia-encode.so.1"),
    ("libnvidia-opticalflow.so", "libnvidia-opticalflow.so.1"),
    ("libnvidia-fbc.so", "libnvidia-fbc.so.1"),
    ("libGLX_indirect.so.0", GLX),
];
const ALLOCATOR: &str = "libnvidia-allocator.so.1";
const GBM_BACKEND: &str = "gbm/nvidia-drm_gbm.so";
const OPTIX_FOLDER: &str = "/usr/share/nvidia";

/// Another name of a library.
pub struct Alias {
    name: String,
    library: String,
}

/// `compat` is the version of the image's libcuda, if that is in use.
pub fn aliases(mounted: &Mounted, inventory: &Inventory, compat: Option<&str>) -> Vec<Alias> {
    // Scripts read the driver's version from these two names.
    let version = inventory.driver_version.as_str();
    let versioned = [(CUDA, compat.unwrap_or(version)), (NVML, version)]
        .map(|(library, version)| (format!("{}{version}", library.trim_end_matches('1')), library));
    (ALIASES.map(|(name, library)| (name.to_owned(), library)).into_iter().chain(versioned))
        .filter(|(name, library)| mounted.has(library) && !mounted.has(name))
        .map(|(name, library)| Alias { name, library: library.into() })
        .collect()
}

/// Every name that a library goes by.
pub fn names<'a>(mounted: &'a Mounted, aliases: &'a [Alias]) -> impl Iterator<Item = &'a String> {
    mounted.libraries.iter().chain(aliases.iter().map(|alias| &alias.name)).filter(|name| name.starts_with("lib"))
}

/// Adds to the libraries' folder all else that links will lead to.
pub fn fill(rootfs: &mut Rootfs, mounted: &Mounted, aliases: &[Alias], inventory: &Inventory) -> io::Result<()> {
    for alias in aliases {
        rootfs.link(&mounted.folder.join(&alias.name), alias.library.as_ref())?;
    }
    for (name, manifest) in manifests(mounted, inventory) {
        rootfs.replace(&mounted.folder.join(name), manifest.text.as_bytes())?;
    }
    for name in &mounted.programs {
        let program = rootfs.resolve(mounted.folder.with_file_name("bin").join(name))?;
        rootfs.mount(Tree::of_file(program)?, &mounted.folder.join(name))?;
    }
    Ok(())
}

/// Makes the links. A folder under `/usr` that is not the image's gets none: a private copy of it would lose what the
/// container writes there.
pub fn spread(rootfs: &mut Rootfs, mounted: &Mounted, aliases: &[Alias], inventory: &Inventory) {
    let folder = library_folder(rootfs);
    if rootfs.is_own(&folder) {
        let opened = rootfs.own_folder(&folder);
        for name in names(mounted, aliases) {
            // Most names are free, and then this one call is all that it takes.
            if !opened.as_ref().is_ok_and(|at| make_link(at, name.as_ref(), &Path::new(SHOWN).join(name)).is_ok()) {
                offer(rootfs, &[folder.join(name)], name);
            }
        }
    }
    if mounted.has(ALLOCATOR) {
        offer(rootfs, &[folder.join(GBM_BACKEND)], ALLOCATOR);
    }
    if mounted.has(OPTIX_DATA) {
        offer(rootfs, &[Path::new(OPTIX_FOLDER).join(OPTIX_DATA)], OPTIX_DATA);
    }
    for (name, manifest) in manifests(mounted, inventory) {
        offer(rootfs, &manifest.places, &name.to_string_lossy());
    }
    for name in &mounted.programs {
        let (path, ours) = (Path::new(USR_BIN).join(name), Path::new(SHOWN).join(name));
        let put = match (rootfs.is_own(USR_BIN.as_ref()), has_content(rootfs, &path)) {
            (false, _) => continue,
            // The image's own belongs to another driver, and would not run.
            (true, true) => rootfs.resolve(ours).and_then(|ours| rootfs.mount(Tree::of_file(ours)?, &path)).map(drop),
            (true, false) => rootfs.link(&path, &ours),
        };
        or_log(&path, put);
    }
}

/// Where the image's distribution keeps its 64-bit libraries.
pub fn library_folder(rootfs: &Rootfs) -> PathBuf {
    let multiarch = format!("lib/{ARCH}-linux-gnu");
    let has = |path: &str| rootfs.resolve(path).is_ok();
    if has(&format!("/usr/{multiarch}")) || has(&format!("/{multiarch}")) {
        return Path::new("/usr").join(multiarch);
    }
    if has("/usr/lib64") { "/usr/lib64" } else { "/usr/lib" }.into()
}

/// Links the file at the first of `places` that can take it, unless the image has its own at one: a loader that read
/// both would list each card twice.
fn offer(rootfs: &mut Rootfs, places: &[PathBuf], name: &str) {
    if places.iter().any(|place| has_content(rootfs, place)) {
        return;
    }
    let can_take = |place: &&PathBuf| place.starts_with("/etc") || place.parent().is_some_and(|at| rootfs.is_own(at));
    if let Some(place) = places.iter().find(can_take) {
        or_log(place, rootfs.link(place, &Path::new(SHOWN).join(name)));
    }
}

/// An image that was made of a container under the toolkit has an empty file where each mount was.
fn has_content(rootfs: &Rootfs, path: &Path) -> bool {
    rootfs.open_plain(path).is_some_and(|file| file.metadata().is_ok_and(|file| file.len() > 0))
}

fn manifests<'a>(mounted: &'a Mounted, inventory: &'a Inventory) -> impl Iterator<Item = (&'a Path, &'a Manifest)> {
    let given = inventory.manifests.iter().filter(|manifest| mounted.has(&manifest.library));
    given.filter_map(|manifest| Some((manifest.places.first()?.file_name()?.as_ref(), manifest)))
}
