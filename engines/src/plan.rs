//! What an editor wants changed, before anything is.

use std::path::{Path, PathBuf};

use similar::TextDiff;

use crate::text::Source;

#[derive(Debug, Default)]
pub struct Plan {
    /// In the order in which they are to be made. Empty when the host is already as it should be.
    pub changes: Vec<Change>,
    /// What the operator should know.
    pub notes: Vec<String>,
}

/// One file's exact content before and after; `None` is no file.
#[derive(Debug)]
pub struct Change {
    pub path: PathBuf,
    pub before: Option<String>,
    pub after: Option<String>,
    pub executable: bool,
}

impl Plan {
    pub(super) fn write(&mut self, file: &Source, text: &str) {
        if text != file.text {
            self.changes.push(Change::of(file, Some(file.encode(text))));
        }
    }

    /// For a file that is all ours, whose form need not be kept.
    pub(super) fn replace(&mut self, file: &Source, text: &str) {
        self.changes.push(Change::of(file, Some(text.to_owned())));
    }

    pub(super) fn delete(&mut self, file: &Source) {
        if file.saved().is_some() {
            self.changes.push(Change::of(file, None));
        }
    }

    /// First, so that no config ever names a script that is not there.
    pub(super) fn write_script_first(&mut self, file: &Source, script: &str, is_executable: bool) {
        if file.saved() != Some(script) || !is_executable {
            self.changes.insert(0, Change { executable: true, ..Change::of(file, Some(script.to_owned())) });
        }
    }

    /// Tells the operator when the engine's default runtime is not the runc that the shim calls by itself.
    pub(super) fn note_next_runtime(&mut self, default: Option<&str>) {
        if let Some(default) = default.filter(|path| !path.is_empty() && !Path::new(path).ends_with("runc")) {
            self.notes.push(format!(
                "the engine's default runtime is {default}; for gpuslice to call it too, put runtime = \"{default}\" \
                 in gpuslice's config"
            ));
        }
    }
}

impl Change {
    fn of(file: &Source, after: Option<String>) -> Self {
        Self { path: file.path.clone(), before: file.saved().map(str::to_owned), after, executable: false }
    }

    pub fn diff(&self) -> String {
        let name = |content: &Option<String>| match content {
            Some(_) => self.path.display().to_string(),
            None => "/dev/null".to_owned(),
        };
        TextDiff::from_lines(self.before.as_deref().unwrap_or_default(), self.after.as_deref().unwrap_or_default())
            .unified_diff()
            .header(&name(&self.before), &name(&self.after))
            .to_string()
    }
}
