//! A CSV or TSV file as named columns and rows of data, with everything else in it set aside.

use std::collections::{HashMap, HashSet};
use std::mem;

use trainyard::{Error, Result};

use super::delimiter::Sample;
use super::header;
use super::rows::{self, Row};
use crate::input::args::{Answer, Dialect, Purpose};
use crate::input::categories::normalized;
use crate::input::missing::Missing;
use crate::input::notes::{Tally, listed, quoted, refuse};
use crate::input::number::is_number;
use crate::input::source::Source;

pub struct Table<'a> {
    source: &'a Source,
    dialect: &'a Dialect,
    purpose: Purpose,
    pub delimiter: u8,
    /// No two are alike. A column without a name is called by its number.
    pub names: Vec<String>,
    header: Option<Row>,
    /// Whether the first column has no name, as when R or pandas saves the names of rows.
    pub has_row_names: bool,
    /// The line of the header, or else of the first row of data.
    top_line: u64,
    /// How many columns at the end have neither a name nor values.
    blank_columns: usize,
}

impl<'a> Table<'a> {
    /// Works out the layout. A first row that holds most of the `expected` names is a header.
    pub fn open(
        source: &'a Source,
        head: &str,
        dialect: &'a Dialect,
        purpose: Purpose,
        expected: &[&str],
    ) -> Result<Self> {
        let first_line = head.lines().next().unwrap_or("").trim_matches('"');
        let sample = match expected {
            // In a file of one column, commas and spaces are part of the values.
            [only]
                if purpose == Purpose::Predict
                    && dialect.delimiter.is_none()
                    && folded(first_line) == folded(only) =>
            {
                Sample::cut(head, b'\t', dialect)?
            }
            _ => Sample::detect(head, dialect)?,
        };
        let Sample { delimiter, rows, width: usual, .. } = sample;
        let missing = Missing { added: dialect.missing.clone(), ..Missing::default() };
        // A delimiter at the end of every row makes no column.
        let width = rows.iter().filter(|row| row.len() == usual).map(Row::used_len).max();
        let width = width.ok_or_else(|| Error::other("it has no rows"))?;
        let is_full = |row: &Row| {
            let is_comment = row.has_comment_mark() && row.used_len() != width;
            row.len() >= width && (row.used_len() >= width || row.filled() > 2) && !is_comment
        };
        let full = rows.iter().position(is_full).unwrap_or(0);
        let has_names = |row: &Row| {
            let cells: HashSet<_> = row.cells().map(folded).collect();
            let found = |name: &&&str| !is_number(name) && cells.contains(&folded(name));
            2 * expected.iter().filter(found).count() > expected.len()
        };
        let is_header = |at: usize| match has_names(&rows[at]) {
            true => Some(true),
            false => header::is_header(&rows[at], &rows[at + 1..], &missing),
        };
        let looks_like_header = is_header(full);

        // R's `write.table` gives the column of row names no cell in the header.
        let is_short_header = |row: &Row| {
            let all_words = row.filled() == row.len() && !row.cells().any(is_number);
            width > 2 && row.len() == width - 1 && all_words && !row.has_comment_mark()
        };
        let short = full > 0
            && looks_like_header != Some(true)
            && dialect.header != Some(Answer::No)
            && is_short_header(&rows[full - 1]);
        let is_title = |row: &&Row| {
            row.has_comment_mark() || (row.filled() == 1 && !row.cells().any(is_number))
        };
        let first = match (dialect.skip, looks_like_header) {
            (Some(_), _) => 0,
            _ if short => full - 1,
            (None, Some(true)) => full,
            _ => rows[..full].iter().take_while(is_title).count(),
        };
        let short = short && first == full - 1;
        let has_header = match dialect.header {
            Some(answer) => answer == Answer::Yes,
            None if short => true,
            None => is_header(first).map_or_else(
                || refuse(rows[first].line, format!(
                    "cannot tell whether {} are names of columns or data; say which with --header yes or --header no",
                    listed(&rows[first].cells().collect::<Vec<_>>())
                )),
                Ok,
            )?,
        };

        let top = &rows[first];
        let header = has_header.then(|| top.clone());
        if has_header && !short && (top.len() < width || top.used_len() > usual) {
            return ragged(top, width);
        }
        let mut given = vec![""; usize::from(short)];
        given.extend(header.iter().flat_map(Row::cells));
        given.resize(width, "");
        // NumPy saves its header as a comment.
        given[0] = given[0].strip_prefix("# ").unwrap_or(given[0]);
        Ok(Self {
            source,
            dialect,
            delimiter,
            purpose,
            has_row_names: has_header && matches!(given[0], "" | "Unnamed: 0"),
            names: distinct(&given),
            top_line: top.line,
            header,
            blank_columns: usual - width,
        })
    }

