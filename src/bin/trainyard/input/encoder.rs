//! The preprocessing that a training file decides, which then serves for every other file.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::args::Spelling;
use super::classes::Classes;
use super::limits::{CLASSES, FEATURES, WEIGHTS};
use super::missing::Missing;
use super::notes::{listed, quoted};
use super::number::Decimal;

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
        if features > FEATURES || features.saturating_mul(classes) > WEIGHTS {
            bail!(
                "{features} features and {classes} classes are over the limit of {FEATURES} features, or of {WEIGHTS} features times classes"
            );
        }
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
