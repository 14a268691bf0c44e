//! Edits `config.json` as plain JSON, so that fields newer than this program survive.
//!
//! A bundle can be used again. Its devices would then look like the engine's grant, so each edit is noted, and undone
//! before the next. The note is in our hook's entry, which unlike an annotation no tenant or image can write.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpuslice_bundle::CONFIG_FILE;
use gpuslice_model::{Context, Error, Result};
use oci_spec::runtime::Hook;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const NOTE: &str = "GPUSLICE_EDITS_V1=";
/// Linux starts no program with a variable of 128 KiB, and the runtime would only say that its arguments are too long.
const LONGEST_NOTE: usize = 120 << 10;
pub const CREATE_HOOKS: &str = "/hooks/createRuntime";
const VARIABLES: &str = "/process/env";

/// Each names by its JSON pointer the array, or for `Set` and `Unset` the value, that it changed.
#[derive(Serialize, Deserialize)]
enum Step {
    Added(String, Value),
    Removed(String, usize, Value),
    /// With what was there, if anything, and what came.
    Set(String, Vec<Value>, Value),
    Unset(String, Value),
}

pub struct Draft {
    json: Value,
    steps: Vec<Step>,
}

impl Draft {
    pub fn new(json: Value) -> Self {
        Self { json, steps: Vec::new() }
    }

    /// Null if there is nothing.
    pub fn get(&self, pointer: &str) -> &Value {
        self.json.pointer(pointer).unwrap_or(&Value::Null)
    }

    pub fn set(&mut self, pointer: &str, value: Value) -> Result<()> {
        let old = self.json.pointer(pointer).cloned();
        *place(&mut self.json, pointer)? = value.clone();
        self.steps.push(Step::Set(pointer.into(), old.into_iter().collect(), value));
        Ok(())
    }

    pub fn unset(&mut self, pointer: &str) {
        let Some((parent, key)) = pointer.rsplit_once('/') else { return };
        let old =
            self.json.pointer_mut(parent).and_then(|parent| parent.as_object_mut()?.shift_remove(&unescaped(key)));
        self.steps.extend(old.map(|old| Step::Unset(pointer.into(), old)));
    }

    pub fn add(&mut self, pointer: &str, entry: impl Serialize) -> Result<()> {
        let entry = serde_json::to_value(entry).context(|| format!("cannot write an entry of {pointer}"))?;
        array(&mut self.json, pointer)?.push(entry.clone());
        self.steps.push(Step::Added(pointer.into(), entry));
        Ok(())
    }

    pub fn remove(&mut self, pointer: &str, unwanted: impl Fn(&Value) -> bool) {
        self.replace(pointer, unwanted, |_| None);
    }

    /// Removes entries, and puts in the place of each what `successor` makes of it.
    pub fn replace(
        &mut self,
        pointer: &str,
        unwanted: impl Fn(&Value) -> bool,
        successor: impl Fn(&Value) -> Option<Value>,
    ) {
        let Some(entries) = self.json.pointer_mut(pointer).and_then(Value::as_array_mut) else { return };
        for entry in std::mem::take(entries) {
            if unwanted(&entry) {
                let successor = successor(&entry);
                self.steps.push(Step::Removed(pointer.into(), entries.len(), entry));
                self.steps.extend(successor.clone().map(|entry| Step::Added(pointer.into(), entry)));
                entries.extend(successor);
            } else {
                entries.push(entry);
            }
        }
    }

    pub fn set_variable(&mut self, name: &str, value: &str) -> Result<()> {
        let start = format!("{name}=");
        self.remove(VARIABLES, |entry| entry.as_str().is_some_and(|entry| entry.starts_with(&start)));
        self.add(VARIABLES, start + value)
    }

    /// For a container that gets no hook, and so has no place for a note: its edits stay.
    pub fn without_note(self) -> Value {
        self.json
    }

    /// Adds the hook for `createRuntime`, with the note of all the edits before it.
    pub fn finish(mut self, mut hook: Hook) -> Result<Value> {
        let note = serde_json::to_string(&self.steps).context(|| "cannot note the edits")?;
        if note.len() > LONGEST_NOTE {
            let (size, most) = (note.len() >> 10, LONGEST_NOTE >> 10);
            return Err(Error::refused(format!(
                "the variables, mounts and seccomp rules that gpuslice must change take {size} KiB, and may \
                 take {most}"
            ))
            .with_cure("shorten the rules on ioctl, PATH, LD_PRELOAD or NVIDIA_VISIBLE_DEVICES"));
        }
        hook.env_mut().get_or_insert_default().push(format!("{NOTE}{note}"));
        self.add(CREATE_HOOKS, hook)?;
        Ok(self.json)
    }
}