    pub fn has_header(&self) -> bool {
        self.header.is_some()
    }

    /// How the file is written, in a few words.
    pub fn describe(&self) -> String {
        let header = if self.has_header() { "a header" } else { "no header" };
        format!("cells separated by {:?}, {header}", char::from(self.delimiter))
    }

    /// Finds columns by name: as spelt, or else whatever the case and the marks between words.
    pub fn finder(&self) -> impl Fn(&str) -> Option<usize> {
        let exact: HashMap<_, _> = self.names.iter().map(String::as_str).zip(0..).collect();
        let mut loose = HashMap::new();
        for (column, name) in self.names.iter().enumerate() {
            loose.entry(folded(name)).and_modify(|only| *only = None).or_insert(Some(column));
        }
        move |name| exact.get(name).copied().or_else(|| *loose.get(&folded(name))?)
    }

    /// The column that the value of `flag` names or numbers.
    pub fn column(&self, flag: &str, value: &str) -> Result<usize> {
        let width = self.names.len();
        let numbered = || value.parse().ok().filter(|n| (1..=width).contains(n)).map(|n| n - 1);
        self.finder()(value).or_else(numbered).ok_or_else(|| {
            let names = match self.header {
                Some(_) => format!("are named {}", listed(&self.names)),
                None => "have no header (--header yes says that they do)".to_owned(),
            };
            let value = quoted(value);
            Error::other(format!("{flag} {value} matches no single column; they are numbered 1 to {width} and {names}"))
        })
    }

    /// The value of a flag that chooses this column. A shell leaves it as it is.
    pub fn flag_value(&self, column: usize) -> String {
        let name = &self.names[column];
        let is_plain = name.chars().all(|c| c.is_alphanumeric() || c == '_');
        if is_plain { name.clone() } else { (column + 1).to_string() }
    }

    /// The columns that the values of `flag` name or number, singly or with commas between them.
    pub fn columns(&self, flag: &str, values: &[String]) -> Result<Vec<usize>> {
        let mut columns = Vec::new();
        for value in values {
            match self.column(flag, value) {
                Ok(column) => columns.push(column),
                Err(_) => {
                    for piece in value.split(',') {
                        columns.push(self.column(flag, piece.trim())?);
                    }
                }
            }
        }
        Ok(columns)
    }

