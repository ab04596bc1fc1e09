//! Cutting a table's text into rows of cells.

use std::io::BufRead;

use csv_core::{ReadFieldResult, Terminator};
use trainyard::{Error, Result};

use crate::input::args::Answer;
use crate::input::limits;
use crate::input::notes::refuse;
use crate::input::pipeline::{self, Producer};
use crate::input::source::each_line;

/// As a delimiter, this stands for any run of spaces and tabs.
pub const SPACES: u8 = b' ';

/// A row of a table. A blank line is a row without cells.
#[derive(Clone, Default)]
pub struct Row {
    /// The line on which it starts.
    pub line: u64,
    /// Whether a quoted cell goes on past the end of that line.
    is_multiline: bool,
    /// All cells, end to end.
    text: String,
    ends: Vec<usize>,
}

impl Row {
    pub fn blank(line: u64) -> Self {
        Self { line, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// A cell without its padding. Cells past the row's end are empty.
    #[inline(always)]
    pub fn cell(&self, column: usize) -> &str {
        let Some(&end) = self.ends.get(column) else { return "" };
        let cell = &self.text[column.checked_sub(1).map_or(0, |before| self.ends[before])..end];
        let bytes = cell.as_bytes();
        let bare = |end: Option<&u8>| end.is_some_and(u8::is_ascii_graphic);
        if bare(bytes.first()) && bare(bytes.last()) { cell } else { trimmed(cell) }
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|column| self.cell(column))
    }

    /// The number of cells that are not empty.
    pub fn filled(&self) -> usize {
        self.cells().filter(|cell| !cell.is_empty()).count()
    }

    /// The number of cells up to the last that is not empty.
    pub fn used_len(&self) -> usize {
        (0..self.len()).rfind(|&column| !self.cell(column).is_empty()).map_or(0, |last| last + 1)
    }

    /// Whether quotes enclose as many delimiters as whole rows of `width` cells would have.
    pub fn swallows_rows(&self, delimiter: u8, width: usize) -> bool {
        self.is_multiline
            && self.cells().any(|cell| {
                let rows = cell.lines().skip(1).filter(|line| !line.trim().is_empty()).count();
                rows > 0 && cell.matches(char::from(delimiter)).count() >= rows * (width - 1)
            })
    }

    pub fn has_comment_mark(&self) -> bool {
        self.cell(0).starts_with(['#', '%'])
    }
}

/// Out of line, which keeps `Row::cell` small enough to inline in the loops over cells.
#[inline(never)]
fn trimmed(cell: &str) -> &str {
    cell.trim()
}

/// Hands the CSV parser one cell at a time, without the padding before it. The parser would take a
/// quote after padding, as in `1, "a, b"`, for text, and would see empty cells in a run of spaces.
struct Splitter {
    parser: csv_core::Reader,
    delimiter: u8,
    /// The cells of the row so far, unquoted.
    unquoted: Vec<u8>,
    /// Whether the last line ended inside a quoted cell.
    in_quotes: bool,
}

impl Splitter {
    /// Adds a line, with its line end, to `row`. The row is complete unless `in_quotes` is then set.
    /// An empty `text` is the end of the file, which closes an open quote.
    fn split(&mut self, line: u64, text: &str, row: &mut Row) -> Result<()> {
        row.is_multiline = self.in_quotes;
        if !self.in_quotes {
            row.line = line;
            row.ends.clear();
            self.unquoted.clear();
        }
        let spaced = (self.delimiter == SPACES).then(|| text.replace('\t', " "));
        let mut rest = spaced.as_deref().unwrap_or(text).as_bytes();
        let mut length = self.unquoted.len();
        self.unquoted.resize(length + rest.len() + 1, 0);
        loop {
            while let [padding @ (b' ' | b'\t'), after @ ..] = rest
                && !self.in_quotes
                && (*padding == b' ' || self.delimiter != b'\t')
            {
                rest = after;
            }
            // A blank line has no cell, and none follows the spaces at the end of a line.
            let has_cell =
                self.in_quotes || rest != b"\n" || (self.delimiter != SPACES && row.len() > 0);
            let (result, read, written) =
                self.parser.read_field(rest, &mut self.unquoted[length..]);
            (rest, length) = (&rest[read..], length + written);
            self.in_quotes = has_cell && result == ReadFieldResult::InputEmpty;
            if has_cell && !self.in_quotes {
                row.ends.push(length);
            }
            if result != (ReadFieldResult::Field { record_end: false }) {
                break;
            }
        }
        self.unquoted.truncate(length);
        if row.len() > limits::COLUMNS {
            let (found, limit) = (row.len(), limits::COLUMNS);
            return refuse(row.line, format!("{found} columns are over the limit of {limit}"));
        } else if !self.in_quotes {
            str::from_utf8(&self.unquoted).map_err(Error::other)?.clone_into(&mut row.text);
        }
        Ok(())
    }
}

/// Calls `visit` with each row of `text`, which starts after line `skip` of its file.
pub fn each_row(
    text: impl BufRead,
    skip: u64,
    delimiter: u8,
    quotes: Option<Answer>,
    visit: impl FnMut(&Row) -> Result<()> + Send,
) -> Result<()> {
    let parser = csv_core::ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(Terminator::Any(b'\n'))
        .quoting(quotes != Some(Answer::No))
        .build();
    let mut splitter = Splitter { parser, delimiter, unquoted: Vec::new(), in_quotes: false };
    let parse = |rows: &mut Producer<Row>| {
        each_line(text, skip, |line, text| {
            splitter.split(line, text, rows.slot())?;
            let bytes = splitter.unquoted.len() + rows.slot().len();
            Ok(splitter.in_quotes || rows.send(bytes))
        })?;
        if splitter.in_quotes {
            splitter.split(0, "", rows.slot())?;
            rows.send(0);
        }
        Ok(())
    };
    pipeline::run(parse, visit)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn quoted_cells_come_back_whatever_they_hold_and_however_they_are_padded(
            table in vec(vec("[a\", \n;é]{0,5}", 1..4), 1..4),
            delimiter in "[,;\t ]",
            padding in " {0,2}",
        ) {
            let quote = |cell: &String| format!("{padding}\"{}\"{padding}", cell.replace('"', "\"\""));
            let line = |row: &Vec<String>| row.iter().map(quote).collect::<Vec<_>>().join(&delimiter) + "\n";
            let (text, mut found) = (table.iter().map(line).collect::<String>(), Vec::new());
            each_row(text.as_bytes(), 0, delimiter.as_bytes()[0], None, |row| {
                found.push(row.cells().map(str::to_owned).collect::<Vec<_>>());
                Ok(())
            }).unwrap();
            let expected: Vec<Vec<_>> =
                table.iter().map(|row| row.iter().map(|cell| cell.trim()).collect()).collect();
            prop_assert_eq!(found, expected);
        }
    }
}