/// Takes back an earlier edit, and keeps what others have changed since. Says whether there was one.
pub fn undo(json: &mut Value) -> bool {
    let Some(hooks) = json.pointer_mut(CREATE_HOOKS).and_then(Value::as_array_mut) else { return false };
    let note = |hook: &Value| -> Option<Vec<Step>> {
        serde_json::from_str(hook["env"].as_array()?.iter().find_map(|entry| entry.as_str()?.strip_prefix(NOTE))?).ok()
    };
    let Some((index, steps)) = hooks.iter().enumerate().find_map(|(index, hook)| Some((index, note(hook)?))) else {
        return false;
    };
    hooks.remove(index);
    for step in steps.into_iter().rev() {
        step.undo(json);
    }
    true
}

impl Step {
    /// `None` if it is no longer there to undo.
    fn undo(self, json: &mut Value) -> Option<()> {
        match self {
            Self::Added(pointer, entry) => {
                let entries = json.pointer_mut(&pointer)?.as_array_mut()?;
                entries.remove(entries.iter().rposition(|other| is_same(other, &entry))?);
            }
            // A profile that has been taken away gets none of its rules back.
            Self::Removed(pointer, ..) if json.pointer(pointer.rsplit_once('/')?.0).is_none_or(Value::is_null) => {}
            Self::Removed(pointer, index, entry) => {
                let entries = array(json, &pointer).ok()?;
                entries.insert(index.min(entries.len()), entry);
            }
            Self::Unset(pointer, old) => *place(json, &pointer).ok().filter(|value| value.is_null())? = old,
            Self::Set(pointer, mut old, new) => {
                let (parent, key) = pointer.rsplit_once('/')?;
                let key = &unescaped(key);
                let parent = json
                    .pointer_mut(parent)?
                    .as_object_mut()
                    .filter(|parent| parent.get(key).is_some_and(|now| is_same(now, &new)))?;
                match old.pop() {
                    Some(old) => parent.insert(key.into(), old),
                    None => parent.shift_remove(key),
                };
            }
        }
        Some(())
    }
}

/// Whether two values differ only in empty fields. NVIDIA's runtime writes the file again, and leaves those out.
fn is_same(a: &Value, b: &Value) -> bool {
    let is_empty = |value: &Value| match value {
        Value::Array(entries) => entries.is_empty(),
        value => value.is_null() || *value == 0 || *value == false || *value == "",
    };
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => a.iter().chain(b).all(|(key, value)| match (a.get(key), b.get(key)) {
            (Some(a), Some(b)) => is_same(a, b),
            _ => is_empty(value),
        }),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b)),
        _ => a == b,
    }
}

/// Replaces `config.json` in one step, keeping its owner and mode: it may hold secrets.
pub fn write(bundle: &Path, json: &Value) -> Result<()> {
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;

    let (path, draft) = (bundle.join(CONFIG_FILE), bundle.join(format!(".{CONFIG_FILE}.gpuslice")));
    let write = || {
        let old = fs::metadata(&path)?;
        let _ = fs::remove_file(&draft);
        let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()))?;
        file.set_permissions(old.permissions())?;
        file.write_all(json.to_string().as_bytes())?;
        fs::rename(&draft, &path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).context(|| format!("cannot write {}", path.display()))
}

/// A key of a JSON pointer as the object has it.
fn unescaped(key: &str) -> String {
    key.replace("~1", "/").replace("~0", "~")
}

/// The array at `pointer`, made if it is missing or null.
fn array<'a>(json: &'a mut Value, pointer: &str) -> Result<&'a mut Vec<Value>> {
    let value = place(json, pointer)?;
    if value.is_null() {
        *value = Value::Array(Vec::new());
    }
    value.as_array_mut().ok_or_else(|| Error::refused(format!("{pointer} in {CONFIG_FILE} is not an array")))
}

/// The value at `pointer`, made as null with the objects above it if it is missing.
fn place<'a>(json: &'a mut Value, pointer: &str) -> Result<&'a mut Value> {
    pointer.split('/').skip(1).try_fold(json, |value, key| match value {
        Value::Null | Value::Object(_) => Ok(&mut value[unescaped(key)]),
        _ => Err(Error::refused(format!("{pointer} in {CONFIG_FILE} is not inside an object"))),
    })
}
