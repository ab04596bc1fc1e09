//! Collecting the encoded rows of one file, whatever its format.

use anyhow::{Result, bail, ensure};

use super::args::Spelling;
use super::categories::Lookup;
use super::encoder::{Encoder, Features};
use super::missing::Missing;
use super::notes::{Notes, listed, quoted};
use super::source::InputFile;
use crate::data::StoredRows;

const NO_LABEL: &str = "rows without a label, left out";
const MISSING_LABEL: &str =
    "rows whose label means \"no value\", left out (--not-missing makes it a class)";

/// The rows of a file so far, and notes on them.
pub struct Collector<'a> {
    pub encoder: &'a Encoder,
    /// The encoder's markers, and those that `--missing` adds for this file.
    pub missing: Missing,
    pub rows: StoredRows,
    pub notes: Notes,
    /// Rows to predict have no classes.
    classes: Option<Lookup>,
}

impl<'a> Collector<'a> {
    pub fn new(encoder: &'a Encoder, source: &InputFile) -> Self {
        let mut rows = StoredRows { feature_count: encoder.feature_count(), ..Default::default() };
        if let Features::Table(columns) = &encoder.features {
            rows.width = columns.numeric.len();
        }
        let mut missing = encoder.missing.clone();
        missing.added.extend_from_slice(&source.dialect.missing);
        let classes =
            (!source.is_predicted).then(|| Lookup::new(encoder.classes(), encoder.spelling));
        Self { encoder, missing, rows, notes: Notes::default(), classes }
    }

    /// Makes room for a row, and returns its class, or None if it is to be left out because it has
    /// no label. A row to predict gets class 0.
    pub fn start_row(&mut self, line: u64, label: &str) -> Result<Option<u16>> {
        ensure!(self.rows.make_room(), "there is not enough memory for its rows");
        let Some(lookup) = &self.classes else { return Ok(Some(0)) };
        if self.missing.is_missing(label) {
            let what = if label.is_empty() { NO_LABEL } else { MISSING_LABEL };
            self.notes.tally(what).add(line, label);
            return Ok(None);
        }
        let classes = &self.encoder.classes;
        let decimal = self.encoder.decimal.unwrap_or_default();
        let find = |decimal| lookup.get(&classes.name(label, decimal));
        // A test file may have the other decimal mark.
        if let Some(class) = find(decimal).or_else(|| find(decimal.other())) {
            return Ok(Some(class as u16));
        }
        let unknown = format!("line {line}: training never saw the class {}", quoted(label));
        let Some(like) = Lookup::new(&classes.names, Spelling::Loose).get(label) else {
            bail!("{unknown}; its classes are {}", listed(&classes.names));
        };
        let like = quoted(&classes.names[like as usize]);
        bail!(
            "{unknown}; training has {like}. Mend the file, or let case and a final full stop pass with --spelling loose"
        )
    }
}
