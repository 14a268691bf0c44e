//! containerd's config as the daemon reads it: the main file, then its imports.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Result, bail};
use gpuslice_model::Error;
use serde_json::Value;

use crate::text::Source;
use crate::{Files, toml};

/// The plugin that holds CRI's runtime handlers in a config of this version.
pub fn cri_plugin(version: u64) -> &'static str {
    if version < 3 { "io.containerd.grpc.v1.cri" } else { "io.containerd.cri.v1.runtime" }
}

/// The keys that lead to a runtime handler.
pub fn handler_path(version: u64, name: &str) -> [&str; 5] {
    ["plugins", cri_plugin(version), "containerd", "runtimes", name]
}

pub struct Part {
    pub file: Source,
    pub settings: Value,
}

/// The main file first; a later part overrides an earlier one.
pub struct Config {
    pub parts: Vec<Part>,
}

impl Config {
    pub fn read(files: &dyn Files, main: &Path) -> Result<Self> {
        let mut parts: Vec<Part> = Vec::new();
        let mut pending = VecDeque::from([main.to_owned()]);
        while let Some(path) = pending.pop_front() {
            if parts.iter().any(|part| part.file.path == path) {
                continue;
            }
            let file = files.source(&path)?;
            let settings = toml::parse(&file)?;
            for import in settings["imports"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                let import = path_clean::clean(path.with_file_name("").join(import));
                if import.to_string_lossy().contains('*') {
                    pending.extend(files.glob(&import)?);
                } else {
                    pending.push_back(import);
                }
            }
            parts.push(Part { file, settings });
        }
        Ok(Self { parts })
    }

    pub fn main(&self) -> &Part {
        &self.parts[0]
    }

    /// The config's version. `None` is a file that names none and would mean the same as version 2.
    pub fn version(&self) -> Result<Option<u64>> {
        let Part { file, settings } = self.main();
        let at = |key: &str| {
            let line = file.text.lines().position(|line| line.trim_start_matches([' ', '\t', '[']).starts_with(key));
            line.map_or(1, |index| index + 1)
        };
        let names_plugins = |key: &&str| match &settings[*key] {
            Value::Array(list) => !list.is_empty(),
            Value::Object(table) => !table.is_empty(),
            _ => false,
        };
        let cure = "write a newer one with `containerd config migrate` (or `containerd config default`)";
        let too_old = |key, why: &str| {
            Err(Error::host(format!("{}, line {}: {why}", file.path.display(), at(key))).with_cure(cure).into())
        };
        match &settings["version"] {
            Value::Null => match ["plugins", "disabled_plugins", "required_plugins"].into_iter().find(names_plugins) {
                Some(key) => too_old(
                    key,
                    &format!(
                        "with no `version`, containerd reads `{key}` as config version 1, which gpuslice does not edit"
                    ),
                ),
                None => Ok(None),
            },
            version => match version.as_u64() {
                Some(1) => too_old("version", "gpuslice does not edit config version 1"),
                Some(version @ 2..=4) => Ok(Some(version)),
                _ => bail!(file.fault_on(at("version"), &format!("version = {version} is none of 2, 3 and 4"))),
            },
        }
    }

    /// The last part with CRI's table. Before containerd 2.1 it replaces that table of every earlier part.
    pub fn cri_part(&self, version: u64) -> &Part {
        let has_cri = |part: &&Part| part.settings["plugins"].get(cri_plugin(version)).is_some();
        self.parts.iter().rev().find(has_cri).unwrap_or(self.main())
    }

    /// The value at `path`, with the parts' tables merged as containerd does from 2.1.
    pub fn merged(&self, path: &[&str]) -> Value {
        let mut merged = Value::Null;
        self.parts
            .iter()
            .filter_map(|part| toml::get(&part.settings, path))
            .for_each(|value| merge(&mut merged, value));
        merged
    }

    pub fn default_handler_name(&self, version: u64) -> String {
        let name = self.merged(&["plugins", cri_plugin(version), "containerd", "default_runtime_name"]);
        name.as_str().unwrap_or("runc").to_owned()
    }

    pub fn cri_is_disabled(&self) -> bool {
        let disabled = self.parts.iter().filter_map(|part| part.settings["disabled_plugins"].as_array()).flatten();
        disabled.filter_map(Value::as_str).any(|name| name == cri_plugin(2) || name == cri_plugin(3))
    }
}

/// Lays `over` on `base`: tables key by key, anything else whole.
pub fn merge(base: &mut Value, over: &Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            over.iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, _) => *base = over.clone(),
    }
}
