//! The preprocessing that a training file decides, which then serves for every other file.

use serde::{Deserialize, Serialize};
use trainyard::{Error, Result};

use super::args::{DataArgs, Decimal, Dialect, Spelling};
use super::columns::Columns;
use super::libsvm::Indices;
use super::notes::{Tally, listed, quoted};
use super::words::{Classes, Places};
use super::{cell, limits};
use crate::data::Store;

/// How rows become features and labels become classes. Model files hold this as JSON, so a change
/// to it, or to a type in it, needs a new format version.
#[derive(Serialize, Deserialize)]
pub struct Encoder {
    pub(super) classes: Classes,
    pub(super) spelling: Spelling,
    pub(super) missing: Vec<String>,
    pub(super) features: Features,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Features {
    Table(Columns),
    Libsvm(Indices),
}

/// How much a file holds, so that its memory can be taken at once.
#[derive(Default)]
pub(super) struct Size {
    pub rows: usize,
    /// At most this many features are stored with their index.
    pub entries: usize,
}

impl Encoder {
    pub(super) fn new(classes: Classes, features: Features, args: &DataArgs) -> Self {
        let (spelling, missing) = (args.spelling.unwrap_or_default(), args.dialect.missing.clone());
        Self { classes, spelling, missing, features }
    }

    /// The name of each class.
    pub fn classes(&self) -> &[String] {
        &self.classes.names
    }

    pub fn feature_count(&self) -> usize {
        match &self.features {
            Features::Table(columns) => columns.feature_count(),
            Features::Libsvm(sparse) => sparse.indices.len(),
        }
    }

    /// Whether one that was read from a file is one that training could have made.
    pub fn is_sound(&self) -> bool {
        let fits = match &self.features {
            Features::Table(columns) => columns.is_sound(),
            Features::Libsvm(indices) => indices.is_sound(),
        };
        fits && (2..=limits::CLASSES).contains(&self.classes().len()) && self.check_size().is_ok()
    }

    pub(super) fn check_size(&self) -> Result<()> {
        let (features, classes) = (self.feature_count(), self.classes().len());
        if features == 0 {
            Err(Error::other("its training rows have no features"))
        } else if features > limits::FEATURES || features.saturating_mul(classes) > limits::WEIGHTS
        {
            Err(Error::other(format!(
                "{features} features and {classes} classes are over the limit of {} features, or of {} features times classes",
                limits::FEATURES,
                limits::WEIGHTS
            )))
        } else {
            Ok(())
        }
    }

    /// The features and the label, a line for each.
    pub(super) fn describe(&self) -> String {
        let (origin, label) = match &self.features {
            Features::Table(columns) => {
                let text: Vec<_> =
                    columns.text.iter().map(|text| &columns.names[text.position]).collect();
                let mut origin =
                    format!("{} numeric and {} text columns", columns.numeric.len(), text.len());
                if !text.is_empty() {
                    origin += &format!(" ({})", listed(&text));
                }
                (origin, quoted(&columns.names[columns.label]))
            }
            Features::Libsvm(Indices { indices, .. }) => (
                format!("indices {} to {}", indices[0], indices[indices.len() - 1]),
                "the first field".to_owned(),
            ),
        };
        format!(
            "features: {}, from {origin}\nlabel: {label}, with {} classes: {}",
            self.feature_count(),
            self.classes().len(),
            listed(self.classes())
        )
    }
}

/// Collects the encoded rows of one file, and notes on it.
pub(super) struct Sink<'a> {
    pub encoder: &'a Encoder,
    pub store: Store,
    pub notes: Vec<String>,
    pub missing: Vec<String>,
    /// Whether labels are read. If not, every row is kept and given class 0.
    pub labelled: bool,
    classes: Places,
    unlabelled: Tally,
}

impl<'a> Sink<'a> {
    pub fn new(
        encoder: &'a Encoder,
        dialect: &Dialect,
        labelled: bool,
        size: &Size,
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
        Ok(Self {
            encoder,
            store,
            notes: Vec::new(),
            missing: [&encoder.missing[..], &dialect.missing].concat(),
            labelled,
            classes: Places::new(encoder.classes(), encoder.spelling),
            unlabelled: Tally::default(),
        })
    }

    /// The class of a row, or None if the row is to be left out for want of a label.
    pub fn class(
        &mut self,
        line: u64,
        label: &str,
        decimal: Option<Decimal>,
    ) -> Result<Option<u16>> {
        if !self.labelled {
            return Ok(Some(0));
        } else if cell::is_missing(label, &self.missing) {
            self.unlabelled.add(line, label);
            return Ok(None);
        }
        let classes = &self.encoder.classes;
        match self.classes.get(&classes.name(label, decimal)) {
            Some(class) => Ok(Some(class as u16)),
            None => classes.unknown(line, label),
        }
    }

    pub fn finish(mut self) -> Result<(Store, Vec<String>)> {
        if self.store.labels.is_empty() {
            return Err(Error::other(if self.labelled {
                "it has no rows with a label"
            } else {
                "it has no rows"
            }));
        }
        self.notes.extend(self.unlabelled.note("rows without a label, left out"));
        Ok((self.store, self.notes))
    }
}
