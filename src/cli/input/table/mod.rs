//! Tables: CSV, TSV and their like, as named columns and rows of data with everything else set aside.
//!
//! `rows` cuts text into cells, and `sample` examines the first rows. `survey` decides the features
//! from what each column of a training file holds, and `encode` makes them.

mod encode;
mod rows;
mod sample;
mod survey;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};
use itertools::Itertools;

pub use self::encode::encode;
use self::rows::{RowReader, TableRow};
use self::sample::Sample;
pub use self::survey::survey;
use super::categories::normalized;
use super::missing::Missing;
use super::notes::{Notes, listed, quoted};
use super::number::is_number;
use super::pipeline;
use super::source::{InputFile, NumberedLine};

/// A table in a file.
pub struct Sheet<'a> {
    pub source: &'a InputFile,
    pub delimiter: u8,
    /// No two are alike. A column without a name is called by its number.
    pub names: Vec<String>,
    pub has_header: bool,
    /// Whether the first column has no name, as when R or pandas saves the names of rows.
    pub has_row_names: bool,
    /// The header, or else the first row of data.
    top: TableRow,
    /// How many columns at the end have neither a name nor values.
    blank_columns: usize,
}

impl<'a> Sheet<'a> {
    /// Works out the layout. A first row that holds most of the `expected` names is a header.
    pub fn open(source: &'a InputFile, head: &[NumberedLine], expected: &[&str]) -> Result<Self> {
        let dialect = &source.dialect;
        // In a file of one column, commas and spaces are part of the values.
        let is_one_column = matches!((expected, head), ([only], [(_, text), ..])
            if source.is_predicted && folded(text.trim_matches('"')) == folded(only));
        let Sample { delimiter, rows, width: usual, .. } =
            match dialect.delimiter.or(is_one_column.then_some(b'\t')) {
                Some(delimiter) => Sample::cut(head, delimiter, dialect)?,
                None => Sample::detect(head, dialect)?,
            };
        // A delimiter at the end of every row makes no column.
        let width = rows.iter().filter(|row| row.len() == usual).map(TableRow::used_len).max();
        let width = width.context("it has no rows")?;
        let is_full = |row: &TableRow| {
            let is_comment = row.has_comment_mark() && row.used_len() != width;
            row.len() >= width && (row.used_len() >= width || row.filled() > 2) && !is_comment
        };
        let full = rows.iter().position(is_full).unwrap_or(0);
        let missing = Missing { added: dialect.missing.clone(), ..Missing::default() };
        let is_header = |at: usize| {
            let rest = &rows[at + 1..];
            let cells: HashSet<_> = rows[at].cells().map(folded).collect();
            let found = |name: &&&str| !is_number(name) && cells.contains(&folded(name));
            let has_names = 2 * expected.iter().filter(found).count() > expected.len();
            if has_names { Some(true) } else { sample::is_header(&rows[at], rest, &missing) }
        };

        // R's `write.table` gives the column of row names no cell in the header.
        let is_short_header = |row: &TableRow| {
            let all_words = row.filled() == row.len() && !row.cells().any(is_number);
            width > 2 && row.len() == width - 1 && all_words && !row.has_comment_mark()
        };
        let is_title = |row: &&TableRow| {
            row.has_comment_mark() || (row.filled() == 1 && !row.cells().any(is_number))
        };
        let may_be_short =
            full > 0 && dialect.header != Some(false) && (dialect.skip.is_none() || full == 1);
        let (first, is_short) = match (dialect.skip, is_header(full) == Some(true)) {
            (_, false) if may_be_short && is_short_header(&rows[full - 1]) => (full - 1, true),
            (Some(_), _) => (0, false),
            (None, true) => (full, false),
            (None, false) => (rows[..full].iter().take_while(is_title).count(), false),
        };
        let top = rows[first].clone();
        let known = dialect.header.or(is_short.then_some(true));
        let has_header = known.or_else(|| is_header(first)).with_context(|| {
            let doubt = format!("whether {} are names of columns or data", listed(top.cells()));
            format!(
                "line {}: cannot tell {doubt}; say which with --header yes or --header no",
                top.line
            )
        })?;
        if has_header && !is_short && (top.len() < width || top.used_len() > usual) {
            return ragged(&top, width);
        }

        let mut given = vec![""; usize::from(is_short)];
        given.extend(top.cells().filter(|_| has_header));
        given.resize(width, "");
        // NumPy saves its header as a comment.
        given[0] = given[0].strip_prefix("# ").unwrap_or(given[0]);
        let has_row_names = has_header && matches!(given[0], "" | "Unnamed: 0");
        let names = distinct(&given);
        let blank_columns = usual - width;
        Ok(Self { source, delimiter, names, has_header, has_row_names, top, blank_columns })
    }

    /// How the file is written, in a few words.
    pub fn describe(&self) -> String {
        let header = if self.has_header { "a header" } else { "no header" };
        format!("cells separated by {:?}, {header}", char::from(self.delimiter))
    }

    /// Finds columns by name: as spelt, or else whatever the case and the marks between words.
    pub fn finder(&self) -> impl Fn(&str) -> Option<usize> {
        let exact: HashMap<_, _> = self.names.iter().map(String::as_str).zip(0..).collect();
        let loose = self.names.iter().map(|name| folded(name)).zip(0..).into_group_map();
        let only = move |name: &str| loose.get(&folded(name))?.iter().copied().exactly_one().ok();
        move |name| exact.get(name).copied().or_else(|| only(name))
    }

