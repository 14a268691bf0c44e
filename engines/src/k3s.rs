//! k3s: a block in the template from which it writes containerd's config at every start.
//!
//! The template is Go's, not TOML, so our part stands between two comments.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use gpuslice_model::Error;
use serde_json::Value;

use crate::containerd::{self, Containerd};
use crate::text::{Source, append};
use crate::{Editor, Files, HANDLER, Plan, Setup, editor, toml};

const FOLDER: &str = "/var/lib/rancher/k3s/agent/etc/containerd";
const TEMPLATE_V2: &str = "config.toml.tmpl";
const TEMPLATE_V3: &str = "config-v3.toml.tmpl";
const RENDERED: &str = "config.toml";

const BASE: &str = "{{ template \"base\" . }}\n";
const BEGIN: &str = "# Added by `gpuslice install`, down to the closing comment.\n";
const END: &str = "# End of gpuslice's part.";

/// k3s gives its own handlers the cgroup driver in the same way.
const CGROUP_DRIVER: &str = "  SystemdCgroup = {{ .SystemdCgroup }}\n";

/// The template that k3s reads; with none, the one for the config version that it wrote last.
pub fn template(files: &dyn Files) -> Result<PathBuf> {
    let folder = Path::new(FOLDER);
    for name in [TEMPLATE_V3, TEMPLATE_V2] {
        if files.read(&folder.join(name))?.is_some() {
            return Ok(folder.join(name));
        }
    }
    let rendered = toml::parse(&files.source(&folder.join(RENDERED))?)?;
    Ok(folder.join(if rendered["version"].as_u64() >= Some(3) { TEMPLATE_V3 } else { TEMPLATE_V2 }))
}

pub struct K3s;

