//! A host made of strings, for the editors' tests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpuslice_host::cdi::KIND;
use serde_json::json;

use crate::{Engine, Files, Plan, Setup};

pub struct Host {
    files: BTreeMap<PathBuf, String>,
    pub setup: Setup,
}

impl Host {
    pub fn with(files: &[(&str, &str)]) -> Self {
        Self {
            files: files.iter().map(|&(path, text)| (path.into(), text.into())).collect(),
            setup: Setup {
                runtime: "/usr/bin/gpuslice-runtime".into(),
                hook: "/usr/bin/gpuslice-hook".into(),
                config: None,
                cdi_spec: Some(
                    json!({"kind": KIND, "containerEdits": {"hooks": [{"path": "/usr/bin/gpuslice-hook"}]}}),
                ),
            },
        }
    }

    /// Installs, and checks that a second time would change nothing.
    pub fn install(&mut self, engine: Engine) -> Result<Plan> {
        self.apply_twice(|host| engine.install(host, &engine.default_config(host)?, &host.setup))
    }

    /// Uninstalls, and checks that a second time would change nothing.
    pub fn uninstall(&mut self, engine: Engine) -> Result<Plan> {
        self.apply_twice(|host| engine.editor().uninstall(host, &engine.default_config(host)?))
    }

    pub fn registered(&self, engine: Engine) -> Option<String> {
        let path = engine.editor().registered(self, &engine.default_config(self).unwrap()).unwrap();
        path.map(|path| path.display().to_string())
    }

    pub fn faults(&self, engine: Engine) -> Vec<String> {
        engine.editor().faults(self, &engine.default_config(self).unwrap()).unwrap()
    }

    pub fn set(&mut self, path: &str, text: String) {
        self.files.insert(path.into(), text);
    }

    pub fn text(&self, path: &str) -> &str {
        &self.files[Path::new(path)]
    }

    pub fn has(&self, path: &str) -> bool {
        self.files.contains_key(Path::new(path))
    }

    fn apply_twice(&mut self, plan: impl Fn(&Self) -> Result<Plan>) -> Result<Plan> {
        let first = plan(self)?;
        for change in &first.changes {
            match &change.after {
                Some(text) => self.files.insert(change.path.clone(), text.clone()),
                None => self.files.remove(&change.path),
            };
        }
        let second = plan(self)?;
        assert!(second.changes.is_empty(), "the second time changed {:?}", second.changes);
        Ok(first)
    }
}

impl Files for Host {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        Ok(self.files.get(path).map(|text| text.clone().into_bytes()))
    }

    fn is_executable(&self, path: &Path) -> bool {
        self.files.contains_key(path)
    }

    fn glob(&self, pattern: &Path) -> Result<Vec<PathBuf>> {
        let pattern = glob::Pattern::new(&pattern.to_string_lossy())?;
        Ok(self.files.keys().filter(|path| pattern.matches_path(path)).cloned().collect())
    }
}
