//! Working out from a table's first rows what separates its cells, and whether it has a header.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use itertools::Itertools;

use super::rows::{RowReader, SPACES, TableRow};
use crate::cli::input::args::Dialect;
use crate::cli::input::missing::Missing;
use crate::cli::input::number::is_number;
use crate::cli::input::source::NumberedLine;

/// The first rows that are not empty, cut at one delimiter.
pub struct Sample {
    pub delimiter: u8,
    pub rows: Vec<TableRow>,
    /// The most common number of cells in a row.
    pub width: usize,
    /// How many rows have that number.
    agreeing: usize,
}

impl Sample {
    pub fn cut(head: &[NumberedLine], delimiter: u8, dialect: &Dialect) -> Result<Self> {
        let mut reader = RowReader::new(delimiter, dialect);
        let mut lines = head.iter().cloned().map(Ok);
        let mut rows = Vec::new();
        let mut lengths = BTreeMap::new();
        let mut row = TableRow::default();
        while reader.read(&mut lines, &mut row)?.is_some() {
            if row.used_len() > 0 {
                *lengths.entry(row.len()).or_insert(0) += usize::from(!row.has_comment_mark());
                // A clone would keep all the room that an earlier, long line needed.
                rows.push(std::mem::take(&mut row));
            }
        }
        // In a short file, titles may outnumber the rows; they do not come last.
        if rows.last().is_some_and(|last| last.len() > 1) {
            lengths.remove(&1);
        }
        let (width, agreeing) = lengths.into_iter().max_by_key(|&(_, rows)| rows).unwrap_or((1, 0));
        Ok(Self { delimiter, rows, width, agreeing })
    }

    /// Takes the delimiter that cuts most rows into the same number of cells.
    pub fn detect(head: &[NumberedLine], dialect: &Dialect) -> Result<Self> {
        let best = Self::cut_at_best_character(head, dialect)?;
        // Runs of spaces inside cells mean that the character is not what aligns the columns. It may
        // be one tab among the spaces, or a decimal comma.
        let has_run = |row: &&TableRow| row.cells().any(|cell| cell.contains("  "));
        if best.width > 1 && 2 * best.rows.iter().filter(has_run).count() <= best.rows.len() {
            return Ok(best);
        }
        let spaces = Self::cut(head, SPACES, dialect)?;
        let is_better = match best.width {
            1 => 10 * spaces.agreeing >= 9 * spaces.rows.len(),
            _ => spaces.agreeing >= best.agreeing && spaces.width >= best.width,
        };
        Ok(if is_better { spaces } else { best })
    }

    fn cut_at_best_character(head: &[NumberedLine], dialect: &Dialect) -> Result<Self> {
        let commas = Self::cut(head, b',', dialect)?;
        let mut others = Vec::new();
        // Of equals the last is taken, and that is the tab.
        for delimiter in [b'|', b';', b'\t'] {
            if head.iter().any(|(_, text)| text.as_bytes().contains(&delimiter)) {
                others.push(Self::cut(head, delimiter, dialect)?);
            }
        }
        let best =
            others.into_iter().filter(|other| other.width > 1).max_by_key(|other| other.agreeing);
        let Some(other) = best else { return Ok(commas) };
        let last_cells = other.rows.last().into_iter().flat_map(TableRow::cells);
        let has_decimal_commas = last_cells.filter(|cell| cell.contains(',')).all(is_number);
        let is_tied = other.agreeing == commas.agreeing;
        if commas.width == 1
            || other.agreeing > commas.agreeing
            || (2 * other.agreeing > commas.agreeing && has_decimal_commas)
            || (is_tied && other.delimiter == b'\t')
        {
            return Ok(other);
        } else if is_tied {
            let line = other.rows[0].line;
            let other = char::from(other.delimiter);
            bail!(
                "line {line}: both ',' and {other:?} could separate the cells; say which with --delimiter"
            );
        }
        Ok(commas)
    }
}

/// Whether `first` names the columns of `rest`. Returns None if the signs are absent or disagree.
pub fn is_header(first: &TableRow, rest: &[TableRow], missing: &Missing) -> Option<bool> {
    let is_value = |cell: &&str| !missing.is_missing_number(cell);
    // Files that were joined end to end repeat their header.
    let rest: Vec<_> = rest.iter().filter(|row| !row.cells().eq(first.cells())).take(500).collect();
    if rest.is_empty() {
        return Some(!first.cells().any(is_number));
    }
    // Above a column of numbers, `first` has one of the `words` or of the `numbers`. Above a column
    // of a few categories, it has a word that is `repeated` below or one that is `unique`.
    let mut words = 0;
    let mut numbers = 0;
    let mut unique = 0;
    let mut repeated = 0;
    for (column, top) in first.cells().enumerate().filter(|(_, top)| is_value(top)) {
        let below: Vec<_> = rest.iter().map(|row| row.cell(column)).filter(is_value).collect();
        if 2 * below.iter().filter(|cell| is_number(cell)).count() > below.len() {
            *if is_number(top) { &mut numbers } else { &mut words } += 1;
        } else if below.contains(&top) {
            repeated += 1;
        } else if !below.is_empty() && 3 * below.iter().unique().count() <= below.len() {
            unique += 1;
        }
    }
    // pandas names columns 0, 1, 2 and so on when they have no names.
    let mut tops = first.cells().filter(|cell| is_number(cell)).enumerate();
    let counts_from_0 = numbers >= 3 && tops.all(|(count, cell)| cell == count.to_string());
    match (words, numbers) {
        (0, 0) if repeated != unique => Some(unique > repeated),
        (0, 0) => None,
        (0, _) => (!counts_from_0 && (unique == 0 || repeated > 0)).then_some(false),
        (1, 0) => (repeated <= unique).then_some(true),
        _ => (words > numbers || (repeated == 0 && unique > 0)).then_some(true),
    }
}
