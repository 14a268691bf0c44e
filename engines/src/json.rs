//! Reads JSON as strictly as the engines do.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::text::Source;

/// The object in `file`; an empty one when the file is empty or missing.
pub fn parse(file: &Source) -> Result<Value> {
    if file.text.trim().is_empty() {
        return Ok(json!({}));
    }
    let value: Value = serde_json::from_str(&file.text).map_err(|error| {
        // Column 0 is the end of the line before.
        let number = error.line().saturating_sub(usize::from(error.column() == 0)).max(1);
        let line = file.text.lines().nth(number - 1).unwrap_or_default();
        if matches!(line.as_bytes().get(error.column().saturating_sub(1)), Some(b'/' | b'#')) {
            return file.fault_on(number, "JSON has no comments, and the engine refuses them");
        }
        let message = error.to_string();
        file.fault_on(number, message.rsplit_once(" at line ").map_or(&message, |(cause, _)| cause))
    })?;
    ensure!(value.is_object(), file.fault_on(1, "the file must hold one object, { … }"));
    Ok(value)
}
