//! Writes a container's edits into `config.json`.

use std::path::Path;

use gpuslice_bundle::Spec;
use gpuslice_host::driver::nodes::DeviceNode;
use gpuslice_host::edits::{self, Edits};
use gpuslice_host::runtime::HOOK;
use gpuslice_model::{Context, Result};
use oci_spec::runtime::{Hook, LinuxDeviceBuilder, LinuxDeviceCgroup, LinuxDeviceType, Mount};
use serde_json::Value;

use crate::draft::{CREATE_HOOKS, Draft};

pub const MOUNTS: &str = "/mounts";
pub const DEVICES: &str = "/linux/devices";
pub const RULES: &str = "/linux/resources/devices";
const STOP_HOOKS: &str = "/hooks/poststop";

/// `spec` is what the file said before any edit.
pub fn apply(mut draft: Draft, spec: &Spec, edits: &Edits) -> Result<Value> {
    for node in &edits.nodes {
        add_node(&mut draft, spec, node)?;
    }
    for mount in &edits.mounts {
        draft.add(MOUNTS, bind(&mount.source, &mount.destination, &["bind", "ro", "nosuid", "nodev"]))?;
    }
    for (name, value) in &edits.variables {
        draft.set_variable(name, value)?;
    }
    // Ours take the place of any entries from `hooks.d`.
    for pointer in ["/hooks/prestart", CREATE_HOOKS, STOP_HOOKS] {
        draft.remove(pointer, |entry| path_at(entry, "path").ends_with(HOOK));
    }
    draft.add(STOP_HOOKS, hook(&edits.hooks.stop))?;
    draft.finish(hook(&edits.hooks.create))
}

fn add_node(draft: &mut Draft, spec: &Spec, node: &DeviceNode) -> Result<()> {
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
    draft.add(RULES, rule)?;
    let is_mounted = spec.mount_over(&node.path).is_some_and(|mount| *mount.destination() == node.path);
    if is_mounted {
        return Ok(());
    }
    draft.remove(DEVICES, |other| path_at(other, "path") == node.path);
    if spec.user_namespace && node.host_path != node.path {
        // There a runtime cannot make a node, and mounts the host's of the same path, which is not this one.
        draft.add(MOUNTS, bind(&node.host_path, &node.path, &["bind", "nosuid", "noexec"]))
    } else {
        draft.add(DEVICES, device)
    }
}

fn hook(edits::Hook { path, args, env }: &edits::Hook) -> Hook {
    let mut hook = Hook::default();
    hook.set_path(path.clone()).set_args(Some(args.clone())).set_env(Some(env.clone()));
    hook
}

pub fn bind(source: &Path, destination: &Path, options: &[&str]) -> Mount {
    let mut mount = Mount::default();
    mount.set_destination(destination.into()).set_typ(Some("bind".into())).set_source(Some(source.into()));
    mount.set_options(Some(options.iter().map(ToString::to_string).collect()));
    mount
}

pub fn path_at<'a>(entry: &'a Value, key: &str) -> &'a Path {
    Path::new(entry[key].as_str().unwrap_or_default())
}

#[cfg(test)]
pub mod tests {
    use gpuslice_host::edits::{HookSetup, edits};
    use serde_json::json;

    use super::*;
    use crate::draft::undo;

    fn edited(json: Value) -> Value {
        let mut draft = Draft::new(json);
        draft.set_variable("A", "new").unwrap();
        draft.add("/linux/devices", json!({"path": "/dev/nvidia0"})).unwrap();
        finished(draft)
    }

    pub fn finished(draft: Draft) -> Value {
        let setup = HookSetup { program: "/bin/gpuslice-hook".as_ref(), config_file: None, runtime_root: None };
        apply(draft, &Spec::default(), &edits(None, &setup)).unwrap()
    }

    #[test]
    fn undoing_restores_the_bundle_and_keeps_later_changes() {
        let original = json!({
            "process": {"env": ["A=1", "B=2", "A=3"]},
            "linux": {"devices": [], "newer": {"big": u64::MAX}},
            "hooks": {"createRuntime": [{"path": "/old/gpuslice-hook"}], "poststop": []},
        });
        let mut json = edited(original.clone());
        assert_eq!(json["process"]["env"], json!(["B=2", "A=new"]));
        assert_eq!(json["hooks"]["createRuntime"].as_array().unwrap().len(), 1);

        json["hostname"] = json!("later");
        assert!(undo(&mut json));
        assert_eq!(json.as_object_mut().unwrap().remove("hostname").unwrap(), "later");
        assert_eq!(json, original);
        assert!(!undo(&mut json));
    }

    #[test]
    fn null_parts_are_filled_in_and_wrong_ones_refused() {
        assert_eq!(edited(json!({"linux": null}))["linux"]["devices"][0]["path"], "/dev/nvidia0");
        assert!(Draft::new(json!({"linux": 3})).add("/linux/devices", 1).is_err());
    }
}
