//! Tables and JSON on standard output.

use std::io::{self, Write};

use gpuslice_model::text::printable;
use serde::Serialize;

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    let mut text = serde_json::to_string_pretty(value)?;
    text.push('\n');
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Prints aligned columns. Cells may hold names from users, so control characters are escaped.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    table_without(&[], header, rows)
}

/// The same, less the columns with these titles.
pub fn table_without<const N: usize>(
    hidden: &[&str],
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let rows: Vec<[String; N]> = std::iter::once(header.map(String::from))
        .chain(rows.into_iter().map(|row| row.map(|cell| printable(&cell))))
        .collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut out = io::BufWriter::new(io::stdout().lock());
    for row in &rows {
        let shown = row.iter().zip(widths).zip(header).filter(|(_, title)| !hidden.contains(title));
        let cells: Vec<String> = shown.map(|((cell, width), _)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(out.flush()?)
}

/// Whether the error only says that the reader of our output has gone, as in `gpuslice ps | head`.
pub fn reader_left(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// A table's cell for a figure that may be absent.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn line(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", printable(text))?)
}
