//! A config file's text as the editors see it, and the way back to the bytes that its owner saved.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use gpuslice_model::Error;
use gpuslice_model::text::pasting_fault;
use similar::{ChangeTag, TextDiff};

const BOM: &str = "\u{feff}";

/// A file that may be missing. Editors work on `text`, which has no BOM and ends its lines with LF.
#[derive(Debug, Clone)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    saved: Option<String>,
}

impl Source {
    pub fn decode(path: &Path, bytes: Option<Vec<u8>>) -> Result<Self> {
        let saved = bytes.map(|bytes| utf8(path, bytes)).transpose()?;
        let text = saved.as_deref().unwrap_or_default().trim_start_matches(BOM).replace("\r\n", "\n");
        Ok(Self { path: path.to_owned(), text, saved })
    }

    /// The file's exact content, or `None` when it is missing.
    pub fn saved(&self) -> Option<&str> {
        self.saved.as_deref()
    }

    pub fn has_bom(&self) -> bool {
        self.saved().is_some_and(|saved| saved.starts_with(BOM))
    }

    /// `edited` in this file's form: with its BOM, each kept line as it was, and new lines ended as most of its are.
    pub fn encode(&self, edited: &str) -> String {
        let saved = self.saved().unwrap_or_default();
        let lines: Vec<&str> = saved.trim_start_matches(BOM).split_inclusive('\n').collect();
        let mostly_crlf = saved.matches("\r\n").count() * 2 > saved.matches('\n').count();
        let old: Vec<&str> = self.text.split_inclusive('\n').collect();
        let new: Vec<&str> = edited.split_inclusive('\n').collect();

        let mut encoded = String::from(if self.has_bom() { BOM } else { "" });
        for change in TextDiff::from_slices(&old, &new).iter_all_changes() {
            match (change.tag(), change.old_index()) {
                (ChangeTag::Delete, _) => {}
                (ChangeTag::Equal, Some(index)) => encoded.push_str(lines[index]),
                _ if mostly_crlf => encoded.push_str(&change.value().replace('\n', "\r\n")),
                _ => encoded.push_str(change.value()),
            }
        }
        encoded
    }

    /// The error for a fault at a byte offset of `text`.
    pub fn fault_at(&self, offset: usize, cause: &str) -> anyhow::Error {
        self.fault_on(line_of(self.text.as_bytes(), offset), cause)
    }

    pub fn fault_on(&self, line: usize, cause: &str) -> anyhow::Error {
        let cause = pasting_fault(self.text.lines().nth(line - 1).unwrap_or_default())
            .map_or_else(|| cause.to_owned(), |fault| format!("{cause} ({fault})"));
        anyhow::anyhow!(
            Error::host(format!("{}, line {line}: {cause}", self.path.display()))
                .with_cure("the file is left as it is: mend it first")
        )
    }
}

/// `text` with `block` at its end, after an empty line.
pub fn append(text: &str, block: &str) -> String {
    match text {
        "" => block.to_owned(),
        _ if text.ends_with('\n') => format!("{text}\n{block}"),
        _ => format!("{text}\n\n{block}"),
    }
}

fn utf8(path: &Path, bytes: Vec<u8>) -> Result<String> {
    let path = path.display();
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) || bytes.iter().take(2).any(|&b| b == 0) {
        bail!(
            Error::host(format!("{path}, line 1: the file is in UTF-16"))
                .with_cure("it is left as it is: save it as UTF-8")
        );
    }
    String::from_utf8(bytes).or_else(|error| {
        let line = line_of(error.as_bytes(), error.utf8_error().valid_up_to());
        bail!(
            Error::host(format!("{path}, line {line}: this is not UTF-8"))
                .with_cure("the file is left as it is: save it as UTF-8")
        )
    })
}

fn line_of(bytes: &[u8], offset: usize) -> usize {
    bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(bytes: &[u8]) -> Result<Source> {
        Source::decode(Path::new("/etc/x"), Some(bytes.to_vec()))
    }

    #[test]
    fn a_bom_and_crlf_are_hidden_from_editors_and_put_back() {
        let file = source("\u{feff}a\r\nb\r\n".as_bytes()).unwrap();
        assert_eq!(file.text, "a\nb\n");
        assert_eq!(file.encode("a\nnew\nb\n"), "\u{feff}a\r\nnew\r\nb\r\n");
    }

    #[test]
    fn each_line_of_a_mixed_file_keeps_its_ending() {
        assert_eq!(source(b"a\nb\r\nc\n").unwrap().encode("a\nb\nc\nd\n"), "a\nb\r\nc\nd\n");
    }

    #[test]
    fn other_encodings_are_refused_with_the_line() {
        assert!(source(b"a\n# caf\xe9\n").unwrap_err().to_string().contains("/etc/x, line 2: this is not UTF-8"));
        assert!(source(b"\xff\xfe{\0}\0").unwrap_err().to_string().contains("UTF-16"));
    }
}
