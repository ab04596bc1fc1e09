//! Tables whose columns hold numbers or text, with gaps, and whose rows are of two classes.

use std::collections::BTreeSet;
use std::path::PathBuf;

use trainyard::ndarray::Array2;
use trainyard::{Error, Result};

use super::data::{Csv, Examples, hold_out, number};

pub struct Column {
    pub name: String,
    /// The texts that occur in the column, in order. Empty if it holds numbers.
    pub categories: Vec<String>,
}

/// A feature is a number, or the position of a text among its column's categories. NaN stands for
/// an empty field, for `NA`, and for a text that the first file lacks.
pub struct Mixed {
    pub columns: Vec<Column>,
    pub train: Examples,
    pub test: Examples,
}

impl Mixed {
    /// Reads a training file and a test file, or one file of which every fifth row is held out.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        match files {
            [all] => Self::new(&Csv::read(all)?, None),
            [train, test] => Self::new(&Csv::read(train)?, Some(&Csv::read(test)?)),
            _ => Err(Error::other("expected at most two files: to train on and to test on")),
        }
    }

    pub fn new(first: &Csv, second: Option<&Csv>) -> Result<Self> {
        let (label, width) = (first.label_column(), first.rows[0].len());
        let features: Vec<_> = (0..width).filter(|&index| index != label).collect();
        let columns: Vec<_> = features.iter().map(|&index| describe(first, index)).collect();
        let classes: BTreeSet<_> = first.rows.iter().map(|row| class(&row[label])).collect();
        if classes.len() != 2 {
            let (column, found) = (label + 1, classes.len());
            let why = format!("expected two different labels in column {column}, found {found}");
            return Err(Error::other(why));
        }

        let encode = |csv: &Csv| {
            let found = csv.rows[0].len();
            if found != width {
                let why = format!("the training file has {width} columns, the test file {found}");
                return Err(Error::other(why));
            }
            let mut values = Array2::zeros((csv.rows.len(), features.len()));
            for ((row, feature), value) in values.indexed_iter_mut() {
                let index = features[feature];
                let encoded = columns[feature].encode(csv.rows[row][index].trim());
                *value = encoded.ok_or_else(|| csv.unexpected(row, index, "a number"))?;
            }
            let labels = csv.rows.iter().enumerate().map(|(row, fields)| {
                let position = classes.iter().position(|&name| name == class(&fields[label]));
                let unknown = || csv.unexpected(row, label, format!("one of {classes:?}"));
                position.map(|position| position as u32).ok_or_else(unknown)
            });
            Ok(Examples { features: values, labels: labels.collect::<Result<_>>()? })
        };
        let (train, test) = match second {
            Some(second) => (encode(first)?, encode(second)?),
            None => hold_out(&encode(first)?)?,
        };
        Ok(Mixed { columns, train, test })
    }
}

impl Column {
    fn encode(&self, field: &str) -> Option<f32> {
        if is_gap(field) {
            Some(f32::NAN)
        } else if self.categories.is_empty() {
            number(field)
        } else {
            let position = self.categories.binary_search_by(|text| text.as_str().cmp(field));
            Some(position.map_or(f32::NAN, |position| position as f32))
        }
    }
}

fn describe(csv: &Csv, index: usize) -> Column {
    let fields = csv.rows.iter().map(|row| row[index].trim()).filter(|field| !is_gap(field));
    let is_numeric = fields.clone().all(|field| number(field).is_some());
    let texts: BTreeSet<_> = fields.filter(|_| !is_numeric).collect();
    let name = csv.header.as_ref().map(|header| header[index].to_owned());
    Column {
        name: name.unwrap_or_else(|| format!("column {}", index + 1)),
        categories: texts.into_iter().map(String::from).collect(),
    }
}

fn is_gap(field: &str) -> bool {
    matches!(field, "" | "NA")
}

/// UCI's test files end each row with a full stop, which is no part of the label.
fn class(field: &str) -> &str {
    field.trim().trim_end_matches('.')
}
