//! containerd's config as the daemon reads it: the main file, then its imports.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Result, bail};
use gpuslice_model::Error;
use serde_json::Value;

use crate::text::Source;
use crate::{Files, HANDLER, toml};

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

impl Part {
    fn version(&self) -> Option<u64> {
        self.settings["version"].as_u64()
    }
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
        self.parts[1..].iter().try_for_each(|part| stated_version(&part.file).map(drop))?;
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

    /// The version of the table in which a handler takes effect, and hides no other. `main` is the main file's.
    ///
    /// Before containerd 2.2, the last file's version holds for all. If that is 2, its handlers count only where the
    /// table of version 3 has none.
    pub fn handlers_version(&self, main: u64) -> u64 {
        let has_others = |version| {
            let handlers = self.merged(&handler_path(version, HANDLER)[..4]);
            handlers.as_object().is_some_and(|handlers| handlers.keys().any(|name| name != HANDLER))
        };
        let is_mixed = self.parts.iter().any(|part| part.version() >= Some(3));
        if !is_mixed || (self.is_migrated() && !has_others(3) && (main == 2 || has_others(2))) { 2 } else { 3 }
    }

    fn is_migrated(&self) -> bool {
        self.parts.iter().rev().find_map(Part::version) < Some(3)
    }

    /// The last part with CRI's table. Before containerd 2.1 it replaces that table of every earlier part.
    pub fn cri_part(&self, version: u64) -> &Part {
        let has_cri = |part: &&Part| part.settings["plugins"].get(cri_plugin(version)).is_some();
        let parts = || self.parts.iter().filter(|part| part.version().is_none_or(|its| its.min(3) == version));
        parts().rfind(has_cri).or_else(|| parts().next()).unwrap_or(self.main())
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

    pub fn default_handler_name(&self) -> String {
        let name = |version| {
            let name = self.merged(&["plugins", cri_plugin(version), "containerd", "default_runtime_name"]);
            name.as_str().map(String::from)
        };
        name(3).or_else(|| name(2).filter(|_| self.is_migrated())).unwrap_or("runc".into())
    }

    pub fn cri_is_disabled(&self) -> bool {
        let disabled = self.parts.iter().filter_map(|part| part.settings["disabled_plugins"].as_array()).flatten();
        disabled.filter_map(Value::as_str).any(|name| name == cri_plugin(2) || name == cri_plugin(3))
    }
}

/// The `version` of a file that is not the main one, but decides which table is read.
pub fn stated_version(file: &Source) -> Result<Option<u64>> {
    let version = &toml::parse(file)?["version"];
    if !version.is_null() && !version.is_u64() {
        let line = file.text.lines().position(|line| line.trim_start().starts_with("version"));
        bail!(file.fault_on(line.map_or(1, |index| index + 1), &format!("version = {version} is no number")));
    }
    Ok(version.as_u64())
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
