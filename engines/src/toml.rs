//! Adds and removes one table of a TOML file, and leaves every other line alone.
//!
//! Printing a parsed document again would respell headers and drop the comments above a removed table, so the text is
//! cut by line. Only a table inside an inline table goes through `toml_edit`'s printer.

use std::ops::Range;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;
use toml_edit::{Document, DocumentMut, InlineTable, Item, Key, Table};

use crate::text::{Source, append};

/// The comment above what `install` wrote.
pub const MARK: &str = "# Added by `gpuslice install`.\n";

pub fn parse(file: &Source) -> Result<Value> {
    toml_edit::de::from_str(&file.text).map_err(|error| {
        file.fault_at(error.span().map_or(0, |span| span.start), &error.message().trim().replace('\n', ", "))
    })
}

pub fn get<'a>(value: &'a Value, path: &[&str]) -> Option<&'a Value> {
    path.iter().try_fold(value, |value, key| value.get(key))
}

/// `text` with the table at `path` set to `table`.
pub fn set(text: &str, path: &[&str], table: &Value) -> Result<String> {
    let text = remove(text, path)?;
    let mut document: DocumentMut = text.parse()?;
    let Some(depth) = inline_ancestor(document.as_item(), path) else {
        let edited = append(&text, &format!("{MARK}{}", render(path, table)?));
        edited.parse::<DocumentMut>().with_context(|| format!("{} cannot hold a table", header(path)))?;
        return Ok(edited);
    };
    let (name, parents) = path.split_last().context("an empty path")?;
    let mut item = parents[..depth].iter().fold(document.as_item_mut(), |item, key| &mut item[key]);
    for key in &parents[depth..] {
        let parent = item.as_table_like_mut().with_context(|| format!("{} cannot hold a table", header(path)))?;
        item = parent.entry(key).or_insert(InlineTable::new().into());
    }
    let parent = item.as_table_like_mut().with_context(|| format!("{} cannot hold a table", header(path)))?;
    parent.insert(name, inline(table)?.into());
    Ok(document.to_string())
}

/// `text` without the table at `path`. Comments stay, except [`MARK`].
pub fn remove(text: &str, path: &[&str]) -> Result<String> {
    let document = Document::parse(text)?;
    let Some(item) = find(document.as_item(), path) else { return Ok(text.to_owned()) };
    if inline_ancestor(document.as_item(), path).is_some() {
        let mut document = document.into_mut();
        let (name, parents) = path.split_last().context("an empty path")?;
        let parent = parents.iter().fold(document.as_item_mut(), |item, key| &mut item[key]);
        parent.as_table_like_mut().and_then(|parent| parent.remove(name));
        return Ok(document.to_string());
    }
    let mut spans = Vec::new();
    collect_spans(item, &mut spans);
    let cuts: Vec<_> = spans.into_iter().map(|span| whole_lines(text, span)).collect();
    Ok(text.char_indices().filter(|(at, _)| !cuts.iter().any(|cut| cut.contains(at))).map(|(_, c)| c).collect())
}

/// Whether `install` wrote the table at `path`.
pub fn is_marked(text: &str, path: &[&str]) -> bool {
    let header = Document::parse(text).ok().and_then(|document| find(document.as_item(), path)?.span());
    header.is_some_and(|header| text[..header.start].ends_with(MARK))
}

/// A table and those within it, each under its own header.
pub fn render(path: &[&str], table: &Value) -> Result<String> {
    let entries = table.as_object().context("not a table")?;
    let mut text = format!("[{}]\n", header(path));
    for (key, value) in entries.iter().filter(|(_, value)| !value.is_object()) {
        text += &format!("  {} = {}\n", Key::new(key), inline(value)?);
    }
    for (key, value) in entries.iter().filter(|(_, value)| value.is_object()) {
        text += &render(&[path, &[key]].concat(), value)?;
    }
    Ok(text)
}

fn header(path: &[&str]) -> String {
    path.iter().map(|&key| Key::new(key).to_string()).collect::<Vec<_>>().join(".")
}

fn inline(value: &Value) -> Result<toml_edit::Value> {
    Ok(value.serialize(toml_edit::ser::ValueSerializer::new())?)
}

fn find<'a>(root: &'a Item, path: &[&str]) -> Option<&'a Item> {
    path.iter().try_fold(root, |item, key| item.get(key))
}

/// How many keys of `path` lead to an inline table that holds the rest.
fn inline_ancestor(root: &Item, path: &[&str]) -> Option<usize> {
    (1..path.len()).find(|&depth| find(root, &path[..depth]).is_some_and(Item::is_inline_table))
}

fn collect_spans(item: &Item, spans: &mut Vec<Range<usize>>) {
    let mut visit = |table: &Table| {
        if !table.is_implicit() && !table.is_dotted() {
            // Only the header's line: the span may reach over comments to the last value.
            spans.extend(table.span().map(|span| span.start..span.start));
        }
        table.iter().for_each(|(_, item)| collect_spans(item, spans));
    };
    match item {
        Item::Table(table) => visit(table),
        Item::ArrayOfTables(tables) => tables.iter().for_each(visit),
        Item::Value(value) => spans.extend(value.span()),
        Item::None => {}
    }
}

/// The lines that `span` touches, with the mark and the empty line that `set` put above them.
fn whole_lines(text: &str, span: Range<usize>) -> Range<usize> {
    let mut start = text[..span.start].rfind('\n').map_or(0, |at| at + 1);
    let end = text[span.end..].find('\n').map_or(text.len(), |at| span.end + at + 1);
    if let Some(above) = text[..start].strip_suffix(MARK) {
        start = above.len() - usize::from(above.ends_with("\n\n"));
    }
    start..end
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PATH: &[&str] = &["a", "b.c", "ours"];

    fn table() -> Value {
        json!({"list": ["x"], "options": {"on": true}})
    }

    fn read(text: &str) -> Value {
        toml_edit::de::from_str(text).unwrap()
    }

    #[test]
    fn setting_then_removing_gives_back_every_byte() {
        for text in ["", "# only a comment\n", "[a.'b.c']\nk = 1 # why\n[a.\"b.c\".other]\n# k = 2\n", "a.x = 1\n\n\n"]
        {
            let edited = set(text, PATH, &table()).unwrap();
            assert!(edited.starts_with(text));
            assert_eq!(get(&read(&edited), PATH), Some(&table()));
            assert_eq!(remove(&edited, PATH).unwrap(), text);
        }
    }

    #[test]
    fn a_table_written_by_hand_is_removed_and_the_comments_round_it_stay() {
        let text = "# above\n  [a.'b.c'.ours]\n  list = [\n 'x',\n ]\n # inside\n options.on = true\n# below\n[z]\n";
        assert_eq!(remove(text, PATH).unwrap(), "# above\n # inside\n# below\n[z]\n");
        assert_eq!(remove("[a.'b.c']\nours.k = 1\nkept = 2\n", PATH).unwrap(), "[a.'b.c']\nkept = 2\n");
    }

    #[test]
    fn an_inline_parent_gets_an_inline_table() {
        let edited = set("# kept\na = { other = 1 }\n", PATH, &table()).unwrap();
        assert!(edited.starts_with("# kept\n"));
        assert_eq!(read(&edited), json!({"a": {"other": 1, "b.c": {"ours": table()}}}));
        assert_eq!(get(&read(&remove(&edited, PATH).unwrap()), PATH), None);
    }

    #[test]
    fn a_parent_that_is_no_table_is_refused() {
        assert!(set("a = 1\n", PATH, &table()).unwrap_err().to_string().contains("cannot hold a table"));
    }
}
