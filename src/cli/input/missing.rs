//! Which cells mean "no value".

use serde::{Deserialize, Serialize};

use super::number::Numeral;

/// The user's changes to the usual markers of a missing value.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Missing {
    /// The values of `--missing`.
    #[serde(rename = "missing")]
    pub added: Vec<String>,
    /// The values of `--not-missing`, which version 1 of the model format lacks.
    #[serde(rename = "not_missing", default)]
    pub removed: Vec<String>,
}

impl Missing {
    /// Whether a label or a cell of a text column has no value.
    #[inline]
    pub fn is_missing(&self, cell: &str) -> bool {
        cell.is_empty() || (is_marker(cell) && !has(&self.removed, cell)) || has(&self.added, cell)
    }

    /// Whether a cell among numbers has no value. That holds for more cells, since there they
    /// cannot be categories.
    pub fn is_missing_number(&self, cell: &str) -> bool {
        matches!(cell, "" | "-" | "--" | "–" | "—" | "." | "None" | "none" | "Null")
            || is_marker(cell)
            || has(&self.added, cell)
    }

    /// The cell as a number, unless `--missing` lists it.
    #[inline(always)]
    pub fn number(&self, cell: &str) -> Option<Numeral> {
        Numeral::parse(cell).filter(|_| !has(&self.added, cell))
    }
}

#[inline]
fn is_marker(cell: &str) -> bool {
    matches!(cell, "?" | "NA" | "na" | "N/A" | "n/a" | "#N/A" | "<NA>" | "\\N")
        || matches!(cell, "NaN" | "nan" | "NAN" | "NULL" | "null")
}

#[inline(always)]
fn has(list: &[String], cell: &str) -> bool {
    list.iter().any(|listed| listed == cell)
}
