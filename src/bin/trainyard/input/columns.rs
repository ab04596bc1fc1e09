//! Turning the columns of a table into features, as training decided.

use serde::{Deserialize, Serialize};
use trainyard::{Error, Result};

use super::cell;
use super::encoder::Sink;
use super::notes::{Tally, listed, quoted, refuse};
use super::table::Table;
use super::words::Places;

/// The columns of the training file. Features are the numeric ones, then each category of the
/// others.
#[derive(Serialize, Deserialize)]
pub struct Columns {
    pub names: Vec<String>,
    /// Whether the names came from a header.
    pub header: bool,
    pub label: usize,
    pub numeric: Vec<Numeric>,
    pub text: Vec<Text>,
}

#[derive(Serialize, Deserialize)]
pub struct Numeric {
    pub position: usize,
    pub mean: f64,
    pub deviation: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Text {
    pub position: usize,
    pub categories: Vec<String>,
}

impl Columns {
    pub fn feature_count(&self) -> usize {
        self.numeric.len() + self.text.iter().map(|column| column.categories.len()).sum::<usize>()
    }

    /// The positions of the columns that make features.
    pub fn used(&self) -> impl Iterator<Item = usize> {
        let numeric = self.numeric.iter().map(|column| column.position);
        numeric.chain(self.text.iter().map(|column| column.position))
    }

    /// Whether each column has at most one use, and each deviation can be divided by.
    pub fn is_sound(&self) -> bool {
        let mut is_free = vec![true; self.names.len()];
        self.used().chain([self.label]).all(|at| is_free.get_mut(at).is_some_and(std::mem::take))
            && self.numeric.iter().all(|column| column.deviation > 0.0)
    }

    /// Where each needed column of the training file is in `table`.
    fn locate(&self, table: &Table, sink: &mut Sink) -> Result<Vec<usize>> {
        let (width, found) = (self.names.len(), table.names.len());
        if !(self.header && table.has_header()) {
            let lacks_label = !sink.labelled && found + 1 == width;
            if found != width && !lacks_label {
                return Err(Error::other(format!(
                    "it has {found} columns and the training file had {width}; without a header in both, they cannot be matched by name"
                )));
            } else if self.header != table.has_header() {
                sink.notes.push(
                    "columns are matched by position, since only one of the files has a header"
                        .to_owned(),
                );
            }
            return Ok((0..width)
                .map(|at| at - usize::from(lacks_label && at > self.label))
                .collect());
        }
        let (find, mut places) = (table.finder(), vec![0; width]);
        let (mut absent, mut taken) = (Vec::new(), vec![false; found]);
        for position in self.used().chain(sink.labelled.then_some(self.label)) {
            match find(&self.names[position]).filter(|&place| !taken[place]) {
                Some(place) => (places[position], taken[place]) = (place, true),
                None => absent.push(&self.names[position]),
            }
        }
        if !absent.is_empty() {
            let (absent, present) = (listed(&absent), listed(&table.names));
            return Err(Error::other(format!(
                "it lacks columns that training used: {absent}; it has {present}"
            )));
        }
        self.names.iter().filter_map(|name| find(name)).for_each(|place| taken[place] = true);
        let extra: Vec<_> =
            (0..found).filter(|&at| !taken[at]).map(|at| &table.names[at]).collect();
        if !extra.is_empty() {
            sink.notes
                .push(format!("columns that training did not have, left out: {}", listed(&extra)));
        }
        Ok(places)
    }

    pub fn encode(&self, table: &Table, sink: &mut Sink) -> Result<()> {
        let places = self.locate(table, sink)?;
        let (missing, spelling) = (sink.missing.clone(), sink.encoder.spelling);
        let lookups: Vec<_> =
            self.text.iter().map(|column| Places::new(&column.categories, spelling)).collect();
        let [mut filled, mut blank, mut unseen] = <[Tally; 3]>::default();
        let (mut numbers, decimal) = (vec![0.0; self.numeric.len()], table.decimal);
        let notes = table.rows(|row| {
            let Some(class) = sink.class(row.line, row.cell(places[self.label]), decimal)? else {
                return Ok(());
            };
            let amiss = |column: &Numeric, fault| {
                let name = quoted(&self.names[column.position]);
                let cell = quoted(row.cell(places[column.position]));
                refuse(row.line, format!(
                    "column {name} holds numbers, but {cell} {fault}; mend it, list it with --missing, or see --decimal"
                ))
            };
            for (number, column) in numbers.iter_mut().zip(&self.numeric) {
                let cell = row.cell(places[column.position]);
                *number = match cell::value(cell, decimal, &missing) {
                    Some(number) => number,
                    None if cell::is_missing(cell, &missing) || cell::is_gap(cell) => {
                        filled.add(row.line, cell);
                        column.mean
                    }
                    None => return amiss(column, "is not one"),
                };
            }
            if let Some(column) = self.standardise(&numbers, &mut sink.store.dense) {
                return amiss(column, "is far out of their range");
            }
            let mut first = self.numeric.len() as u32;
            for (column, lookup) in self.text.iter().zip(&lookups) {
                let cell = row.cell(places[column.position]);
                if cell::is_missing(cell, &missing) {
                    blank.add(row.line, cell);
                } else if let Some(place) = lookup.get(cell) {
                    sink.store.push(first + place, 1.0);
                } else {
                    unseen.add(row.line, cell);
                }
                first += column.categories.len() as u32;
            }
            sink.store.end_row(class);
            Ok(())
        })?;
        sink.notes.extend(notes);
        sink.notes.extend(filled.note("missing numbers, filled in with the training mean"));
        sink.notes.extend(blank.note("missing text cells, given no category"));
        sink.notes.extend(unseen.note("text cells that training never saw, given no category"));
        Ok(())
    }

    /// Appends a row's features, in a loop of their own so that the divisions are vectorised.
    /// Returns the first column whose feature overflows.
    fn standardise(&self, numbers: &[f64], features: &mut Vec<f32>) -> Option<&Numeric> {
        let start = features.len();
        let scaled = |(x, column): (&f64, &Numeric)| ((x - column.mean) / column.deviation) as f32;
        features.extend(numbers.iter().zip(&self.numeric).map(scaled));
        features[start..].iter().position(|x| !x.is_finite()).map(|at| &self.numeric[at])
    }
}
