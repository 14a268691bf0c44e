//! The Container Device Interface: a spec of our own, which Docker and Podman read with no reload.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use gpuslice_host::cdi::KIND;
use gpuslice_model::Error;
use serde_json::{Value, json};

use crate::text::Source;
use crate::{Editor, Files, Plan, Setup, json};

/// The other folder that engines read, `/var/run/cdi`, is emptied at boot.
pub const USUAL_FILE: &str = "/etc/cdi/gpuslice.json";
const FOLDERS: [&str; 2] = ["/etc/cdi", "/run/cdi"];

pub struct Cdi;

impl Editor for Cdi {
    fn install(&self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan> {
        let file = files.source(config)?;
        let spec = setup.cdi_spec.as_ref().context("the driver has not been asked for its cards")?;
        let mut plan = Plan::default();
        // Engines read no BOM, so the file's form is not kept.
        if parse(&file)? != *spec || file.has_bom() {
            plan.replace(&file, &format!("{spec:#}\n"));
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
        Ok(hook(files, config)?["path"].as_str().map(PathBuf::from))
    }
}

/// Every spec that engines may read, whatever its name.
pub fn all_files(files: &dyn Files) -> Vec<PathBuf> {
    FOLDERS.iter().flat_map(|folder| files.glob(&Path::new(folder).join("*.json")).unwrap_or_default()).collect()
}

/// The hook's variables, as `NAME=value`.
pub fn variables(files: &dyn Files, config: &Path) -> Result<Vec<String>> {
    Ok(serde_json::from_value(hook(files, config)?["env"].take()).unwrap_or_default())
}

fn hook(files: &dyn Files, config: &Path) -> Result<Value> {
    Ok(parse(&files.source(config)?)?["containerEdits"]["hooks"][0].clone())
}

fn parse(file: &Source) -> Result<Value> {
    let path = file.path.display();
    if file.path.extension().is_none_or(|extension| extension != "json") {
        bail!(Error::host(format!("a CDI spec in JSON is not read from {path}")).with_cure("name a *.json file"));
    }
    let spec = json::parse(file)?;
    if spec != json!({}) && spec["kind"] != KIND {
        bail!(
            Error::host(format!("{path} holds something other than the devices of {KIND}, and is left as it is"))
                .with_cure("name a new file")
        );
    }
    Ok(spec)
}