impl Editor for K3s {
    fn install(&self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan> {
        if config.extension().is_none_or(|extension| extension != "tmpl") {
            bail!(
                Error::host(format!("k3s would overwrite {} at its next start", config.display()))
                    .with_cure(format!("name {TEMPLATE_V3} or {TEMPLATE_V2}"))
            );
        }
        let file = files.source(config)?;
        let version = if config.ends_with(TEMPLATE_V3) || file.text.contains("io.containerd.cri.v1.") { 3 } else { 2 };
        let (part, path) = (our_part(&file)?, containerd::handler_path(version, HANDLER));
        let existing = part.clone().map(|part| handler_in(&file, part, &path)).transpose()?.unwrap_or_default();
        let handler = containerd::handler(&existing, &Value::Null, &setup.runtime);
        let mut block = BEGIN.to_owned();
        for line in toml::render(&path, &handler)?.split_inclusive('\n') {
            block += line;
            if line.starts_with("  BinaryName = ") && handler["options"]["SystemdCgroup"].is_null() {
                block += CGROUP_DRIVER;
            }
        }
        block += &format!("{END}\n");

        let text = match part {
            Some(part) => [&file.text[..part.start], &block, &file.text[part.end..]].concat(),
            None if file.text.trim().is_empty() => append(BASE, &block),
            None => append(&file.text, &block),
        };
        let mut plan = Plan::default();
        plan.write(&file, &text);
        Ok(plan)
    }

    fn uninstall(&self, files: &dyn Files, config: &Path) -> Result<Plan> {
        let file = files.source(config)?;
        let mut plan = Plan::default();
        let Some(part) = our_part(&file)? else { return Ok(plan) };
        let above = &file.text[..part.start];
        let rest = [&above[..above.len() - usize::from(above.ends_with("\n\n"))], &file.text[part.end..]].concat();
        if settings(&rest).any(|(_, line)| line.contains("default_runtime_name") && line.contains(HANDLER)) {
            return Err(editor::still_the_default(config, "default_runtime_name"));
        }
        if rest == BASE || rest.trim().is_empty() {
            plan.delete(&file);
        } else {
            plan.write(&file, &rest);
        }
        Ok(plan)
    }

    fn registered(&self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>> {
        let file = files.source(config)?;
        let part = our_part(&file)?.map_or("", |part| &file.text[part]);
        let line = part.lines().find(|line| line.trim_start().starts_with("BinaryName"));
        let setting: Value = toml_edit::de::from_str(line.unwrap_or_default())?;
        Ok(setting["BinaryName"].as_str().map(PathBuf::from))
    }

    fn faults(&self, files: &dyn Files, config: &Path) -> Result<Vec<String>> {
        let rendered = config.with_file_name(RENDERED);
        match Containerd.registered(files, &rendered)? {
            Some(_) => Containerd.faults(files, &rendered),
            None => Ok(vec![format!("k3s has not yet written the handler into {}", rendered.display())]),
        }
    }
}

/// The handler in our block, with any keys that the operator has added.
fn handler_in(file: &Source, part: Range<usize>, path: &[&str]) -> Result<Value> {
    let block = file.text[part.clone()].replace(CGROUP_DRIVER.trim(), "");
    let tables: Value = toml_edit::de::from_str(&block).map_err(|_| {
        file.fault_at(part.start, "gpuslice's part was changed into something other than plain TOML keys")
    })?;
    Ok(toml::get(&tables, path).cloned().unwrap_or_default())
}

/// Where our block stands, after a check of what can be checked without running the template.
fn our_part(file: &Source) -> Result<Option<Range<usize>>> {
    let text = &file.text;
    for (at, _) in text.match_indices("{{") {
        if !text[at + 2..].split("{{").next().is_some_and(|action| action.contains("}}")) {
            bail!(file.fault_at(at, "this {{ is never closed"));
        }
    }
    let Some(start) = text.find(BEGIN) else {
        let is_ours =
            |line: &str| line.starts_with('[') && line.replace(['"', '\''], "").contains(".runtimes.gpuslice]");
        return match settings(text).find(|(_, line)| is_ours(line)) {
            Some((number, _)) => Err(file.fault_on(number, "a gpuslice handler was written by hand, and must go")),
            None => Ok(None),
        };
    };
    let Some(length) = text[start..].find(END) else {
        bail!(file.fault_at(start, &format!("the closing comment \"{END}\" is missing")));
    };
    let end = start + length + END.len();
    Ok(Some(start..end + usize::from(text[end..].starts_with('\n'))))
}

/// The lines that are no comments, with their numbers.
fn settings(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.starts_with('#'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Engine;
    use crate::testing::Host;

    fn path(name: &str) -> String {
        format!("{FOLDER}/{name}")
    }

    #[test]
    fn a_new_template_has_the_version_that_k3s_wrote_and_goes_again() {
        for (version, name, table) in [(2, TEMPLATE_V2, "grpc.v1.cri"), (3, TEMPLATE_V3, "cri.v1.runtime")] {
            let mut host = Host::with(&[(&path(RENDERED), &format!("version = {version}\n"))]);
            host.install(Engine::K3s).unwrap();
            assert!(host.text(&path(name)).starts_with(BASE) && host.text(&path(name)).contains(table));
            host.uninstall(Engine::K3s).unwrap();
            assert!(!host.has(&path(name)));
        }
    }

    #[test]
    fn the_operators_template_is_extended_and_restored() {
        let before = "{{ template \"base\" . }}\n# mine\n[debug]\nlevel = 'info'\n";
        let mut host = Host::with(&[(&path(TEMPLATE_V2), before), (&path(RENDERED), "version = 3\n")]);
        host.install(Engine::K3s).unwrap();
        assert!(host.text(&path(TEMPLATE_V2)).starts_with(before) && !host.has(&path(TEMPLATE_V3)));
        host.uninstall(Engine::K3s).unwrap();
        assert_eq!(host.text(&path(TEMPLATE_V2)), before);
    }

    #[test]
    fn a_key_that_was_added_to_the_handler_stays() {
        let (mut host, template) = (Host::with(&[]), path(TEMPLATE_V2));
        host.install(Engine::K3s).unwrap();
        host.set(&template, host.text(&template).replace("  runtime_type", "  snapshotter = 'zfs'\n  runtime_type"));
        host.setup.runtime = "/opt/gpuslice-runtime".into();
        host.install(Engine::K3s).unwrap();
        assert!(["zfs", "/opt/", CGROUP_DRIVER].iter().all(|part| host.text(&template).contains(part)));
    }

    #[test]
    fn a_broken_template_or_a_second_handler_is_refused_with_the_line() {
        for (text, wanted) in [
            ("\n{{ template \"base\" .\n", "line 2: this {{ is never closed"),
            ("\n\n[plugins.x.containerd.runtimes.'gpuslice']\n", "line 3: a gpuslice handler was written by hand"),
            (BEGIN, "line 1: the closing comment"),
        ] {
            let error = Host::with(&[(&path(TEMPLATE_V3), text)]).install(Engine::K3s).unwrap_err().to_string();
            assert!(error.contains(wanted), "{error}");
        }
    }
}
