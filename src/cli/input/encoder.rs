//! The preprocessing that a training file decides, and the rows of any file as it encodes them.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::args::{DataArgs, Dialect, Spelling};
use super::categories::Lookup;
use super::classes::{Classes, LabelSurvey};
use super::limits::{CLASSES, FEATURES, WEIGHTS};
use super::missing::Missing;
use super::notes::{Notes, listed, quoted};
use super::number::Decimal;
use super::source::InputFile;
use crate::cli::data::StoredRows;

/// What the first pass over a training file gathers beside its features, whatever the format.
pub struct Survey<'a> {
    pub args: &'a DataArgs,
    pub labels: LabelSurvey,
    pub decimal: Option<Decimal>,
    pub notes: Notes,
}

/// How rows become features and labels become classes. Model files hold this as JSON, so a change
/// to it, or to a type in it, needs a new format version.
#[derive(Serialize, Deserialize)]
pub struct Encoder {
    pub(super) classes: Classes,
    pub(super) spelling: Spelling,
    #[serde(flatten)]
    pub(super) missing: Missing,
    /// The decimal mark of the training table. It is None if its numbers had none, and in version 1
    /// of the model format.
    pub(super) decimal: Option<Decimal>,
    pub(super) features: Features,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Features {
    Table(Columns),
    Libsvm(SparseFeatures),
}

impl Encoder {
    /// The name of each class.
    pub fn classes(&self) -> &[String] {
        &self.classes.names
    }

    pub fn feature_count(&self) -> usize {
        match &self.features {
            Features::Table(Columns { numeric, text, .. }) => {
                numeric.len() + text.iter().map(|column| column.categories.len()).sum::<usize>()
            }
            Features::Libsvm(sparse) => sparse.indices.len(),
        }
    }

    /// Whether training could have made this encoder. One from a model file may be anything.
    pub fn is_valid(&self) -> bool {
        let fits = match &self.features {
            Features::Table(columns) => columns.is_valid(),
            Features::Libsvm(SparseFeatures { indices, scales, .. }) => {
                indices.len() == scales.len()
                    && indices.is_sorted_by(|a, b| a < b)
                    && scales.iter().all(|&scale| scale >= 0.0)
            }
        };
        fits && (2..=CLASSES).contains(&self.classes().len()) && self.check_size().is_ok()
    }

    pub(super) fn check_size(&self) -> Result<()> {
        let features = self.feature_count();
        let classes = self.classes().len();
        ensure!(features > 0, "its training rows have no features");
        ensure!(
            features <= FEATURES && features.saturating_mul(classes) <= WEIGHTS,
            "{features} features and {classes} classes are over the limit of {FEATURES} features, or of {WEIGHTS} features times classes"
        );
        Ok(())
    }

    /// The features and the label, a line for each.
    pub(super) fn describe(&self) -> String {
        let source = match &self.features {
            Features::Table(Columns { names, label, numeric, text, .. }) => {
                let shown = listed(text.iter().map(|text| &names[text.position]));
                let shown = if text.is_empty() { shown } else { format!(" ({shown})") };
                let kinds = format!("{} numeric and {} text columns", numeric.len(), text.len());
                format!("{kinds}{shown}\nlabel: {}", quoted(&names[*label]))
            }
            Features::Libsvm(SparseFeatures { indices, .. }) => {
                let last = indices[indices.len() - 1];
                format!("indices {} to {last}\nlabel: the first field", indices[0])
            }
        };
        let features = self.feature_count();
        let classes = self.classes().len();
        let names = listed(self.classes());
        format!("features: {features}, from {source}, with {classes} classes: {names}")
    }
}

/// The columns of the training file. Features are the numeric ones, then each category of the
/// others.
#[derive(Default, Serialize, Deserialize)]
pub struct Columns {
    pub names: Vec<String>,
    /// Whether the names came from a header.
    pub header: bool,
    pub label: usize,
    pub numeric: Vec<NumericColumn>,
    pub text: Vec<TextColumn>,
}

#[derive(Serialize, Deserialize)]
pub struct NumericColumn {
    pub position: usize,
    pub mean: f64,
    pub deviation: f64,
}

#[derive(Serialize, Deserialize)]
pub struct TextColumn {
    pub position: usize,
    pub categories: Vec<String>,
}

impl Columns {
    /// The positions of the columns that make features.
    pub fn used(&self) -> impl Iterator<Item = usize> {
        let numeric = self.numeric.iter().map(|column| column.position);
        numeric.chain(self.text.iter().map(|column| column.position))
    }

    /// Whether each column has at most one use, and each deviation can be divided by.
    fn is_valid(&self) -> bool {
        let mut is_free = vec![true; self.names.len()];
        self.used().chain([self.label]).all(|at| is_free.get_mut(at).is_some_and(std::mem::take))
            && self.numeric.iter().all(|column| column.deviation > 0.0)
    }
}

/// The index of each feature, ascending, and what its values are divided by.
#[derive(Default, Serialize, Deserialize)]
pub struct SparseFeatures {
    pub indices: Vec<u32>,
    /// A scale of 0 marks an index that is left out because it numbers the rows.
    pub scales: Vec<f32>,
    /// How many training rows have each index. Versions 1 and 2 of the model format lack this.
    #[serde(default)]
    pub uses: Vec<u32>,
}

const NO_LABEL: &str = "rows without a label, left out";
const MISSING_LABEL: &str =
    "rows whose label means \"no value\", left out (--not-missing makes it a class)";

/// The rows of a file so far, and notes on them.
pub struct Collector<'a> {
    pub encoder: &'a Encoder,
    pub source: &'a InputFile,
    /// The file's decimal mark and the shift of its indices are worked out, unless they are here.
    pub decimal: Option<Decimal>,
    pub shift: Option<i32>,
    /// The encoder's markers, and those that `--missing` adds for this file.
    pub missing: Missing,
    pub rows: StoredRows,
    pub notes: Notes,
    /// Rows to predict have no classes.
    classes: Option<Lookup>,
}

impl<'a> Collector<'a> {
    pub fn new(encoder: &'a Encoder, source: &'a InputFile) -> Self {
        let mut rows = StoredRows { feature_count: encoder.feature_count(), ..Default::default() };
        if let Features::Table(columns) = &encoder.features {
            rows.width = columns.numeric.len();
        }
        let mut missing = encoder.missing.clone();
        missing.added.extend_from_slice(&source.dialect.missing);
        let classes =
            (!source.is_predicted).then(|| Lookup::new(encoder.classes(), encoder.spelling));
        let Dialect { decimal, shift_indices: shift, .. } = source.dialect;
        Self { encoder, source, decimal, shift, missing, rows, notes: Notes::default(), classes }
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
