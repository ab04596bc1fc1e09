//! Cutting a table's text into rows of cells.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use csv::StringRecord;

use crate::cli::input::args::Dialect;
use crate::cli::input::limits::COLUMNS;
use crate::cli::input::source::NumberedLine;

/// As a delimiter, this stands for any run of spaces and tabs.
pub const SPACES: u8 = b' ';

/// A row of a table.
#[derive(Clone, Default)]
pub struct TableRow {
    /// The line on which it starts.
    pub line: u64,
    /// How many blank lines there are between the row before and this one.
    pub blank_lines: u64,
    pub record: StringRecord,
}

impl TableRow {
    pub fn len(&self) -> usize {
        self.record.len()
    }

    /// A cell without its padding. Cells past the row's end are empty.
    #[inline(always)]
    pub fn cell(&self, column: usize) -> &str {
        let cell = self.record.get(column).unwrap_or("");
        // Few cells have padding, and two bytes tell that much sooner than `trim` does.
        let ends = [cell.bytes().next(), cell.bytes().next_back()];
        if matches!(ends, [Some(b'!'..=b'~'), Some(b'!'..=b'~')]) { cell } else { cell.trim() }
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        self.record.iter().map(str::trim)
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
        self.record.as_slice().contains('\n')
            && self.cells().any(|cell| {
                let rows = cell.lines().skip(1).filter(|line| !line.trim().is_empty()).count();
                rows > 0 && cell.matches(char::from(delimiter)).count() >= rows * (width - 1)
            })
    }

    pub fn has_comment_mark(&self) -> bool {
        self.cell(0).starts_with(['#', '%'])
    }
}

/// Where a byte is in its cell.
#[derive(Clone, Copy, PartialEq)]
enum InCell {
    Start,
    Bare,
    Quoted,
    /// The last quote has closed the cell, unless another follows.
    AfterQuote,
}

/// Gives the `csv` crate one row at a time, after doing the three things that it cannot do. It drops
/// the padding before a cell, so that a quote may follow, as in `1, "a, b"`. That also makes a run of
/// spaces one delimiter. And it counts blank lines.
pub struct RowReader {
    csv: csv::Reader<VecDeque<u8>>,
    delimiter: u8,
    has_quotes: bool,
}

impl RowReader {
    pub fn new(delimiter: u8, dialect: &Dialect) -> Self {
        let has_quotes = dialect.quotes.unwrap_or(true);
        let mut builder = csv::ReaderBuilder::new();
        builder.flexible(true).delimiter(delimiter).quoting(has_quotes);
        // `csv` would drop a byte-order mark from its first row, and then disagree with `feed` on
        // where that row ends. So it first gets a row of ours, which it takes for the header.
        let mut csv = builder.from_reader(VecDeque::from(*b"first\n"));
        csv.byte_headers().expect("a row in memory can be read");
        Self { csv, delimiter, has_quotes }
    }

    /// Overwrites `row` with the next row of `lines`. Returns its bytes, or None at the end.
    pub fn read(
        &mut self,
        lines: &mut impl Iterator<Item = Result<NumberedLine>>,
        row: &mut TableRow,
    ) -> Result<Option<usize>> {
        row.blank_lines = 0;
        let mut place = InCell::Start;
        while self.csv.get_ref().is_empty() {
            let Some((line, text)) = lines.next().transpose()? else { return Ok(None) };
            row.line = line;
            place = self.feed(&text, place);
            row.blank_lines += u64::from(self.csv.get_ref().is_empty());
        }
        while place == InCell::Quoted {
            // The end of the file closes an open quote.
            let (_, text) = lines.next().transpose()?.unwrap_or((0, "\"".to_owned()));
            self.csv.get_mut().push_back(b'\n');
            place = self.feed(&text, place);
        }
        self.csv.get_mut().push_back(b'\n');
        self.csv.read_record(&mut row.record)?;
        let (line, len) = (row.line, row.len());
        ensure!(len <= COLUMNS, "line {line}: {len} columns are over the limit of {COLUMNS}");
        Ok(Some(row.record.as_slice().len() + row.len()))
    }

    /// Hands a line that starts at `place` to `csv`, without padding. Returns where it ends.
    fn feed(&mut self, text: &str, mut place: InCell) -> InCell {
        let fed = self.csv.get_mut();
        let has_runs = self.delimiter == SPACES;
        let is_whole_row = place == InCell::Start && has_tidy_quotes(text, self.delimiter);
        if is_whole_row && !has_runs && !text.trim().is_empty() {
            // Padding matters only before a quote, so most lines can go as they are.
            fed.extend(text.as_bytes());
            return InCell::Bare;
        }
        for byte in text.bytes() {
            let byte =
                if has_runs && byte == b'\t' && place != InCell::Quoted { SPACES } else { byte };
            place = match (place, byte) {
                (InCell::Quoted, b'"') => InCell::AfterQuote,
                (InCell::Quoted, _) => InCell::Quoted,
                (InCell::Start, b' ') => continue,
                _ if byte == self.delimiter => InCell::Start,
                (InCell::Start, b'\t') => continue,
                (InCell::Start | InCell::AfterQuote, b'"') if self.has_quotes => InCell::Quoted,
                _ => InCell::Bare,
            };
            fed.push_back(byte);
        }
        if has_runs && place == InCell::Start {
            // No cell follows the spaces at the end of a line.
            fed.pop_back();
        }
        place
    }
}

/// Whether each quote that a line opens stands at the very start of a cell, and is closed again.
fn has_tidy_quotes(line: &str, delimiter: u8) -> bool {
    if !line.contains('"') {
        return true;
    }
    let mut is_open = false;
    let mut before = delimiter;
    for byte in line.bytes() {
        if byte == b'"' {
            if !is_open && before != delimiter {
                return false;
            }
            is_open = !is_open;
        }
        before = byte;
    }
    !is_open
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn cut(text: &str, delimiter: u8) -> Vec<Vec<String>> {
        let mut lines = (1..).zip(text.lines().map(str::to_owned)).map(Ok);
        let mut reader = RowReader::new(delimiter, &Dialect::default());
        let mut row = TableRow::default();
        let mut rows = Vec::new();
        while reader.read(&mut lines, &mut row).unwrap().is_some() {
            rows.push(row.cells().map(str::to_owned).collect());
        }
        rows
    }

    #[test]
    fn a_second_byte_order_mark_is_text() {
        assert_eq!(cut("\u{feff}\na,b\n", b','), [vec!["\u{feff}"], vec!["a", "b"]]);
        assert_eq!(cut("\u{feff}\"a,b\nc,d\n", b','), [["\u{feff}\"a", "b"], ["c", "d"]]);
    }

    proptest! {
        #[test]
        fn text_without_padding_is_cut_as_the_csv_crate_cuts_it(text in "[a\",\né]{0,24}\n") {
            let found = cut(&text, b',');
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
            let found = cut(&table.iter().map(line).collect::<String>(), delimiter.as_bytes()[0]);
            let expected: Vec<Vec<_>> =
                table.iter().map(|row| row.iter().map(|cell| cell.trim()).collect()).collect();
            prop_assert_eq!(found, expected);
        }
    }
}
