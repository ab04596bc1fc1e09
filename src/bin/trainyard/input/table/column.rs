//! What one column of a training table holds, gathered cell by cell.

use std::collections::HashMap;

use trainyard::Result;

use crate::input::categories::WordCounts;
use crate::input::decimal::Marks;
use crate::input::encoder::NumericColumn;
use crate::input::notes::{Tally, quoted, refuse};
use crate::input::number;
use crate::input::numbering::Numbering;

/// Sums for a mean and a deviation, taken about the first value so that an offset costs no
/// precision.
#[derive(Default)]
pub struct CentredSums {
    count: f64,
    origin: f64,
    sum: f64,
    squares: f64,
}

impl CentredSums {
    #[inline]
    pub fn add(&mut self, value: f64) {
        if self.count == 0.0 {
            self.origin = value;
        }
        let offset = value - self.origin;
        self.count += 1.0;
        self.sum += offset;
        self.squares += offset * offset;
    }

    /// How to standardise the column at `position`, or None if it has no values. The deviation of a
    /// constant is given as 1, so that it can be divided by.
    pub fn feature(&self, position: usize) -> Option<NumericColumn> {
        let offset = self.sum / self.count;
        let variance = self.squares / self.count - offset * offset;
        let deviation = if variance > 0.0 { variance.sqrt() } else { 1.0 };
        (self.count > 0.0).then_some(NumericColumn {
            position,
            mean: self.origin + offset,
            deviation,
        })
    }
}

/// `spread` and `categories` cover the training rows, and the other fields all labelled rows.
#[derive(Default)]
pub struct ColumnStats {
    pub position: usize,
    /// Whether the column is known to be text, so that its numbers count as words.
    pub as_text: bool,
    pub numbers: usize,
    pub marks: Marks,
    pub numbering: Numbering,
    pub spread: CentredSums,
    /// Whether there are cells such as `-`, which are missing among numbers but categories among
    /// words.
    pub has_placeholders: bool,
    pub words: Tally,
    pub categories: WordCounts,
}

impl ColumnStats {
    pub fn new(position: usize, as_text: bool) -> Self {
        Self { position, as_text, ..Self::default() }
    }

    /// Whether the column is text. Fails if it is more like numbers with some bad cells.
    pub fn is_text(&self, name: &str) -> Result<bool> {
        let Tally { count, line, text } = &self.words;
        if self.as_text || *count == 0 {
            return Ok(self.as_text || (self.numbers == 0 && self.has_placeholders));
        } else if self.numbers < *count && !self.holds_amounts() {
            return Ok(true);
        }
        let name = quoted(name);
        let word = quoted(text);
        let all = count + self.numbers;
        refuse!(
            "line {line}: column {name} seems to hold numbers, but {word} is not one (cells that are not: {count} of {all}); mend it, list it with --missing, read the column as categories with --text {name}, or leave it out with --ignore {name}"
        )
    }

    /// Whether there are many different words, and nearly all are a number with the same unit.
    fn holds_amounts(&self) -> bool {
        let words = self.categories.sorted();
        let mut units = HashMap::new();
        for unit in words.iter().filter_map(|word| number::unit(&word.text)) {
            *units.entry(unit).or_insert(0) += 1;
        }
        words.len() > 12 && units.values().any(|count| 10 * count >= 9 * words.len())
    }
}
