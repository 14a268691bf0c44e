//! Gives a container exactly its slice's cards, and the driver's files unless something else does.

use std::path::{Path, PathBuf};

use gpuslice_bundle::foreign;
use gpuslice_bundle::{GRANT_MOUNTS, Spec, VISIBLE_DEVICES, Via, card_minor};
use gpuslice_host::driver::nodes::{self, DeviceNode};
use gpuslice_model::cards::DriverFile;
use gpuslice_model::cards::{Card, Inventory};
use gpuslice_model::slice::{Container, Slice};
use gpuslice_model::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};
use oci_spec::runtime::{LinuxDeviceBuilder, LinuxDeviceCgroup, LinuxDeviceType, Mount};
use serde_json::Value;

use crate::edit::Edit;
use crate::seccomp;

const MOUNTS: &str = "/mounts";
const DEVICES: &str = "/linux/devices";
const RULES: &str = "/linux/resources/devices";

pub fn add(
    edit: &mut Edit,
    spec: &Spec,
    container: &Container,
    via: Via,
    slice: &Slice,
    inventory: &Inventory,
) -> Result<()> {
    let cards = slice.gpus.iter().map(|gpu| inventory.card(gpu.uuid)).collect::<Result<Vec<_>>>()?;
    seccomp::deny_unmarked(edit, spec)?;
    remove_other_cards(edit, spec, &cards);
    // Even where NVIDIA's hook makes the nodes: a rule that is not in the spec is lost at `systemctl daemon-reload`.
    for node in nodes::needed(&inventory.location, &cards)? {
        add_node(edit, spec, &node)?;
    }

    let mounts_driver = |mount: &Mount| {
        let name = mount.destination().file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libcuda.so") || mount.destination() == Path::new("/usr/local/nvidia")
    };
    let has_driver = spec.mounts.iter().any(mounts_driver);
    let by_toolkit = !has_driver && (via == Via::ShimBeforeToolkit || spec.has_toolkit_hook());
    // The toolkit must add these cards and no other, or where the driver is already there, nothing.
    edit.remove(MOUNTS, |mount| path_at(mount, "destination").starts_with(GRANT_MOUNTS) && !by_toolkit);
    if by_toolkit {
        let uuids: Vec<String> = cards.iter().map(|card| card.uuid.to_string()).collect();
        edit.set_variable(VISIBLE_DEVICES, &uuids.join(","))?;
        rename_grant_mounts(edit, spec, &uuids)?;
    } else if spec.variables.contains_key(VISIBLE_DEVICES) {
        edit.set_variable(VISIBLE_DEVICES, "void")?;
    }
    if !has_driver && !by_toolkit {
        add_driver(edit, spec, container, inventory)?;
    }

    if let Some(others) = foreign::preload_without_hami(&spec.variables) {
        edit.set_variable("LD_PRELOAD", &others)?;
    }
    Ok(())
}

fn remove_other_cards(edit: &mut Edit, spec: &Spec, cards: &[&Card]) {
    let is_other = |path: &Path| card_minor(path).is_some_and(|minor| cards.iter().all(|card| card.minor != minor));
    for device in spec.devices.iter().filter(|device| is_other(device.path())) {
        edit.remove(RULES, |rule| {
            rule["allow"] == true && rule["major"] == device.major() && rule["minor"] == device.minor()
        });
    }
    edit.remove(DEVICES, |device| is_other(path_at(device, "path")));
    edit.remove(MOUNTS, |mount| is_other(path_at(mount, "destination")));
}

