//! What one column of a training table holds, gathered cell by cell.

use std::collections::HashMap;

use trainyard::Result;

use crate::input::categories::Counts;
use crate::input::decimal::Marks;
use crate::input::notes::{Tally, quoted, refuse};
use crate::input::number;
use crate::input::numbering::Numbering;

/// Sums for a mean and a deviation, taken about the first value so that an offset costs no
/// precision.
#[derive(Default)]
pub struct Moments {
    pub count: usize,
    origin: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    #[inline]
    pub fn add(&mut self, value: f64) {
        if self.count == 0 {
            self.origin = value;
        }
        let offset = value - self.origin;
        self.count += 1;
        self.sum += offset;
        self.squares += offset * offset;
    }

    /// The deviation of a constant is given as 1, so that it can be divided by.
    pub fn mean_and_deviation(&self) -> (f64, f64) {
        let offset = self.sum / self.count as f64;
        let variance = self.squares / self.count as f64 - offset * offset;
        (self.origin + offset, if variance > 0.0 { variance.sqrt() } else { 1.0 })
    }
}

/// `moments` and `categories` cover the training rows, and the other fields all labelled rows.
#[derive(Default)]
pub struct ColumnStats {
    pub position: usize,
    /// Whether the column is known to be text, so that its numbers count as words.
    pub as_text: bool,
    pub numbers: usize,
    pub marks: Marks,
    pub numbering: Numbering,
    pub moments: Moments,
    /// Cells such as `-`, which are missing among numbers but categories among words.
    pub placeholders: usize,
    pub words: Tally,
    pub categories: Counts,
}

impl ColumnStats {
    pub fn new(position: usize, as_text: bool) -> Self {
        Self { position, as_text, ..Self::default() }
    }

    /// Whether the column is text. Fails if it is more like numbers with some bad cells.
    pub fn is_text(&self, name: &str) -> Result<bool> {
        if self.as_text || self.words.count == 0 {
            return Ok(self.as_text || (self.numbers == 0 && self.placeholders > 0));
        } else if self.numbers < self.words.count && !self.holds_amounts() {
            return Ok(true);
        }
        let (name, word) = (quoted(name), quoted(&self.words.text));
        refuse(
            self.words.line,
            format!(
                "column {name} seems to hold numbers, but {word} is not one (cells that are not: {} of {}); mend it, list it with --missing, read the column as categories with --text {name}, or leave it out with --ignore {name}",
                self.words.count,
                self.words.count + self.numbers
            ),
        )
    }

    /// Whether there are many different words, and nearly all are a number with the same unit.
    fn holds_amounts(&self) -> bool {
        let (words, mut units) = (self.categories.sorted(), HashMap::new());
        for unit in words.iter().filter_map(|word| number::unit(&word.text)) {
            *units.entry(unit).or_insert(0) += 1;
        }
        words.len() > 12 && units.values().any(|count| 10 * count >= 9 * words.len())
    }
}
