//! What `containerd config dump` prints. containerd starts with a config on which CRI fails, and the dump succeeds too.

use gpuslice_model::{Context, Error, Result};
use serde_json::Value;

use super::config::cri_plugin;
use crate::HANDLER;

/// Whether CRI would start, with our handler.
pub fn check_dump(text: &str) -> Result<()> {
    let dump: Value = toml_edit::de::from_str(text).context(|| "its dump cannot be read")?;
    let disabled = dump["disabled_plugins"].as_array().into_iter().flatten();
    if disabled.filter_map(Value::as_str).any(|name| [2, 3].map(cri_plugin).contains(&name)) {
        return Ok(());
    }
    let tables = [3, 2].map(|version| &dump["plugins"][cri_plugin(version)]["containerd"]);
    let cri = tables.into_iter().find(|table| table.is_object()).unwrap_or(&Value::Null);
    match cri["default_runtime_name"].as_str() {
        Some(name) if cri["runtimes"].get(name).is_none() => {
            Err(Error::host(format!("CRI would not start, since its default handler, {name}, is not among those read")))
        }
        _ if cri["runtimes"].get(HANDLER).is_none() => {
            Err(Error::host(format!("CRI would lack the handler {HANDLER}")))
        }
        _ => Ok(()),
    }
}
