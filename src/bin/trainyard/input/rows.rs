//! Cutting a table's text into rows of cells.

use std::io::Read;

use csv::StringRecord;
use trainyard::{Error, Result};

use super::args::Answer;
use super::limits;
use super::notes::refuse;
use super::relay::relay;
use super::source::{BUFFER, NOT_TEXT, has_byte};

/// A row of a table, and the line on which it starts.
#[derive(Default)]
pub struct Row {
    pub line: u64,
    /// How many line ends lie inside its quotes.
    pub breaks: usize,
    record: StringRecord,
}

/// A record keeps room for the longest row that it ever held, and a derived clone would copy that.
impl Clone for Row {
    fn clone(&self) -> Self {
        Self { record: self.record.iter().collect(), ..*self }
    }
}

impl Row {
    pub fn len(&self) -> usize {
        self.record.len()
    }

    /// A cell without its padding. Cells past the row's end are empty.
    #[inline(always)]
    pub fn cell(&self, column: usize) -> &str {
        let cell = self.record.get(column).unwrap_or("");
        let bytes = cell.as_bytes();
        let bare = |end: Option<&u8>| end.is_some_and(u8::is_ascii_graphic);
        if bare(bytes.first()) && bare(bytes.last()) { cell } else { trimmed(cell) }
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|column| self.cell(column))
    }

    pub fn filled(&self) -> usize {
        self.cells().filter(|cell| !cell.is_empty()).count()
    }

    /// The number of cells up to the last that is not empty.
    pub fn reach(&self) -> usize {
        (0..self.len()).rfind(|&column| !self.cell(column).is_empty()).map_or(0, |last| last + 1)
    }

    /// Whether quotes enclose as many delimiters as whole rows of `width` cells would have.
    pub fn swallows_rows(&self, delimiter: u8, width: usize) -> bool {
        self.breaks > 0
            && self.cells().any(|cell| {
                let rows = cell.lines().skip(1).filter(|line| !line.trim().is_empty()).count();
                rows > 0 && cell.matches(char::from(delimiter)).count() >= rows * (width - 1)
            })
    }

    /// Honours quotes that follow padding, as in `1, "a, b"`, which the CSV parser takes for text.
    fn unquote_padded(&mut self, delimiter: u8) {
        let (mut mended, mut column) = (StringRecord::new(), 0);
        let mut closable = true;
        while column < self.len() {
            let opens = self.record[column].starts_with(' ') && self.cell(column).starts_with('"');
            let closes =
                |&last: &usize| self.cell(last)[usize::from(last == column)..].ends_with('"');
            if let Some(last) =
                (opens && closable).then(|| (column..self.len()).find(closes)).flatten()
            {
                let pieces: Vec<_> = (column..=last).map(|piece| &self.record[piece]).collect();
                let joined = pieces.join(&char::from(delimiter).to_string());
                let joined = joined.trim();
                mended.push_field(&joined[1..joined.len() - 1].replace("\"\"", "\""));
                column = last + 1;
            } else {
                closable &= !opens;
                mended.push_field(&self.record[column]);
                column += 1;
            }
        }
        self.record = mended;
    }
}

/// Out of line, which keeps `Row::cell` small enough to inline in the loops over cells.
#[inline(never)]
fn trimmed(cell: &str) -> &str {
    cell.trim()
}

/// Calls `visit` with each row of `text`, which starts after line `skip` of its file.
pub fn each(
    text: impl Read,
    skip: u64,
    (delimiter, quotes): (u8, Option<Answer>),
    visit: impl FnMut(&Row) -> Result<()> + Send,
) -> Result<()> {
    let quoting = quotes != Some(Answer::No);
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(quoting)
        .buffer_capacity(BUFFER)
        .from_reader(text);
    let mut read = |row: &mut Row| {
        let before = reader.position().line();
        let read = reader.read_record(&mut row.record);
        let after = reader.position().line();
        match read {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err(error) if error.is_io_error() => return Err(Error::other(error)),
            Err(_) => return refuse(skip + after - 1, NOT_TEXT),
        }
        // The parser's own position for a row is that of the empty lines before it.
        let text = row.record.as_slice();
        row.breaks = if after - before > 1 { text.matches('\n').count() } else { 0 };
        row.line = skip + (after - 1 - row.breaks as u64).max(before);
        if delimiter == b' ' {
            row.record = row.record.iter().filter(|cell| !cell.is_empty()).collect();
        } else if quoting && has_byte(text.as_bytes(), b'"') {
            row.unquote_padded(delimiter);
        }
        if row.len() > limits::COLUMNS {
            let (found, limit) = (row.len(), limits::COLUMNS);
            return refuse(row.line, format!("{found} columns are over the limit of {limit}"));
        }
        Ok(true)
    };
    relay(
        |rows| {
            while read(rows.slot())? {
                let record = &rows.slot().record;
                let bytes = record.as_slice().len() + record.len();
                if !rows.pass(bytes) {
                    break;
                }
            }
            Ok(())
        },
        visit,
    )
}
