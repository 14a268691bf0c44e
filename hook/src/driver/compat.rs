//! An image's compat driver: a newer libcuda that works with some older kernel modules.
//!
//! It makes the same requests of the kernel as the host's, so the limiter holds it alike.

use std::fs;
use std::io;
use std::path::Path;

use gpuslice_model::cards::{Inventory, driver_branch};
use gpuslice_model::requirement::version;
use gpuslice_model::units::Uuid;
use serde_json::Value;

use super::mounted::Mounted;
use crate::elf;
use crate::mounts::{self, Tree, link};
use crate::rootfs::Rootfs;

pub const FOLDER: &str = "/usr/local/cuda/compat";
const MAX_ENTRIES: usize = 64;
/// On these it gives error 804, where the host's libcuda still runs programs of its own major version.
const CONSUMER_BRANDS: [&str; 2] = ["GeForce", "Titan"];

pub struct Compat {
    pub version: String,
    /// The version of CUDA that it has, if it says.
    pub cuda: Option<String>,
    files: Vec<String>,
}

impl Compat {
    /// The image's, if it is newer than the host's driver and works with that and the cards.
    pub fn find(rootfs: &Rootfs, inventory: &Inventory, cards: &[Uuid]) -> Option<Self> {
        let folder = rootfs.resolve(FOLDER).ok().filter(|folder| rootfs.is_in_layer(folder))?;
        let entries = fs::read_dir(link(&folder)).ok()?.take(MAX_ENTRIES).flatten();
        let files: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let versions = files.iter().filter_map(|name| name.strip_prefix("libcuda.so."));
        let own = versions.max_by_key(|text| version(text))?.to_owned();
        let library = rootfs.open_plain(format!("{FOLDER}/libcuda.so.{own}"))?;
        library.metadata().ok().filter(|file| file.len() > 0)?;

        let (note, branch) = (note(&library), driver_branch(&inventory.driver_version)?);
        let fits_driver = match note["driver"].as_array() {
            Some(branches) => branches.contains(&branch.into()) && version(&own) > version(&inventory.driver_version),
            None => driver_branch(&own)? > branch,
        };
        let mut brands = cards.iter().filter_map(|card| inventory.traits.brand.get(card));
        let fits_cards = !brands.any(|brand| CONSUMER_BRANDS.iter().any(|consumer| brand.starts_with(consumer)));
        let cuda = note["CUDA version"].as_str().map(String::from);
        (fits_driver && fits_cards).then_some(Self { version: own, cuda, files })
    }

    /// Puts its libraries in the place of the host's, so that every way to the driver leads to the same one.
    pub fn mount(&self, rootfs: &mut Rootfs, mounted: &mut Mounted) -> io::Result<()> {
        let suffix = format!(".so.{}", self.version);
        for file in self.files.iter().filter(|name| name.starts_with("lib") && name.contains(".so.")) {
            // It is opened by the name that the host's has, which the image need not have a link for.
            let stem = file.strip_suffix(&suffix).map(|stem| format!("{stem}.so."));
            let is_soname = |name: &&String| {
                stem.as_ref().and_then(|stem| name.strip_prefix(stem)).is_some_and(|rest| !rest.contains('.'))
            };
            let name = mounted.libraries.iter().find(is_soname).unwrap_or(file).clone();
            let Some(library) = rootfs.open_plain(Path::new(FOLDER).join(file)) else { continue };
            // The runtime makes the root read-only later, and that would not reach this mount.
            mounts::make_read_only(&rootfs.mount(Tree::of_file(library)?, &mounted.folder.join(&name))?)?;
            if !mounted.has(&name) {
                mounted.libraries.push(name);
            }
        }
        Ok(())
    }
}

/// The JSON in `.note.cuda.fwd_compatibility`, which lists the branches that it works with. Null if there is none.
fn note(library: &fs::File) -> Value {
    let parse = |section: Vec<u8>| {
        let texts = section.split(|&byte| byte == 0).filter(|text| text.starts_with(b"{"));
        texts.filter_map(|text| serde_json::from_slice::<Value>(text).ok()).find(|note| note["driver"].is_array())
    };
    elf::notes(library).into_iter().find_map(parse).unwrap_or_default()
}