fn add_node(edit: &mut Edit, spec: &Spec, node: &DeviceNode) -> Result<()> {
    let device = LinuxDeviceBuilder::default()
        .path(&node.path)
        .typ(LinuxDeviceType::C)
        .major(node.major.cast_signed())
        .minor(node.minor.cast_signed())
        .file_mode(0o666u32)
        .build()
        .context(|| format!("cannot describe {}", node.path.display()))?;
    let mut rule = LinuxDeviceCgroup::from(&device);
    rule.set_access(Some("rw".into()));
    let listed = spec
        .devices
        .iter()
        .any(|other| (other.path(), other.major(), other.minor()) == (device.path(), device.major(), device.minor()));
    if listed {
        return Ok(());
    }
    edit.add(RULES, rule)?;
    let is_mounted = spec.mount_over(&node.path).is_some_and(|mount| *mount.destination() == node.path);
    if is_mounted {
        return Ok(());
    }
    edit.remove(DEVICES, |other| path_at(other, "path") == node.path);
    if spec.user_namespace && node.host_path != node.path {
        // There a runtime cannot make a node, and mounts the host's of the same path, which is not this one.
        edit.add(MOUNTS, bind(&node.host_path, node.path.clone(), &["bind", "nosuid", "noexec"]))
    } else {
        edit.add(DEVICES, device)
    }
}

/// The toolkit prefers these mounts to the variable, so they must name the same cards.
fn rename_grant_mounts(edit: &mut Edit, spec: &Spec, uuids: &[String]) -> Result<()> {
    if !spec.mounts.iter().any(|mount| mount.destination().starts_with(GRANT_MOUNTS)) {
        return Ok(());
    }
    edit.remove(MOUNTS, |mount| path_at(mount, "destination").starts_with(GRANT_MOUNTS));
    let named = |uuid| bind("/dev/null".as_ref(), Path::new(GRANT_MOUNTS).join(uuid), &["bind", "ro"]);
    uuids.iter().try_for_each(|uuid| edit.add(MOUNTS, named(uuid)))
}

/// The libraries go to a folder of ours, whatever the image's layout; the hook enters them in the loader's cache.
fn add_driver(edit: &mut Edit, spec: &Spec, container: &Container, inventory: &Inventory) -> Result<()> {
    let mount = |edit: &mut Edit, file: &DriverFile, folder: &Path| {
        edit.add(MOUNTS, bind(&file.path, folder.join(&file.name), &["bind", "ro", "nosuid", "nodev"]))
    };
    for library in &inventory.libraries {
        mount(edit, library, &spec.driver_folder().join("lib"))?;
    }
    // A mount point in a `/usr/bin` that is not the image's would be made in the host's own folder.
    let writable =
        statvfs(&container.bundle.join(&spec.root)).is_ok_and(|root| !root.flags().contains(FsFlags::ST_RDONLY));
    let is_hosts = container.bundle.join(&spec.root).canonicalize().is_ok_and(|root| root == Path::new("/"));
    for program in &inventory.programs {
        if finds_hosts_own(spec, program) {
            continue;
        }
        if writable && !is_hosts && spec.mount_over(Path::new("/usr/bin").join(&program.name)).is_none() {
            mount(edit, program, "/usr/bin".as_ref())?;
        } else {
            let folder = spec.driver_folder().join("bin");
            mount(edit, program, &folder)?;
            if let Some(path) = spec.variables.get("PATH") {
                edit.set_variable("PATH", &format!("{}:{path}", folder.display()))?;
            }
        }
    }
    Ok(())
}

/// Whether the container has the program where the host has it, and in its `PATH`, as under `gpuslice run`.
fn finds_hosts_own(spec: &Spec, program: &DriverFile) -> bool {
    let in_place = |mount: &Mount| mount.source().as_ref() == Some(mount.destination());
    let mut folders = spec.variables.get("PATH").into_iter().flat_map(std::env::split_paths);
    spec.mount_over(&program.path).is_some_and(in_place)
        && folders.any(|folder| folder.join(&program.name) == program.path)
}

fn bind(source: &Path, destination: PathBuf, options: &[&str]) -> Mount {
    let mut mount = Mount::default();
    mount.set_destination(destination).set_typ(Some("bind".into())).set_source(Some(source.into()));
    mount.set_options(Some(options.iter().map(ToString::to_string).collect()));
    mount
}

fn path_at<'a>(entry: &'a Value, key: &str) -> &'a Path {
    Path::new(entry[key].as_str().unwrap_or_default())
}
