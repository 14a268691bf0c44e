//! The files by which the loaders of Vulkan, EGL and OpenCL learn of the driver.

#![forbid(unsafe_code)]

use std::env::consts::ARCH;
use std::fs;

use gpuslice_model::cards::{DriverFile, Location, Manifest};
use serde_json::{Value, json};

use super::files::{self, EGL, GLX, OPENCL};

const EGL_PLATFORMS: [(&str, &str); 5] = [
    ("09_nvidia_wayland2.json", "libnvidia-egl-wayland2.so.1"),
    ("10_nvidia_wayland.json", "libnvidia-egl-wayland.so.1"),
    ("15_nvidia_gbm.json", "libnvidia-egl-gbm.so.1"),
    ("20_nvidia_xcb.json", "libnvidia-egl-xcb.so.1"),
    ("20_nvidia_xlib.json", "libnvidia-egl-xlib.so.1"),
];

/// Those for the libraries that the host has, each with the places in which its loader looks, the toolkit's first.
pub fn all(location: &Location, libraries: &[DriverFile]) -> Vec<Manifest> {
    let has = |name: &str| libraries.iter().any(|library| library.name == name);
    let manifest = |tops: &[&str], path: &str, library: &str, text: String| Manifest {
        places: tops.iter().map(|top| format!("{top}/{path}").into()).collect(),
        library: library.into(),
        text,
    };
    let names = |library: &str| json!({"file_format_version": "1.0.0", "ICD": {"library_path": library}}).to_string();
    let egl = |path: &str, library: &str| manifest(&["/usr/share", "/etc"], path, library, names(library));

    let mut all = vec![
        manifest(&["/etc"], "OpenCL/vendors/nvidia.icd", OPENCL, format!("{OPENCL}\n")),
        egl("glvnd/egl_vendor.d/10_nvidia.json", EGL),
    ];
    all.extend(EGL_PLATFORMS.map(|(name, library)| egl(&format!("egl/egl_external_platform.d/{name}"), library)));
    // Vulkan's say which version of it the driver has, so they come from the host.
    for stem in ["vulkan/icd.d/nvidia_icd", "vulkan/implicit_layer.d/nvidia_layers"].into_iter().filter(|_| has(GLX)) {
        let mut paths = [format!("{stem}.json"), format!("{stem}.{ARCH}.json")].into_iter();
        let text = paths.find_map(|path| portable(&fs::read(files::shared(location, &path)?).ok()?));
        all.extend(text.map(|text| manifest(&["/etc", "/usr/share"], &format!("{stem}.json"), GLX, text)));
    }
    all.retain(|manifest| has(&manifest.library));
    all
}

/// With each library's bare name, since some hosts' have a path that a container lacks.
fn portable(bytes: &[u8]) -> Option<String> {
    fn strip(value: &mut Value) {
        if let Some(Value::String(path)) = value.get_mut("library_path") {
            path.drain(..path.rfind('/').map_or(0, |slash| slash + 1));
        }
        match value {
            Value::Object(fields) => fields.values_mut().for_each(strip),
            Value::Array(items) => items.iter_mut().for_each(strip),
            _ => {}
        }
    }
    let mut value = serde_json::from_slice(bytes).ok()?;
    strip(&mut value);
    Some(value.to_string())
}
