//! CRI-O: a runtime handler, normally in a file of our own in `crio.conf.d`.
//!
//! CRI-O passes a pod's annotations on by itself. `allowed_annotations` takes only CRI-O's own names, and any other
//! stops the daemon, so ours are never listed.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Editor, Files, HANDLER, Plan, Setup, editor, toml};

const TABLE: &[&str] = &["crio", "runtime", "runtimes", HANDLER];

pub struct Crio;

impl Editor for Crio {
    fn install(&self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan> {
        let file = files.source(config)?;
        let before = toml::get(&toml::parse(&file)?, TABLE).filter(|table| table.is_object()).cloned();
        let mut handler = before.clone().unwrap_or_else(|| json!({}));
        handler["runtime_path"] = json!(setup.runtime);
        handler["runtime_type"] = json!("oci");
        if handler.get("runtime_root").is_none() {
            handler["runtime_root"] = json!("/run/crio-gpuslice");
        }
        // CRI-O's packages keep conmon off the PATH, and a handler without `monitor_path` then stops the daemon.
        let settings = Settings::read(files, config)?;
        for (key, value) in settings.default_handler().and_then(Value::as_object).into_iter().flatten() {
            if key.starts_with("monitor_") || key == "allowed_annotations" {
                handler[key] = value.clone();
            }
        }

        let mut plan = Plan::default();
        plan.note_next_runtime(settings.default_handler().and_then(|handler| handler["runtime_path"].as_str()));
        if before.as_ref() != Some(&handler) {
            plan.write(&file, &toml::set(&file.text, TABLE, &handler)?);
        }
        Ok(plan)
    }

    fn uninstall(&self, files: &dyn Files, config: &Path) -> Result<Plan> {
        let file = files.source(config)?;
        let mut plan = Plan::default();
        if toml::get(&toml::parse(&file)?, TABLE).is_none() {
            return Ok(plan);
        }
        if Settings::read(files, config)?.default_name() == Some(HANDLER) {
            return Err(editor::still_the_default(config, "default_runtime"));
        }
        match toml::remove(&file.text, TABLE)? {
            rest if rest.trim().is_empty() => plan.delete(&file),
            rest => plan.write(&file, &rest),
        }
        Ok(plan)
    }

    fn registered(&self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>> {
        let settings = Settings::read(files, config)?;
        Ok(settings.last(TABLE).and_then(|handler| handler["runtime_path"].as_str()).map(PathBuf::from))
    }
}

/// `crio.conf` and the files of `crio.conf.d`, in the order in which CRI-O reads them.
struct Settings(Vec<Value>);

impl Settings {
    fn read(files: &dyn Files, config: &Path) -> Result<Self> {
        let folder = editor::folder_for_extras(config);
        let mut paths = vec![folder.join("crio.conf")];
        paths.extend(files.glob(&folder.join("crio.conf.d/*"))?);
        if !paths.iter().any(|path| path == config) {
            paths.push(config.to_owned());
        }
        paths.iter().map(|path| toml::parse(&files.source(path)?)).collect::<Result<_>>().map(Self)
    }

    fn last(&self, path: &[&str]) -> Option<&Value> {
        self.0.iter().rev().find_map(|file| toml::get(file, path))
    }

    fn default_name(&self) -> Option<&str> {
        self.last(&["crio", "runtime", "default_runtime"])?.as_str()
    }

    fn default_handler(&self) -> Option<&Value> {
        let names = self.default_name().filter(|&name| name != HANDLER).into_iter().chain(["crun", "runc"]);
        names.into_iter().find_map(|name| self.last(&["crio", "runtime", "runtimes", name]))
    }
}

#[cfg(test)]
mod tests {
    use crate::Engine;
    use crate::testing::Host;

    const CONFIG: &str = "/etc/crio/crio.conf.d/99-gpuslice.conf";

    #[test]
    fn the_handler_takes_the_default_handlers_monitor() {
        let packaged = "[crio.runtime]\ndefault_runtime = 'crun'\n[crio.runtime.runtimes.crun]\n\
                        runtime_path = '/usr/libexec/crio/crun'\nmonitor_path = '/usr/libexec/crio/conmon'\n";
        let mut host = Host::with(&[("/etc/crio/crio.conf.d/10-crio.conf", packaged)]);
        assert!(host.install(Engine::CriO).unwrap().notes[0].contains("/usr/libexec/crio/crun"));
        assert!(host.text(CONFIG).contains("monitor_path = \"/usr/libexec/crio/conmon\""));
        assert!(!host.text(CONFIG).contains("crun"));
        host.uninstall(Engine::CriO).unwrap();
        assert!(!host.has(CONFIG));
    }

    #[test]
    fn the_default_runtime_is_not_uninstalled() {
        let mut host = Host::with(&[("/etc/crio/crio.conf", "[crio.runtime]\ndefault_runtime = 'gpuslice'\n")]);
        host.install(Engine::CriO).unwrap();
        assert!(host.uninstall(Engine::CriO).unwrap_err().to_string().contains("default_runtime"));
    }
}
