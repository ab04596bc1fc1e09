//! Turning the columns of a table into features, as training decided.

use trainyard::{Error, Result};

use super::layout::Table;
use crate::input::args::Purpose;
use crate::input::categories::Lookup;
use crate::input::collector::Collector;
use crate::input::decimal::Marks;
use crate::input::encoder::{Columns, NumericColumn};
use crate::input::notes::{Tally, listed, quoted, refuse};
use crate::input::number::Decimal;

/// Encodes all rows, with `decimal` for the numbers whose mark is ambiguous. Returns the marks that
/// the numbers had, by which the caller checks that choice.
pub fn encode(
    columns: &Columns,
    table: &Table,
    decimal: Decimal,
    collector: &mut Collector,
) -> Result<Marks> {
    let places = locate(columns, table, collector)?;
    let (missing, spelling) = (collector.missing.clone(), collector.encoder.spelling);
    let lookups: Vec<_> =
        columns.text.iter().map(|column| Lookup::new(&column.categories, spelling)).collect();
    let [mut filled, mut empty, mut marked, mut unseen] = <[Tally; 4]>::default();
    let mut numbers = vec![0.0; columns.numeric.len()];
    let mut marks: Vec<_> = columns.numeric.iter().map(|_| Marks::default()).collect();
    let notes = table.each_row(|row| {
        let Some(class) = collector.class(row.line, row.cell(places[columns.label]))? else {
            return Ok(());
        };
        let bad_cell = |column: &NumericColumn, fault| {
            let name = quoted(&columns.names[column.position]);
            let cell = quoted(row.cell(places[column.position]));
            refuse(row.line, format!(
                "column {name} holds numbers, but {cell} {fault}; mend it, or list it with --missing"
            ))
        };
        for ((value, column), marks) in numbers.iter_mut().zip(&columns.numeric).zip(&mut marks) {
            let cell = row.cell(places[column.position]);
            *value = if let Some(number) = missing.number(cell) {
                marks.add(row.line, cell, number);
                number.value(decimal)
            } else if missing.is_missing_number(cell) {
                filled.add(row.line, cell);
                column.mean
            } else {
                return bad_cell(column, "is not one");
            };
        }
        if let Some(column) = standardise(&columns.numeric, &numbers, &mut collector.store.dense) {
            return bad_cell(column, "is far out of their range");
        }
        let mut first = columns.numeric.len() as u32;
        for (column, lookup) in columns.text.iter().zip(&lookups) {
            let cell = row.cell(places[column.position]);
            if missing.is_missing(cell) {
                if cell.is_empty() { &mut empty } else { &mut marked }.add(row.line, cell);
            } else if let Some(place) = lookup.get(cell) {
                collector.store.push(first + place, 1.0);
            } else {
                unseen.add(row.line, cell);
            }
            first += column.categories.len() as u32;
        }
        collector.store.end_row(class);
        Ok(())
    })?;
    collector.notes.extend(notes);
    collector.notes.extend(filled.note("missing numbers, filled in with the training mean"));
    collector.notes.extend(empty.note("empty text cells, given no category"));
    collector.notes.extend(marked.note(
        "text cells that mean \"no value\", given no category (train with --not-missing to give one)",
    ));
    collector.notes.extend(unseen.note("text cells that training never saw, given no category"));
    let mut all_marks = Marks::default();
    for (column, mut marks) in columns.numeric.iter().zip(marks) {
        // After training on hundreds, `1.059` is as doubtful as it would be beside them.
        marks.has_whole_numbers |= column.mean.abs() >= 100.0;
        all_marks.merge(&marks);
    }
    Ok(all_marks)
}

/// Where each needed column of the training file is in `table`.
fn locate(columns: &Columns, table: &Table, collector: &mut Collector) -> Result<Vec<usize>> {
    let needs_label = collector.purpose == Purpose::Learn;
    let (width, found) = (columns.names.len(), table.names.len());
    if !(columns.header && table.has_header()) {
        let lacks_label = !needs_label && found + 1 == width;
        if found != width && !lacks_label {
            return Err(Error::other(format!(
                "it has {found} columns and the training file had {width}; without a header in both, they cannot be matched by name"
            )));
        } else if columns.header != table.has_header() {
            collector.notes.push(
                "columns are matched by position, since only one of the files has a header"
                    .to_owned(),
            );
        }
        return Ok((0..width)
            .map(|at| at - usize::from(lacks_label && at > columns.label))
            .collect());
    }
    let (find, mut places) = (table.finder(), vec![0; width]);
    let (mut absent, mut taken) = (Vec::new(), vec![false; found]);
    for position in columns.used().chain(needs_label.then_some(columns.label)) {
        match find(&columns.names[position]).filter(|&place| !taken[place]) {
            Some(place) => (places[position], taken[place]) = (place, true),
            None => absent.push(&columns.names[position]),
        }
    }
    if !absent.is_empty() {
        let (absent, present) = (listed(&absent), listed(&table.names));
        return Err(Error::other(format!(
            "it lacks columns that training used: {absent}; it has {present}"
        )));
    }
    columns.names.iter().filter_map(|name| find(name)).for_each(|place| taken[place] = true);
    let extra: Vec<_> = (0..found).filter(|&at| !taken[at]).map(|at| &table.names[at]).collect();
    if !extra.is_empty() {
        collector
            .notes
            .push(format!("columns that training did not have, left out: {}", listed(&extra)));
    }
    Ok(places)
}

/// Appends a row's features, in a loop of their own so that the divisions are vectorised.
/// Returns the first column whose feature overflows.
fn standardise<'a>(
    columns: &'a [NumericColumn],
    numbers: &[f64],
    features: &mut Vec<f32>,
) -> Option<&'a NumericColumn> {
    let start = features.len();
    let scaled =
        |(x, column): (&f64, &NumericColumn)| ((x - column.mean) / column.deviation) as f32;
    features.extend(numbers.iter().zip(columns).map(scaled));
    features[start..].iter().position(|x| !x.is_finite()).map(|at| &columns[at])
}
