//! Cutting a table's text into rows of cells.

use std::io::BufRead;

use trainyard::Result;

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
    /// All cells, each followed by one byte that is no part of it.
    text: String,
    /// Where each cell ends in `text`.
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
        let cell = &self.text[column.checked_sub(1).map_or(0, |before| self.ends[before] + 1)..end];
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

/// Cuts lines into cells as the `csv` crate does, except for three things that it cannot do: a
/// quote may follow padding, as in `1, "a, b"`; a run of spaces may be one delimiter; and a blank
/// line is reported.
struct Splitter {
    delimiter: u8,
    quoting: bool,
    /// Whether the last line ended inside a quoted cell, which leaves its row incomplete.
    in_quotes: bool,
}

impl Splitter {
    /// Starts `row` with a line, or continues it. `text` ends with its line end.
    fn split(&mut self, line: u64, text: &str, row: &mut Row) -> Result<()> {
        row.is_multiline = self.in_quotes;
        if !self.in_quotes {
            row.line = line;
            row.ends.clear();
            row.text.clear();
        }
        let is_plain = !self.in_quotes && self.delimiter != SPACES && !text.contains('"');
        if is_plain && text.as_bytes().contains(&self.delimiter) {
            // Most lines need no unquoting, so they are copied whole, which is much quicker.
            let is_end = |&(_, byte): &(usize, u8)| byte == self.delimiter || byte == b'\n';
            row.ends.extend(text.bytes().enumerate().filter(is_end).map(|(at, _)| at));
            row.text.push_str(text);
        } else {
            let mut rest = text;
            while !rest.is_empty() {
                rest = self.take_cell(rest, row);
            }
        }
        if row.len() > limits::COLUMNS {
            let (found, limit) = (row.len(), limits::COLUMNS);
            return refuse(row.line, format!("{found} columns are over the limit of {limit}"));
        }
        Ok(())
    }

    /// Moves one cell from the start of `text` to `row`, and returns the rest of the line.
    fn take_cell<'a>(&mut self, mut text: &'a str, row: &mut Row) -> &'a str {
        let delimiter = self.delimiter;
        if !self.in_quotes {
            let is_padding = |&byte: &u8| byte == b' ' || (byte == b'\t' && delimiter != b'\t');
            text = &text[text.bytes().take_while(is_padding).count()..];
            // A blank line has no cell, and none follows the spaces at the end of a line.
            if text == "\n" && (row.len() == 0 || delimiter == SPACES) {
                return "";
            }
            self.in_quotes = self.quoting && text.starts_with('"');
            text = &text[usize::from(self.in_quotes)..];
        }
        while self.in_quotes {
            let Some(quote) = text.bytes().position(|byte| byte == b'"') else {
                row.text.push_str(text);
                return "";
            };
            // Two quotes stand for one, and a single one closes the cell.
            self.in_quotes = text[quote + 1..].starts_with('"');
            let end = quote + usize::from(self.in_quotes);
            row.text.push_str(&text[..end]);
            text = &text[end + 1..];
        }
        let is_end =
            |byte| byte == delimiter || byte == b'\n' || (byte, delimiter) == (b'\t', SPACES);
        let (cell, rest) =
            text.split_at(text.bytes().position(is_end).map_or(text.len(), |end| end + 1));
        row.text.push_str(cell);
        row.ends.push(row.text.len() - 1);
        rest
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
    let mut splitter =
        Splitter { delimiter, quoting: quotes != Some(Answer::No), in_quotes: false };
    let parse = |rows: &mut Producer<Row>| {
        each_line(text, skip, |line, text| {
            splitter.split(line, text, rows.slot())?;
            let bytes = rows.slot().text.len();
            Ok(splitter.in_quotes || rows.send(bytes))
        })?;
        if splitter.in_quotes {
            // The end of the file closes an open quote.
            splitter.split(0, "\"\n", rows.slot())?;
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
        fn text_without_padding_is_cut_as_the_csv_crate_cuts_it(text in "[a\",\né]{0,24}\n") {
            let mut found = Vec::new();
            each_row(text.as_bytes(), 0, b',', None, |row| {
                found.extend((row.len() > 0).then(|| row.cells().map(str::to_owned).collect::<Vec<_>>()));
                Ok(())
            }).unwrap();
            let mut builder = csv::ReaderBuilder::new();
            let reader = builder.has_headers(false).flexible(true);
            let expected: Vec<Vec<String>> =
                reader.from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect();
            let expected: Vec<Vec<_>> =
                expected.iter().map(|row| row.iter().map(|cell| cell.trim()).collect()).collect();
            prop_assert_eq!(found, expected);
        }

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
