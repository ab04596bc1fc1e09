//! Turning the columns of a table into features, as training decided.

use anyhow::{Result, bail};

use super::Sheet;
use crate::cli::input::categories::Lookup;
use crate::cli::input::encoder::{Collector, Columns};
use crate::cli::input::notes::{Notes, listed, quoted};
use crate::cli::input::number::Marks;

/// Encodes all rows. Unless the decimal mark is given, their numbers must settle it.
pub fn encode(columns: &Columns, sheet: &Sheet, collector: &mut Collector) -> Result<()> {
    let given = collector.decimal;
    let trained = collector.encoder.decimal;
    let assumed = *collector.decimal.get_or_insert(trained.unwrap_or_default());
    let mut marks = Marks::default();
    let by_column = read(columns, sheet, collector)?;
    for (mut own, column) in by_column.into_iter().zip(&columns.numeric) {
        // After training on hundreds, `1.059` is as doubtful as it would be beside them.
        own.has_whole_numbers |= column.mean.abs() >= 100.0;
        marks.merge(&own);
    }
    let mut notes = Notes::default();
    let chosen = marks.choose(given, trained, sheet.delimiter, &mut notes)?;
    // Only a model without a decimal mark lets the file overturn the assumption.
    if chosen == Some(assumed.other()) && marks.has_ambiguous() {
        *collector = Collector::new(collector.encoder, collector.source);
        collector.decimal = chosen;
        read(columns, sheet, collector)?;
    }
    collector.notes.append(notes);
    Ok(())
}

/// Encodes all rows, with the collector's mark for the numbers that are ambiguous. Returns the marks
/// that each numeric column had.
fn read(columns: &Columns, sheet: &Sheet, collector: &mut Collector) -> Result<Vec<Marks>> {
    let places = locate(columns, sheet, &mut collector.notes)?;
    let decimal = collector.decimal.unwrap_or_default();
    let spelling = collector.encoder.spelling;
    let lookups: Vec<_> =
        columns.text.iter().map(|column| Lookup::new(&column.categories, spelling)).collect();
    let mut marks = vec![Marks::default(); columns.numeric.len()];
    let notes = sheet.each_row(|row| {
        let line = row.line;
        let Some(class) = collector.start_row(line, row.cell(places[columns.label]))? else {
            return Ok(());
        };
        let Collector { missing, rows, notes, .. } = collector;
        for (column, marks) in columns.numeric.iter().zip(&mut marks) {
            let cell = row.cell(places[column.position]);
            let mut value = f64::NAN;
            if let Some(number) = missing.number(cell) {
                marks.add(line, cell, number);
                value = number.value(decimal);
            } else if missing.is_missing_number(cell) {
                notes.tally("missing numbers, filled in with the training mean").add(line, cell);
                value = column.mean;
            }
            let feature = ((value - column.mean) / column.deviation) as f32;
            if !feature.is_finite() {
                let name = quoted(&columns.names[column.position]);
                let cell = quoted(cell);
                let fault = if value.is_nan() { "is not one" } else { "is far out of their range" };
                bail!("line {line}: column {name} holds numbers, but {cell} {fault}; mend it, or list it with --missing");
            }
            rows.dense.push(feature);
        }
        let mut first = columns.numeric.len() as u32;
        for (column, lookup) in columns.text.iter().zip(&lookups) {
            let cell = row.cell(places[column.position]);
            if cell.is_empty() {
                notes.tally("empty text cells, given no category").add(line, cell);
            } else if missing.is_missing(cell) {
                notes.tally("text cells that mean \"no value\", given no category (train with --not-missing to give one)").add(line, cell);
            } else if let Some(place) = lookup.get(cell) {
                rows.push(first + place, 1.0);
            } else {
                notes.tally("text cells that training never saw, given no category").add(line, cell);
            }
            first += column.categories.len() as u32;
        }
        rows.end_row(class);
        Ok(())
    })?;
    collector.notes.append(notes);
    Ok(marks)
}

/// Where each needed column of the training file is in `sheet`.
fn locate(columns: &Columns, sheet: &Sheet, notes: &mut Notes) -> Result<Vec<usize>> {
    let needs_label = !sheet.source.is_predicted;
    let width = columns.names.len();
    let found = sheet.names.len();
    if !(columns.header && sheet.has_header) {
        let lacks_label = !needs_label && found + 1 == width;
        if found != width && !lacks_label {
            bail!(
                "it has {found} columns and the training file had {width}; without a header in both, they cannot be matched by name"
            );
        } else if columns.header != sheet.has_header {
            notes.say("columns are matched by position, since only one of the files has a header");
        }
        let place = |at| at - usize::from(lacks_label && at > columns.label);
        return Ok((0..width).map(place).collect());
    }
    let find = sheet.finder();
    let mut places = vec![0; width];
    let mut absent = Vec::new();
    let mut untaken: Vec<_> = sheet.names.iter().map(Some).collect();
    for position in columns.used().chain(needs_label.then_some(columns.label)) {
        match find(&columns.names[position]).filter(|&place| untaken[place].take().is_some()) {
            Some(place) => places[position] = place,
            None => absent.push(&columns.names[position]),
        }
    }
    if !absent.is_empty() {
        let present = listed(&sheet.names);
        bail!("it lacks columns that training used: {}; it has {present}", listed(absent));
    }
    for place in columns.names.iter().filter_map(|name| find(name)) {
        untaken[place] = None;
    }
    notes.list("columns that training did not have, left out", untaken.into_iter().flatten());
    Ok(places)
}
