//! Reading text and CSV files, and making a classification problem of them.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use csv::StringRecord;
use flate2::read::MultiGzDecoder;
use trainyard::ndarray::{Array2, Axis};
use trainyard::{Error, Result};

/// A file's text. One whose name ends in `.gz` is unpacked.
pub fn read_text(path: &Path) -> Result<String> {
    let text = File::open(path).and_then(|file| match path.extension() {
        Some(extension) if extension == "gz" => io::read_to_string(MultiGzDecoder::new(file)),
        _ => io::read_to_string(file),
    });
    text.map_err(|why| Error::other(format!("{}: {why}", path.display())))
}

/// A comma-separated file as text: at least one row, and all rows of one length.
pub struct Csv {
    name: String,
    /// The first line, if none of its fields is a number.
    pub header: Option<StringRecord>,
    pub rows: Vec<StringRecord>,
}

impl Csv {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&path.display().to_string(), read_text(path)?.as_bytes())
    }

    /// 1,797 images of 8×8 pixels, each followed by its digit.
    pub fn digits() -> Result<Self> {
        Self::parse("digits", MultiGzDecoder::new(&include_bytes!("../../data/digits.csv.gz")[..]))
    }

    pub fn parse(name: &str, text: impl Read) -> Result<Self> {
        let reader = csv::ReaderBuilder::new().has_headers(false).from_reader(text);
        let rows: csv::Result<Vec<_>> = reader.into_records().collect();
        let mut rows = rows.map_err(|why| Error::other(format!("{name}: {why}")))?;
        let is_header = |row: &StringRecord| row.iter().all(|field| number(field).is_none());
        let header = rows.first().is_some_and(is_header).then(|| rows.remove(0));
        if rows.is_empty() {
            return Err(Error::other(format!("{name}: there is no row of data")));
        }
        Ok(Csv { name: name.to_owned(), header, rows })
    }

    /// An error that names the file, line and column of a field, and what should be there.
    pub fn unexpected(&self, row: usize, column: usize, expected: impl Display) -> Error {
        let (name, row) = (&self.name, &self.rows[row]);
        let (line, found) = (row.position().map_or(0, csv::Position::line), &row[column]);
        let place = format!("{name}, line {line}, column {}", column + 1);
        Error::other(format!("{place}: expected {expected}, found {found:?}"))
    }

    /// The column headed `label`, or else the last.
    pub fn label_column(&self) -> usize {
        let named = self.header.iter().flatten().position(|name| name == "label");
        named.unwrap_or(self.rows[0].len() - 1)
    }

    /// The numbers in all columns but the label's.
    pub fn features(&self) -> Result<Array2<f32>> {
        let (label, width) = (self.label_column(), self.rows[0].len());
        if width < 2 {
            let why = "expected features and a label, separated by commas, found one column";
            return Err(Error::other(format!("{}: {why}", self.name)));
        }
        let mut features = Array2::zeros((self.rows.len(), width - 1));
        for ((row, feature), value) in features.indexed_iter_mut() {
            let column = feature + usize::from(feature >= label);
            *value = number(&self.rows[row][column])
                .ok_or_else(|| self.unexpected(row, column, "a finite number"))?;
        }
        Ok(features)
    }

    pub fn examples(&self) -> Result<Examples> {
        let (features, column) = (self.features()?, self.label_column());
        let class = |row: usize| match self.rows[row][column].trim().parse::<u16>() {
            Ok(class) => Ok(class.into()),
            Err(_) => Err(self.unexpected(row, column, "a class from 0 to 65535")),
        };
        Ok(Examples { features, labels: (0..self.rows.len()).map(class).collect::<Result<_>>()? })
    }
}

/// The finite number in a field, if there is one.
pub fn number(field: &str) -> Option<f32> {
    field.trim().parse().ok().filter(|x: &f32| x.is_finite())
}

/// Rows of features, each with its class.
#[derive(Clone)]
pub struct Examples {
    pub features: Array2<f32>,
    pub labels: Vec<u32>,
}

impl Examples {
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn select(&self, rows: &[usize]) -> Self {
        let labels = rows.iter().map(|&row| self.labels[row]).collect();
        Examples { features: self.features.select(Axis(0), rows), labels }
    }
}

/// A classification problem.
pub struct Dataset {
    pub train: Examples,
    pub test: Examples,
    pub classes: usize,
}

impl Dataset {
    /// Reads a training file and a test file. Of a single file, or of the built-in digits if there
    /// is none, every fifth row is held out for testing.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let (train, test) = match files {
            [] => hold_out(&Csv::digits()?.examples()?)?,
            [all] => hold_out(&Csv::read(all)?.examples()?)?,
            [train, test] => (Csv::read(train)?.examples()?, Csv::read(test)?.examples()?),
            _ => {
                return Err(Error::other("expected at most two files: to train on and to test on"));
            }
        };
        let (expected, found) = (train.features.ncols(), test.features.ncols());
        if expected != found {
            let why = format!("the training file has {expected} features, the test file {found}");
            return Err(Error::other(why));
        }
        let last = train.labels.iter().chain(&test.labels).max();
        Ok(Dataset { classes: last.map_or(0, |&last| last as usize + 1), train, test })
    }

    /// The digits, standardised, with only the first `rows` training rows: quick to test on.
    #[cfg(test)]
    pub fn few_digits(rows: usize) -> Result<Self> {
        let mut data = Self::load(&[])?;
        data.train = data.train.select(&Vec::from_iter(0..rows));
        Ok(data.standardised())
    }

    pub fn feature_count(&self) -> usize {
        self.train.features.ncols()
    }

    /// Gives each feature mean 0 and variance 1 over the training rows.
    pub fn standardised(mut self) -> Self {
        let mean = self.train.features.sum_axis(Axis(0)) / self.train.len() as f32;
        let deviation = self.train.features.std_axis(Axis(0), 0.0);
        let deviation = deviation.mapv(|d| if d > 0.0 { d } else { 1.0 });
        for features in [&mut self.train.features, &mut self.test.features] {
            *features -= &mean;
            *features /= &deviation;
        }
        self
    }

    /// Divides by the largest magnitude in the training rows, as is usual for pixels.
    pub fn scaled(mut self) -> Self {
        let largest = self.train.features.fold(0.0, |largest, x| x.abs().max(largest));
        if largest > 0.0 {
            self.train.features /= largest;
            self.test.features /= largest;
        }
        self
    }
}

pub(super) fn hold_out(all: &Examples) -> Result<(Examples, Examples)> {
    let (test, train): (Vec<_>, Vec<_>) = (0..all.len()).partition(|row| row % 5 == 4);
    if test.is_empty() {
        let why = format!("every fifth row is for testing, but the file has only {}", all.len());
        return Err(Error::other(why));
    }
    Ok((all.select(&train), all.select(&test)))
}
