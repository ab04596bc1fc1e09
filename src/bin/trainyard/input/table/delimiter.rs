//! Working out from a table's first rows what separates its cells.

use std::collections::BTreeMap;

use trainyard::Result;

use super::rows::{Row, SPACES, each_row};
use crate::input::args::Dialect;
use crate::input::notes::refuse;
use crate::input::number::is_number;

/// The first rows that are not empty, cut at one delimiter.
pub struct Sample {
    pub delimiter: u8,
    pub rows: Vec<Row>,
    /// The most common number of cells in a row.
    pub width: usize,
    /// How many rows have that number.
    agreeing: usize,
}

impl Sample {
    pub fn cut(head: &str, delimiter: u8, dialect: &Dialect) -> Result<Self> {
        let (mut rows, mut lengths) = (Vec::new(), BTreeMap::new());
        let skip = dialect.skip.unwrap_or(0);
        each_row(head.as_bytes(), skip, delimiter, dialect.quotes, |row| {
            if row.used_len() > 0 {
                *lengths.entry(row.len()).or_insert(0) += usize::from(!row.has_comment_mark());
                rows.push(row.clone());
            }
            Ok(())
        })?;
        // In a short file, titles may outnumber the rows; they do not come last.
        if rows.last().is_some_and(|last| last.len() > 1) {
            lengths.remove(&1);
        }
        let (width, agreeing) = lengths.into_iter().max_by_key(|&(_, rows)| rows).unwrap_or((1, 0));
        Ok(Self { delimiter, rows, width, agreeing })
    }

    /// Takes the delimiter that cuts most rows into the same number of cells.
    pub fn detect(head: &str, dialect: &Dialect) -> Result<Self> {
        if let Some(delimiter) = dialect.delimiter {
            return Self::cut(head, delimiter, dialect);
        }
        let best = Self::cut_at_best_character(head, dialect)?;
        // Runs of spaces inside cells mean that the character is not what aligns the columns. It may
        // be one tab among the spaces, or a decimal comma.
        let has_run = |row: &&Row| row.cells().any(|cell| cell.contains("  "));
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

    fn cut_at_best_character(head: &str, dialect: &Dialect) -> Result<Self> {
        let commas = Self::cut(head, b',', dialect)?;
        let mut best: Option<Self> = None;
        for delimiter in [b'\t', b';', b'|'].into_iter().filter(|d| head.as_bytes().contains(d)) {
            let sample = Self::cut(head, delimiter, dialect)?;
            if sample.width > 1 && best.as_ref().is_none_or(|best| sample.agreeing > best.agreeing)
            {
                best = Some(sample);
            }
        }
        match best {
            Some(other) if commas.width == 1 || other.agreeing > commas.agreeing => Ok(other),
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
            _ => Ok(commas),
        }
    }

    fn has_decimal_commas(&self) -> bool {
        let cells = self.rows.last().into_iter().flat_map(Row::cells);
        cells.filter(|cell| cell.contains(',')).all(is_number)
    }
}
