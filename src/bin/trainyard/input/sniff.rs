//! Working out from a table's first rows how it is written: delimiter, decimal mark and header.

use std::collections::{BTreeMap, HashSet};

use trainyard::Result;

use super::args::{Decimal, Dialect};
use super::cell;
use super::notes::{Tally, quoted, refuse};
use super::rows::{self, Row};

/// The first rows that are not empty, cut at one delimiter.
pub struct Sample {
    pub delimiter: u8,
    pub rows: Vec<Row>,
    /// The most common number of cells in a row, and how many rows have it.
    pub usual: usize,
    agreeing: usize,
}

impl Sample {
    fn cut(head: &str, delimiter: u8, dialect: &Dialect) -> Result<Self> {
        let (mut rows, mut lengths) = (Vec::new(), BTreeMap::new());
        let skip = dialect.skip.unwrap_or(0);
        rows::each(head.as_bytes(), skip, (delimiter, dialect.quotes), |row| {
            if row.reach() > 0 {
                *lengths.entry(row.len()).or_insert(0) +=
                    usize::from(!row.cell(0).starts_with('#'));
                rows.push(row.clone());
            }
            Ok(())
        })?;
        // In a short file, titles may outnumber the rows; they do not come last.
        if rows.last().is_some_and(|last| last.len() > 1) {
            lengths.remove(&1);
        }
        let (usual, agreeing) = lengths.into_iter().max_by_key(|&(_, rows)| rows).unwrap_or((1, 0));
        Ok(Self { delimiter, rows, usual, agreeing })
    }

    /// Takes the delimiter that cuts most rows into the same number of cells.
    pub fn take(head: &str, dialect: &Dialect) -> Result<Self> {
        if let Some(delimiter) = dialect.delimiter {
            return Self::cut(head, delimiter, dialect);
        }
        let commas = Self::cut(head, b',', dialect)?;
        let mut best: Option<Self> = None;
        for delimiter in [b'\t', b';', b'|'].into_iter().filter(|d| head.as_bytes().contains(d)) {
            let sample = Self::cut(head, delimiter, dialect)?;
            if sample.usual > 1 && best.as_ref().is_none_or(|best| sample.agreeing > best.agreeing)
            {
                best = Some(sample);
            }
        }
        match best {
            Some(other) if commas.usual == 1 || other.agreeing > commas.agreeing => Ok(other),
            Some(other) if 2 * other.agreeing > commas.agreeing && other.has_decimal_commas() => {
                Ok(other)
            }
            Some(other) if other.agreeing == commas.agreeing && other.delimiter == b'\t' => {
                Ok(other)
            }
            Some(other) if other.agreeing == commas.agreeing => refuse(
                other.rows[0].line,
                format!(
                    "both ',' and {:?} could separate the cells; say which with --delimiter",
                    char::from(other.delimiter)
                ),
            ),
            _ if commas.usual > 1 => Ok(commas),
            _ => {
                let spaces = Self::cut(head, b' ', dialect)?;
                Ok(if 10 * spaces.agreeing >= 9 * spaces.rows.len() { spaces } else { commas })
            }
        }
    }

    fn has_decimal_commas(&self) -> bool {
        let cells = self.rows.last().into_iter().flat_map(Row::cells);
        cells.filter(|cell| cell.contains(',')).all(is_number)
    }
}

pub fn is_number(cell: &str) -> bool {
    cell::readings(cell).iter().any(Option::is_some)
}

/// The decimal mark that most telling cells use. None if no cell tells and none depends on it.
pub fn decimal(rows: &[Row], delimiter: u8) -> Result<Option<Decimal>> {
    let (mut points, mut commas, mut open) = (0, 0, Tally::default());
    for row in rows {
        for cell in row.cells().filter(|cell| cell.contains(['.', ','])) {
            match cell::readings(cell) {
                [Some(_), None] => points += 1,
                [None, Some(_)] => commas += 1,
                // Only where semicolons separate cells is 1.234 likely to be over a thousand.
                [Some(_), Some(_)] if delimiter == b';' || cell.contains(',') => {
                    open.add(row.line, cell);
                }
                _ => {}
            }
        }
    }
    match (points, commas) {
        (0, 0) if open.count > 0 => refuse(
            open.line,
            format!(
                "{} could have a decimal mark or set thousands apart; say which mark is decimal with --decimal point or --decimal comma",
                quoted(&open.text)
            ),
        ),
        (0, 0) => Ok(None),
        _ => Ok(Some(if commas > points { Decimal::Comma } else { Decimal::Point })),
    }
}

/// Whether `first` names the columns of `rest`. None if the signs are absent or disagree.
pub fn is_header(first: &Row, rest: &[Row], missing: &[String]) -> Option<bool> {
    let is_value = |cell: &&str| !cell::is_missing(cell, missing) && !cell::is_gap(cell);
    // Files that were joined end to end repeat their header.
    let rest: Vec<_> = rest.iter().filter(|row| !row.cells().eq(first.cells())).take(500).collect();
    if rest.is_empty() {
        return Some(!first.cells().any(is_number));
    }
    // What tops the columns of numbers, and what tops the columns of a few recurring words.
    let (mut words, mut numbers, mut strangers, mut members) = (0, 0, 0, 0);
    for (column, top) in first.cells().enumerate().filter(|(_, top)| is_value(top)) {
        let below: Vec<_> = rest.iter().map(|row| row.cell(column)).filter(is_value).collect();
        if 2 * below.iter().filter(|cell| is_number(cell)).count() > below.len() {
            *if is_number(top) { &mut numbers } else { &mut words } += 1;
        } else if below.contains(&top) {
            members += 1;
        } else if !below.is_empty() && 3 * below.iter().collect::<HashSet<_>>().len() <= below.len()
        {
            strangers += 1;
        }
    }
    // pandas names columns 0, 1, 2 and so on when they have no names.
    let counts = numbers >= 3
        && first
            .cells()
            .filter(|cell| is_number(cell))
            .zip(0..)
            .all(|(cell, n)| cell == n.to_string());
    match (words, numbers) {
        (0, 0) if members != strangers => Some(strangers > members),
        (0, 0) => None,
        (0, _) => (!counts && (strangers == 0 || members > 0)).then_some(false),
        (1, 0) => (members <= strangers).then_some(true),
        _ => (words > numbers || (members == 0 && strangers > 0)).then_some(true),
    }
}
