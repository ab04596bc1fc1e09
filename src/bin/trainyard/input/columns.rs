//! Turning the columns of a table into features, as training decided.

use serde::{Deserialize, Serialize};
use trainyard::{Error, Result};

use super::cell;
use super::encoder::Sink;
use super::notes::{Tally, listed, quoted, refuse};
use super::table::Table;
use super::words::Places;

/// The columns of the training file. Features are the numeric ones, then each category of the others.
#[derive(Serialize, Deserialize)]
pub struct Columns {
    pub names: Vec<String>,
    /// Whether the names came from a header.
    pub header: bool,
    pub label: usize,
    pub numeric: Vec<Numeric>,
    pub text: Vec<Category>,
}

#[derive(Serialize, Deserialize)]
pub struct Numeric {
    pub position: usize,
    pub mean: f64,
    pub deviation: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Category {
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
        let notes = table.rows(|row| {
            let Some(class) = sink.class(row.line, row.cell(places[self.label]), table.decimal)? else {
                return Ok(());
            };
            for &Numeric { position, mean, deviation } in &self.numeric {
                let cell = row.cell(places[position]);
                let number = cell::number(cell, table.decimal).filter(|_| !missing.iter().any(|m| m == cell));
                sink.store.dense.push(match number.map(|x| ((x - mean) / deviation) as f32) {
                    Some(value) if value.is_finite() => value,
                    None if cell::is_missing(cell, &missing) || cell::is_gap(cell) => {
                        filled.add(row.line, cell);
                        0.0
                    }
                    value => {
                        let (name, cell) = (quoted(&self.names[position]), quoted(cell));
                        let fault = if value.is_some() { "is far out of their range" } else { "is not one" };
                        return refuse(row.line, format!("column {name} holds numbers, but {cell} {fault}; mend it, list it with --missing, or see --decimal"));
                    }
                });
            }
            let mut first = self.numeric.len() as u32;
            for (column, lookup) in self.text.iter().zip(&lookups) {
                let cell = row.cell(places[column.position]);
                if cell::is_missing(cell, &missing) {
                    blank.add(row.line, cell);
                } else if let Some(place) = lookup.get(cell) {
                    sink.store.indices.push(first + place);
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
}