    /// The column that the value of `flag` names or numbers.
    pub fn column(&self, flag: &str, value: &str) -> Result<usize> {
        let width = self.names.len();
        let numbered = value.parse().ok().filter(|n| (1..=width).contains(n)).map(|n| n - 1);
        self.finder()(value).or(numbered).with_context(|| {
            let names = match self.has_header {
                true => format!("are named {}", listed(&self.names)),
                false => "have no header (--header yes says that they do)".to_owned(),
            };
            let value = quoted(value);
            format!("{flag} {value} matches no single column; they are numbered 1 to {width} and {names}")
        })
    }

    /// The columns that the values of `flag` name or number, singly or with commas between them.
    pub fn columns(&self, flag: &str, values: &[String]) -> Result<Vec<usize>> {
        let pieces = values.iter().flat_map(|value| match self.column(flag, value) {
            Ok(_) => vec![value.as_str()],
            Err(_) => value.split(',').map(str::trim).collect(),
        });
        pieces.map(|piece| self.column(flag, piece)).collect()
    }

    /// Calls `visit` with each row of data. Returns notes on the lines that are not data.
    pub fn each_row(&self, mut visit: impl FnMut(&TableRow) -> Result<()> + Send) -> Result<Notes> {
        let InputFile { dialect, is_predicted, .. } = self.source;
        let width = self.names.len();
        let mut notes = Notes::default();
        if self.blank_columns > 0 {
            notes.say(format!("empty columns at the end, left out: {}", self.blank_columns));
        }
        let empty_rows = match is_predicted {
            true => "empty rows, predicted with every value missing",
            false => "empty rows, left out",
        };
        let sort_out = |row: &TableRow| {
            let line = row.line;
            let is_empty = row.used_len() == 0;
            if self.is_above_data(row) {
                if line < self.top.line && !is_empty {
                    notes.tally("lines above the table, left out").add(line, row.cell(0));
                }
                return Ok(());
            }
            for line in (line - row.blank_lines..line).filter(|_| *is_predicted) {
                // A blank line is how a table of one column writes an empty cell.
                if width == 1 {
                    notes.tally(empty_rows).add(line, "");
                    visit(&TableRow { line, ..TableRow::default() })?;
                } else {
                    notes.tally("blank lines, given no prediction").add(line, "");
                }
            }
            if dialect.quotes.is_none() && row.swallows_rows(self.delimiter, width) {
                bail!(
                    "line {line}: a quote opens here and seems to swallow the next rows; close it, or say whether quotes enclose cells with --quotes yes or --quotes no"
                )
            } else if is_empty {
                notes.tally(empty_rows).add(line, "");
                if *is_predicted { visit(row) } else { Ok(()) }
            } else if self.is_decoration(row) {
                let what = "comments, rules and repeated headers, left out";
                notes.tally(what).add(line, row.cell(0));
                Ok(())
            } else if row.len() < width || row.used_len() > width {
                ragged(row, width)
            } else {
                visit(row)
            }
        };
        let mut reader = RowReader::new(self.delimiter, dialect);
        let mut lines = self.source.lines()?;
        pipeline::run(|row| reader.read(&mut lines, row), sort_out)?;
        Ok(notes)
    }

    /// Whether a row is the header, or a title above the table.
    fn is_above_data(&self, row: &TableRow) -> bool {
        if self.has_header {
            return row.line <= self.top.line;
        }
        // A row whose cells are mostly empty looks like a title, but it needs its prediction.
        let may_be_data = row.len() >= self.names.len() && !row.has_comment_mark();
        row.line < self.top.line && !(self.source.is_predicted && may_be_data)
    }

    /// Whether a row is a comment, a rule such as `---|---`, or a repeat of the header.
    fn is_decoration(&self, row: &TableRow) -> bool {
        let width = self.names.len();
        let is_rule = |cell: &str| cell.bytes().all(|byte| b"-=_+|:".contains(&byte));
        (row.len() != width && row.has_comment_mark() && row.used_len() < width)
            || (row.cells().all(is_rule) && row.cells().any(|cell| cell.len() > 2))
            || (self.has_header && row.cells().eq(self.top.cells()))
    }
}

fn ragged<T>(row: &TableRow, width: usize) -> Result<T> {
    let line = row.line;
    let start = quoted(row.cell(0));
    let cells = row.len();
    bail!(
        "line {line}: the table has {width} columns, but the row that starts with {start} has {cells}; mend it, or see --delimiter, --quotes and --skip"
    )
}

/// A column's name without letter case and the marks between its words.
fn folded(name: &str) -> String {
    normalized(name.trim()).to_lowercase().replace([' ', '_', '-', '.'], "")
}

/// The names of the columns, with a number for each that is empty or taken.
fn distinct(given: &[&str]) -> Vec<String> {
    // Each name that is taken has the last number that was put after it.
    let mut taken = HashMap::new();
    let mut names = Vec::new();
    for (number, &given) in (1..).zip(given) {
        let base = if given.is_empty() { format!("column {number}") } else { given.to_owned() };
        let mut name = base.clone();
        while taken.contains_key(&name) {
            let count = taken.entry(base.clone()).and_modify(|count| *count += 1).or_default();
            name = format!("{base} ({count})");
        }
        taken.insert(name.clone(), 1);
        names.push(name);
    }
    names
}
