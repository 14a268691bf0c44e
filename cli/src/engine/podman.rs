//! Podman: a file of our own in `hooks.d`. There is no shim, so the hook limits the GPUs that the container has.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use gpuslice_node::config::PATH_VARIABLE;
use gpuslice_node::runtime::HOOK;
use serde_json::{Value, json};

use super::text::Source;
use super::{Editor, Files, Plan, Setup, json};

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
        bail!("Podman reads only *.json files in hooks.d, so not {path}; name a file such as hooks.d/gpuslice.json");
    }
    let entry = json::parse(file)?;
    if entry != json!({}) && !entry["hook"]["path"].as_str().is_some_and(|hook| hook.ends_with(HOOK)) {
        bail!("{path} holds something other than gpuslice's hook, and is left as it is; name a new file in hooks.d");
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
    use super::super::Engine;
    use super::super::testing::Host;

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
    fn a_timeout_set_by_hand_stays() {
        let mut host = Host::with(&[(CONFIG, r#"{"hook": {"path": "/old/gpuslice-hook", "timeout": 9}}"#)]);
        host.install(Engine::Podman).unwrap();
        assert!(host.text(CONFIG).contains("\"timeout\": 9"));
        assert_eq!(host.registered(Engine::Podman).as_deref(), Some("/usr/bin/gpuslice-hook"));
    }
}
