//! Docker: an entry under `runtimes` in `daemon.json`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use jsonc_parser::cst::{CstInputValue, CstRootNode};
use serde_json::Value;

use crate::text::Source;
use crate::{Editor, Files, HANDLER, Plan, Setup, editor, json};

pub struct Docker;

impl Editor for Docker {
    fn install(&self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan> {
        let file = files.source(config)?;
        let settings = parse(&file)?;
        let mut plan = Plan::default();
        if let Some(default) = settings["default-runtime"].as_str().filter(|&name| name != HANDLER) {
            plan.note_next_runtime(settings["runtimes"][default]["path"].as_str());
        }
        if settings["runtimes"][HANDLER]["path"] == setup.runtime {
            return Ok(plan);
        }
        let root = tree(&file)?;
        let entry = root.object_value_or_set().object_value_or_set("runtimes").object_value_or_set(HANDLER);
        let path = CstInputValue::String(setup.runtime.clone());
        match entry.get("path") {
            Some(old) => old.set_value(path),
            None => drop(entry.append("path", path)),
        }
        plan.write(&file, &checked(&file, &root, Some(&setup.runtime))?);
        Ok(plan)
    }

    fn uninstall(&self, files: &dyn Files, config: &Path) -> Result<Plan> {
        let file = files.source(config)?;
        let settings = parse(&file)?;
        let mut plan = Plan::default();
        if settings["runtimes"].get(HANDLER).is_none() {
            return Ok(plan);
        }
        if settings["default-runtime"] == HANDLER {
            return Err(editor::still_the_default(config, "default-runtime"));
        }
        let root = tree(&file)?;
        let top = root.object_value_or_set();
        let runtimes = top.object_value_or_set("runtimes");
        let only_ours = runtimes.properties().len() == 1;
        if only_ours {
            plan.notes.push("a reload forgets no runtime when `runtimes` is gone; Docker's next restart does".into());
        }
        if let Some(entry) = if only_ours { top.get("runtimes") } else { runtimes.get(HANDLER) } {
            entry.remove();
        }
        plan.write(&file, &checked(&file, &root, None)?);
        Ok(plan)
    }

    fn registered(&self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>> {
        Ok(parse(&files.source(config)?)?["runtimes"][HANDLER]["path"].as_str().map(PathBuf::from))
    }
}

fn parse(file: &Source) -> Result<Value> {
    let settings = json::parse(file)?;
    if !matches!(settings["runtimes"], Value::Null | Value::Object(_)) {
        bail!(file.fault_at(file.text.find("\"runtimes\"").unwrap_or(0), "\"runtimes\" must be an object"));
    }
    Ok(settings)
}

/// The file as a tree that keeps its spacing and the spelling of its values.
fn tree(file: &Source) -> Result<CstRootNode> {
    let text = if file.text.trim().is_empty() { "{}\n" } else { &file.text };
    Ok(CstRootNode::parse(text, &Default::default())?)
}

/// The edited text, if a reader finds `runtime` in it. With a key written twice, the editor and Docker would differ.
fn checked(file: &Source, root: &CstRootNode, runtime: Option<&str>) -> Result<String> {
    let text = root.to_string();
    ensure!(
        serde_json::from_str::<Value>(&text)?["runtimes"][HANDLER]["path"].as_str() == runtime,
        file.fault_at(file.text.rfind("\"runtimes\"").unwrap_or(0), "\"runtimes\", or a key in it, is written twice")
    );
    Ok(text)
}

#[cfg(test)]
mod tests {
    use crate::Engine;
    use crate::testing::Host;

    const CONFIG: &str = "/etc/docker/daemon.json";

    #[test]
    fn other_settings_keep_their_spelling_and_uninstall_restores_the_file() {
        let before = "{\n    \"mtu\":1.5e3,\n    \"dns\": [\"10.0.0.1\", \"10.0.0.2\"],\n    \"runtimes\": {\n        \
                      \"nvidia\": {\"path\": \"nvidia-container-runtime\"}\n    }\n}\n";
        let mut host = Host::with(&[(CONFIG, before)]);
        host.install(Engine::Docker).unwrap();
        assert!(host.text(CONFIG).starts_with(&before[..before.find("}\n    }").unwrap()]));
        assert_eq!(host.registered(Engine::Docker).as_deref(), Some("/usr/bin/gpuslice-runtime"));
        host.uninstall(Engine::Docker).unwrap();
        assert_eq!(host.text(CONFIG), before);
    }

    #[test]
    fn a_moved_runtime_is_followed_and_its_arguments_stay() {
        let mut host =
            Host::with(&[(CONFIG, r#"{"runtimes":{"gpuslice":{"path":"/old","runtimeArgs":["--debug"]}}}"#)]);
        host.install(Engine::Docker).unwrap();
        let wanted = r#"{"runtimes":{"gpuslice":{"path":"/usr/bin/gpuslice-runtime","runtimeArgs":["--debug"]}}}"#;
        assert_eq!(host.text(CONFIG), wanted);
    }

    #[test]
    fn what_dockerd_cannot_read_is_refused_with_the_line_and_the_cause() {
        for (text, wanted) in [
            ("{\n\"debug\": true,\n}", "line 3: trailing comma"),
            ("{\n// why\n\"debug\": true}", "line 2: JSON has no comments"),
            ("[]", "line 1: the file must hold one object"),
            ("{\n\"runtimes\": []}", "line 2: \"runtimes\" must be an object"),
            ("{\"runtimes\": {},\n\"runtimes\": {}}", "line 2: \"runtimes\", or a key in it, is written twice"),
        ] {
            let error = Host::with(&[(CONFIG, text)]).install(Engine::Docker).unwrap_err().to_string();
            assert!(error.contains(wanted), "{error}");
        }
    }

    #[test]
    fn the_default_runtime_is_not_uninstalled() {
        let mut host = Host::with(&[(CONFIG, r#"{"default-runtime": "gpuslice", "runtimes": null}"#)]);
        host.install(Engine::Docker).unwrap();
        assert!(host.uninstall(Engine::Docker).unwrap_err().to_string().contains("default-runtime"));
    }
}