    /// Calls `visit` with each row of data. Returns notes on the lines that are not data.
    pub fn each_row(
        &self,
        mut visit: impl FnMut(&Row) -> Result<()> + Send,
    ) -> Result<Vec<String>> {
        let (width, quotes) = (self.names.len(), self.dialect.quotes);
        let is_predicting = self.purpose == Purpose::Predict;
        let [mut titles, mut empty, mut blank, mut others] = <[Tally; 4]>::default();
        let mut blank_lines = 0;
        rows::each_row(self.source.text()?, self.source.skip, self.delimiter, quotes, |row| {
            if row.len() == 0 {
                blank_lines += u64::from(is_predicting);
                return Ok(());
            }
            let blank_above = row.line - mem::take(&mut blank_lines)..row.line;
            let is_empty = row.cell(0).is_empty() && row.used_len() == 0;
            if self.is_above_data(row) {
                if row.line < self.top_line && !is_empty {
                    titles.add(row.line, row.cell(0));
                }
                return Ok(());
            }
            // A blank line is how a table of one column writes an empty cell.
            for line in blank_above {
                if width == 1 {
                    empty.add(line, "");
                    visit(&Row::blank(line))?;
                } else {
                    blank.add(line, "");
                }
            }
            if quotes.is_none() && row.swallows_rows(self.delimiter, width) {
                refuse(
                    row.line,
                    "a quote opens here and seems to swallow the next rows; close it, or say whether quotes enclose cells with --quotes yes or --quotes no",
                )
            } else if is_empty {
                empty.add(row.line, "");
                if is_predicting { visit(row) } else { Ok(()) }
            } else if self.is_decoration(row) {
                others.add(row.line, row.cell(0));
                Ok(())
            } else if row.len() < width || (row.len() > width && row.used_len() > width) {
                ragged(row, width)
            } else {
                visit(row)
            }
        })?;
        let columns = self.blank_columns;
        let notes = [
            (columns > 0).then(|| format!("empty columns at the end, left out: {columns}")),
            titles.note("lines above the table, left out"),
            empty.note(if is_predicting {
                "empty rows, predicted with every value missing"
            } else {
                "empty rows, left out"
            }),
            blank.note("blank lines, given no prediction"),
            others.note("comments, rules and repeated headers, left out"),
        ];
        Ok(notes.into_iter().flatten().collect())
    }

    /// Whether a row is the header, or a title above the table.
    fn is_above_data(&self, row: &Row) -> bool {
        if self.has_header() {
            return row.line <= self.top_line;
        }
        // A row whose cells are mostly empty looks like a title, but it needs its prediction.
        let needs_prediction = || {
            self.purpose == Purpose::Predict
                && row.len() >= self.names.len()
                && !row.has_comment_mark()
        };
        row.line < self.top_line && !needs_prediction()
    }

    /// Whether a row is a comment, a rule such as `---|---`, or a repeat of the header.
    fn is_decoration(&self, row: &Row) -> bool {
        let width = self.names.len();
        let is_rule = |cell: &str| {
            cell.bytes().all(|byte| matches!(byte, b'-' | b'=' | b'_' | b'+' | b'|' | b':'))
        };
        (row.len() != width && row.has_comment_mark() && row.used_len() < width)
            || (row.cells().all(is_rule) && row.cells().any(|cell| cell.len() > 2))
            || self.header.as_ref().is_some_and(|header| row.cells().eq(header.cells()))
    }
}

fn ragged<T>(row: &Row, width: usize) -> Result<T> {
    refuse(
        row.line,
        format!(
            "the table has {width} columns, but the row that starts with {} has {}; mend it, or see --delimiter, --quotes and --skip",
            quoted(row.cell(0)),
            row.len()
        ),
    )
}

/// A column's name without letter case and the marks between its words.
fn folded(name: &str) -> String {
    normalized(name.trim()).to_lowercase().replace([' ', '_', '-', '.'], "")
}

/// The names of the columns, with a number for each that is empty or taken.
fn distinct(given: &[&str]) -> Vec<String> {
    let mut taken = HashSet::new();
    let mut repeats = HashMap::new();
    let name = |(column, &given): (usize, &&str)| {
        let base =
            if given.is_empty() { format!("column {}", column + 1) } else { given.to_owned() };
        let mut name = base.clone();
        while !taken.insert(name.clone()) {
            let count = repeats.entry(base.clone()).and_modify(|count| *count += 1).or_insert(2);
            name = format!("{base} ({count})");
        }
        name
    };
    given.iter().enumerate().map(name).collect()
}
