//! Podman: a file of our own in `hooks.d`. There is no shim, so the hook limits the GPUs that the container has.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use gpuslice_host::config::PATH_VARIABLE;
use gpuslice_host::runtime::HOOK;
use gpuslice_model::Error;
use serde_json::{Value, json};

use crate::text::Source;
use crate::{Editor, Files, Plan, Setup, json};

/// The one folder that Podman reads with no `hooks_dir` setting.
const USUAL_FOLDER: &str = "/usr/share/containers/oci/hooks.d";
/// Old releases, and CRI-O, read this one too.
const OTHER_FOLDER: &str = "/etc/containers/oci/hooks.d";
/// Podman's own settings. A later file overrides an earlier one.
const SETTINGS: [&str; 3] = [
    "/usr/share/containers/containers.conf",
    "/etc/containers/containers.conf",
    "/etc/containers/containers.conf.d/*.conf",
];

pub struct Podman;

impl Editor for Podman {
    fn install(&self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan> {
        let file = files.source(config)?;
        let before = parse(&file)?;
        let mut entry = before.clone();
        let [(key, version), rest @ ..] = needed();
        entry[key] = version;
        entry["hook"]["path"] = json!(setup.hook);
        entry["hook"]["args"] = json!([HOOK]);
        set_config_variable(&mut entry["hook"], setup.config.as_deref());
        rest.into_iter().for_each(|(key, value)| entry[key] = value);

        let mut plan = Plan::default();
        if entry != before {
            plan.write(&file, &format!("{entry:#}\n"));
        }
        Ok(plan)
    }

    fn uninstall(&self, files: &dyn Files, config: &Path) -> Result<Plan> {
        let file = files.source(config)?;
        parse(&file)?;
        let mut plan = Plan::default();
        plan.delete(&file);
        Ok(plan)
    }

    fn registered(&self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>> {
        Ok(parse(&files.source(config)?)?["hook"]["path"].as_str().map(PathBuf::from))
    }

    fn faults(&self, files: &dyn Files, config: &Path) -> Result<Vec<String>> {
        let entry = parse(&files.source(config)?)?;
        let wrong = needed().into_iter().filter(|(key, value)| entry[key] != *value);
        Ok(wrong.map(|(key, value)| format!("`{key}` is not {value}, so a container may run with no limit")).collect())
    }
}

/// Our file in a folder that Podman reads. From any other the hook would never run, and no container have its limit.
pub fn hook_file(files: &dyn Files) -> Result<PathBuf> {
    let candidates: Vec<PathBuf> = hook_folders(files)?.iter().map(|folder| folder.join("gpuslice.json")).collect();
    // Of two files with one name, Podman takes that in the later folder.
    let existing = candidates.iter().rfind(|file| matches!(files.read(file), Ok(Some(_))));
    let file = existing.or(candidates.last()).cloned();
    file.ok_or_else(|| {
        Error::host("hooks_dir in containers.conf is empty, so Podman runs no hook")
            .with_cure("name a folder there")
            .into()
    })
}

/// Every hook that Podman may read, whatever its name.
pub fn all_hook_files(files: &dyn Files) -> Vec<PathBuf> {
    let mut folders = BTreeSet::from_iter(hook_folders(files).unwrap_or_default());
    folders.extend([USUAL_FOLDER, OTHER_FOLDER].map(PathBuf::from));
    folders.iter().flat_map(|folder| files.glob(&folder.join("*.json")).unwrap_or_default()).collect()
}

fn hook_folders(files: &dyn Files) -> Result<Vec<PathBuf>> {
    let mut folders = vec![USUAL_FOLDER.into()];
    for pattern in SETTINGS {
        for path in files.glob(pattern.as_ref())? {
            let settings: toml_edit::DocumentMut =
                files.source(&path)?.text.parse().with_context(|| format!("cannot read {}", path.display()))?;
            let Some(list) = settings.get("engine").and_then(|engine| engine.get("hooks_dir")?.as_array()) else {
                continue;
            };
            // With the entry `{append = true}`, a list adds to the earlier one.
            if !list
                .iter()
                .any(|entry| entry.as_inline_table().and_then(|it| it.get("append")?.as_bool()) == Some(true))
            {
                folders.clear();
            }
            folders.extend(list.iter().filter_map(|entry| entry.as_str()).map(PathBuf::from));
        }
    }
    Ok(folders)
}

/// `when` cannot match a variable, and a request that the hook never sees would run with no limit.
fn needed() -> [(&'static str, Value); 3] {
    [("version", json!("1.0.0")), ("when", json!({"always": true})), ("stages", json!(["createRuntime", "poststop"]))]
}

/// The hook's variables, as `NAME=value`.
pub fn variables(files: &dyn Files, config: &Path) -> Result<Vec<String>> {
    Ok(serde_json::from_value(parse(&files.source(config)?)?["hook"]["env"].take()).unwrap_or_default())
}

/// A `hooks.d` file holds one hook, so one that holds another's is not ours to change.
fn parse(file: &Source) -> Result<Value> {
    let path = file.path.display();
    if file.path.extension().is_none_or(|extension| extension != "json") {
        bail!(
            Error::host(format!("Podman reads only *.json files in hooks.d, so not {path}"))
                .with_cure("name a file such as hooks.d/gpuslice.json")
        );
    }
    let entry = json::parse(file)?;
    if entry != json!({}) && !entry["hook"]["path"].as_str().is_some_and(|hook| hook.ends_with(HOOK)) {
        bail!(
            Error::host(format!("{path} holds something other than gpuslice's hook, and is left as it is"))
                .with_cure("name a new file in hooks.d")
        );
    }
    Ok(entry)
}

fn set_config_variable(hook: &mut Value, config: Option<&str>) {
    let mut variables = hook["env"].as_array().cloned().unwrap_or_default();
    variables.retain(|variable| !variable.as_str().is_some_and(|text| text.starts_with(&format!("{PATH_VARIABLE}="))));
    variables.extend(config.map(|config| json!(format!("{PATH_VARIABLE}={config}"))));
    if !variables.is_empty() || hook.get("env").is_some() {
        hook["env"] = variables.into();
    }
}

#[cfg(test)]
mod tests {
    use crate::Engine;
    use crate::testing::Host;

    const CONFIG: &str = "/usr/share/containers/oci/hooks.d/gpuslice.json";

    #[test]
    fn another_tools_hook_is_neither_replaced_nor_removed() {
        let mut host = Host::with(&[(CONFIG, r#"{"hook": {"path": "/usr/bin/other"}}"#)]);
        assert!(host.install(Engine::Podman).unwrap_err().to_string().contains("other than gpuslice's hook"));
        assert!(host.uninstall(Engine::Podman).is_err());
    }

    #[test]
    fn a_hook_that_misses_containers_is_a_fault_that_install_mends() {
        let entry = r#"{"version": "1.0.0", "hook": {"path": "/gpuslice-hook"}, "when": {}, "stages": ["poststop"]}"#;
        let mut host = Host::with(&[(CONFIG, entry)]);
        assert_eq!(host.faults(Engine::Podman).len(), 2);
        host.install(Engine::Podman).unwrap();
        assert_eq!(host.faults(Engine::Podman).len(), 0);
    }

    #[test]
    fn the_hook_goes_into_a_folder_that_podman_reads() {
        let mut host = Host::with(&[
            ("/etc/containers/containers.conf", "[engine]\nhooks_dir = ['/old']"),
            ("/etc/containers/containers.conf.d/10-hooks.conf", "[engine]\nhooks_dir = ['/a', '/b']"),
        ]);
        host.install(Engine::Podman).unwrap();
        assert!(host.text("/b/gpuslice.json").contains("gpuslice-hook"));
    }

    #[test]
    fn a_timeout_set_by_hand_stays() {
        let mut host = Host::with(&[(CONFIG, r#"{"hook": {"path": "/old/gpuslice-hook", "timeout": 9}}"#)]);
        host.install(Engine::Podman).unwrap();
        assert!(host.text(CONFIG).contains("\"timeout\": 9"));
        assert_eq!(host.registered(Engine::Podman).as_deref(), Some("/usr/bin/gpuslice-hook"));
    }
}
