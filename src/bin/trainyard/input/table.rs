//! A CSV or TSV file as named columns and rows of data, with everything else in it set aside.

use std::collections::{HashMap, HashSet};

use trainyard::{Error, Result};

use super::args::{Answer, Decimal, Dialect};
use super::notes::{Tally, listed, quoted, refuse};
use super::rows::{self, Row};
use super::sniff::{self, Sample};
use super::source::Source;
use super::words::normal;

pub struct Table<'a> {
    source: &'a Source,
    dialect: &'a Dialect,
    delimiter: u8,
    pub decimal: Option<Decimal>,
    /// No two are alike. A column without a name is called by its number.
    pub names: Vec<String>,
    header: Option<Row>,
    /// Whether the first column has no name, as when R or pandas saves the names of rows.
    pub has_row_names: bool,
    /// How many lines stand above the first row of data.
    start: u64,
    titles: Tally,
    /// How many columns at the end have neither a name nor values.
    blank_columns: usize,
}

impl<'a> Table<'a> {
    /// Works out the layout. A first row that holds most of the `expected` names is a header.
    pub fn open(
        source: &'a Source,
        head: &str,
        dialect: &'a Dialect,
        expected: &[&str],
    ) -> Result<Self> {
        let Sample { delimiter, rows, usual, .. } = Sample::take(head, dialect)?;
        // A delimiter at the end of every row makes no column.
        let width = rows.iter().filter(|row| row.len() == usual).map(Row::reach).max();
        let width = width.ok_or_else(|| Error::other("it has no rows"))?;
        let is_full = |row: &Row| {
            let is_comment = row.cell(0).starts_with('#') && row.reach() != width;
            row.len() >= width && (row.reach() >= width || row.filled() > 2) && !is_comment
        };
        let full = rows.iter().position(is_full).unwrap_or(0);
        let has_names = |row: &Row| {
            let cells: HashSet<_> = row.cells().map(folded).collect();
            let found = |name: &&&str| !sniff::is_number(name) && cells.contains(&folded(name));
            2 * expected.iter().filter(found).count() > expected.len()
        };
        let is_header = |at: usize| match has_names(&rows[at]) {
            true => Some(true),
            false => sniff::is_header(&rows[at], &rows[at + 1..], &dialect.missing),
        };
        let looks_like_header = is_header(full);

        // R's `write.table` gives the column of row names no cell in the header.
        let is_short_header = |row: &Row| {
            let all_words = row.filled() == row.len() && !row.cells().any(sniff::is_number);
            width > 2 && row.len() == width - 1 && all_words && !row.cell(0).starts_with('#')
        };
        let short = full > 0
            && looks_like_header != Some(true)
            && dialect.header != Some(Answer::No)
            && is_short_header(&rows[full - 1]);
        let is_title = |row: &&Row| {
            row.cell(0).starts_with('#')
                || (row.filled() == 1 && !row.cells().any(sniff::is_number))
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

        let mut titles = Tally::default();
        rows[..first].iter().for_each(|row| titles.add(row.line, row.cell(0)));
        let top = &rows[first];
        let header = has_header.then(|| top.clone());
        if has_header && !short && (top.len() < width || top.reach() > usual) {
            return ragged(top, width);
        }
        let mut given = vec![""; usize::from(short)];
        given.extend(header.iter().flat_map(Row::cells));
        given.resize(width, "");
        // NumPy saves its header as a comment.
        given[0] = given[0].strip_prefix("# ").unwrap_or(given[0]);
        let data = &rows[first + usize::from(has_header)..];
        Ok(Self {
            source,
            dialect,
            delimiter,
            decimal: dialect
                .decimal
                .map_or_else(|| sniff::decimal(data, delimiter), |d| Ok(Some(d)))?,
            has_row_names: has_header && matches!(given[0], "" | "Unnamed: 0"),
            names: distinct(&given),
            start: if has_header { top.line + top.breaks as u64 } else { top.line - 1 },
            header,
            titles,
            blank_columns: usual - width,
        })
    }

    pub fn has_header(&self) -> bool {
        self.header.is_some()
    }

    /// How the file is written, in a few words.
    pub fn describe(&self) -> String {
        format!(
            "cells separated by {:?}, {}{}",
            char::from(self.delimiter),
            if self.has_header() { "a header" } else { "no header" },
            if self.decimal == Some(Decimal::Comma) { ", decimal commas" } else { "" }
        )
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
    pub fn rows(&self, mut visit: impl FnMut(&Row) -> Result<()> + Send) -> Result<Vec<String>> {
        let (width, quotes) = (self.names.len(), self.dialect.quotes);
        let (mut empty, mut asides) = (Tally::default(), Tally::default());
        let is_rule = |cell: &str| {
            cell.bytes().all(|byte| matches!(byte, b'-' | b'=' | b'_' | b'+' | b'|' | b':'))
        };
        let text = self.source.text(self.start)?;
        rows::each(text, self.start, (self.delimiter, quotes), |row| {
            let first = row.cell(0);
            if quotes.is_none() && row.swallows_rows(self.delimiter, width) {
                return refuse(
                    row.line,
                    "a quote opens here and seems to swallow the next rows; close it, or say whether quotes enclose cells with --quotes yes or --quotes no",
                );
            }
            if first.is_empty() && row.reach() == 0 {
                empty.add(row.line, "");
            } else if (first.starts_with('#') && row.reach() < width && row.len() != width)
                || (row.cells().all(is_rule) && row.cells().any(|cell| cell.len() > 2))
                || self.header.as_ref().is_some_and(|header| row.cells().eq(header.cells()))
            {
                asides.add(row.line, first);
            } else if row.len() < width || (row.len() > width && row.reach() > width) {
                return ragged(row, width);
            } else {
                visit(row)?;
            }
            Ok(())
        })?;
        let blank = self.blank_columns;
        let notes = [
            (blank > 0).then(|| format!("empty columns at the end, left out: {blank}")),
            self.titles.note("lines above the table, left out"),
            empty.note("empty rows, left out"),
            asides.note("comments, rules and repeated headers, left out"),
        ];
        Ok(notes.into_iter().flatten().collect())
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

fn folded(name: &str) -> String {
    normal(name.trim()).to_lowercase().replace([' ', '_', '-', '.'], "")
}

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
