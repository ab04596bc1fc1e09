//! Collecting the encoded rows of one file, whatever its format.

use trainyard::{Error, Result};

use super::args::{Dialect, Purpose};
use super::categories::Lookup;
use super::encoder::{Encoder, Features};
use super::missing::Missing;
use super::notes::Tally;
use crate::data::Store;

/// What the survey of a training file finds besides the encoder.
#[derive(Default)]
pub struct Findings {
    pub notes: Vec<String>,
    /// The flags that keep the columns that were left out because they number the rows.
    pub undoing_flags: Vec<String>,
    /// How many rows have a label. With `entries`, this lets their memory be taken at once.
    pub rows: usize,
    /// At most this many features are stored with their index.
    pub entries: usize,
}

/// The rows of a file so far, and notes on them.
pub struct Collector<'a> {
    pub encoder: &'a Encoder,
    pub purpose: Purpose,
    /// The encoder's markers, and those that `--missing` adds for this file.
    pub missing: Missing,
    pub store: Store,
    pub notes: Vec<String>,
    classes: Lookup,
    empty_labels: Tally,
    missing_labels: Tally,
}

impl<'a> Collector<'a> {
    pub fn new(
        encoder: &'a Encoder,
        dialect: &Dialect,
        purpose: Purpose,
        size: &Findings,
    ) -> Result<Self> {
        let (width, values) = match &encoder.features {
            Features::Table(columns) => (columns.numeric.len(), 0),
            Features::Libsvm(_) => (0, size.entries),
        };
        let mut store = Store { feature_count: encoder.feature_count(), width, ..Store::default() };
        (store.dense.try_reserve_exact(size.rows * width))
            .and_then(|()| store.indices.try_reserve_exact(size.entries))
            .and_then(|()| store.values.try_reserve_exact(values))
            .map_err(|_| Error::other("there is not enough memory for its rows"))?;
        let mut missing = encoder.missing.clone();
        missing.added.extend_from_slice(&dialect.missing);
        Ok(Self {
            encoder,
            purpose,
            missing,
            store,
            notes: Vec::new(),
            classes: Lookup::new(encoder.classes(), encoder.spelling),
            empty_labels: Tally::default(),
            missing_labels: Tally::default(),
        })
    }

    /// The class of a row, or None if the row is to be left out because it has no label. A row to
    /// predict gets class 0.
    pub fn class(&mut self, line: u64, label: &str) -> Result<Option<u16>> {
        if self.purpose == Purpose::Predict {
            return Ok(Some(0));
        } else if self.missing.is_missing(label) {
            if label.is_empty() { &mut self.empty_labels } else { &mut self.missing_labels }
                .add(line, label);
            return Ok(None);
        }
        let (classes, decimal) = (&self.encoder.classes, self.encoder.decimal.unwrap_or_default());
        let find = |decimal| self.classes.get(&classes.name(label, decimal));
        // A test file may have the other decimal mark.
        match find(decimal).or_else(|| find(decimal.other())) {
            Some(class) => Ok(Some(class as u16)),
            None => classes.unknown(line, label),
        }
    }

    pub fn finish(mut self) -> Result<(Store, Vec<String>)> {
        if self.store.labels.is_empty() {
            return Err(Error::other(match self.purpose {
                Purpose::Learn => "it has no rows with a label",
                Purpose::Predict => "it has no rows",
            }));
        }
        self.notes.extend(self.empty_labels.note("rows without a label, left out"));
        self.notes.extend(self.missing_labels.note(
            "rows whose label means \"no value\", left out (--not-missing makes it a class)",
        ));
        Ok((self.store, self.notes))
    }
}
