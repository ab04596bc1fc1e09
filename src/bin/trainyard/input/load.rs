//! Loading the files of a command: each pass over them, and the summary of what was read.

use std::path::Path;

use trainyard::{Error, Result};

use super::args::{DataArgs, Dialect, Format, Purpose, Split};
use super::collector::{Collector, Findings};
use super::decimal::Marks;
use super::encoder::{Encoder, Features};
use super::notes::listed;
use super::number::Decimal;
use super::source::Source;
use super::table::layout::Table;
use super::{format, libsvm, split, table};
use crate::data::{Dataset, Examples, Store};
use crate::digits;

/// A problem, ready to train on.
pub struct Loaded {
    pub data: Dataset,
    pub encoder: Encoder,
    /// What was read and what was left out, as lines for the user, without a final line end.
    pub understood: String,
}

/// Reads the files that `args` name, or else the built-in digits.
pub fn load(args: &DataArgs) -> Result<Loaded> {
    let source = match &args.data {
        Some(path) => Source::open(path, &args.dialect)?,
        None => Source::built_in(digits::NAME, digits::FILE),
    };
    let test_source =
        args.test.as_deref().map(|path| Source::open(path, &args.dialect)).transpose()?;
    let read = |is_held_out: &(dyn Fn(usize) -> bool + Sync)| {
        source.naming_errors(|| read_training_file(&source, args, is_held_out))
    };
    let (mut encoder, mut store, mut findings, form) =
        read(&|row| test_source.is_none() && split::is_fifth(row))?;

    let classes = encoder.classes().len();
    let (mut data, tested_on) = if let Some(test_source) = &test_source {
        let (test, more) = read_with(&encoder, test_source, &args.dialect, Purpose::Learn)?;
        findings.notes.extend(more.iter().map(|note| format!("in the test file, {note}")));
        let data = Dataset { classes, train: store.into(), test, undoing_flags: Vec::new() };
        (data, test_source.name.as_str())
    } else if args
        .split
        .map_or_else(|| split::is_in_step(&store.labels, classes), |split| split == Split::Classes)
    {
        // The preprocessing comes from the training rows, so other rows mean reading again.
        let held_out = split::fifths_of_classes(&store.labels, classes);
        drop(store);
        let is_held_out = |row| held_out.get(row) == Some(&true);
        (encoder, store, findings, _) = read(&is_held_out)?;
        if args.split.is_none() {
            findings.notes.push("the classes repeat in step with every fifth row, so each class is split by itself (see --split)".to_owned());
            findings.undoing_flags.push("--split rows".to_owned());
        }
        (Dataset::split(store, classes, is_held_out), "every fifth row of each class")
    } else {
        (Dataset::split(store, classes, split::is_fifth), "every fifth row")
    };
    if data.test.len() == 0 {
        return Err(Error::other(format!(
            "{}: its {} rows are too few to keep every fifth for testing; add rows, or give --test",
            source.name,
            data.train.len()
        )));
    }
    let Findings { mut notes, undoing_flags, .. } = findings;
    data.undoing_flags = undoing_flags;
    if test_source.is_none() {
        notes.extend(notes_on_split(&data, encoder.classes()));
    }

    let commas = if encoder.decimal == Some(Decimal::Comma) { ", decimal commas" } else { "" };
    let mut lines = vec![
        source.name.clone(),
        format!("format: {form}{commas}"),
        format!(
            "rows: {} to train on, {} to test on ({tested_on})",
            data.train.len(),
            data.test.len()
        ),
        encoder.describe(),
    ];
    lines.extend(notes.iter().map(|note| format!("note: {note}")));
    Ok(Loaded { data, encoder, understood: lines.join("\n") })
}

/// Surveys and encodes the training file. The text says how it is written.
fn read_training_file(
    source: &Source,
    args: &DataArgs,
    is_held_out: &(dyn Fn(usize) -> bool + Sync),
) -> Result<(Encoder, Store, Findings, String)> {
    let expected: Vec<_> = args.label.iter().map(String::as_str).collect();
    let table = as_table(source, &args.dialect, Purpose::Learn, &expected)?;
    let (encoder, mut findings) = match &table {
        Some(table) => table::survey::survey(table, args, is_held_out)?,
        None => libsvm::features::survey(source, args, is_held_out)?,
    };
    if encoder.feature_count() == 0 && !findings.undoing_flags.is_empty() {
        return Err(Error::other(format!(
            "it has no other features: {}",
            findings.notes.join("; ")
        )));
    }
    encoder.check_size()?;
    let mut collector = Collector::new(&encoder, &args.dialect, Purpose::Learn, &findings)?;
    encode(source, table.as_ref(), encoder.decimal.unwrap_or_default(), Some(0), &mut collector)?;
    let (store, notes) = collector.finish()?;
    findings.notes.extend(notes);
    Ok((encoder, store, findings, table.map_or("LIBSVM".to_owned(), |table| table.describe())))
}

/// Reads rows to classify, in their order, with notes on what was left out or filled in.
pub fn load_unlabelled(
    path: &Path,
    dialect: &Dialect,
    encoder: &Encoder,
) -> Result<(Examples, Vec<String>)> {
    read_with(encoder, &Source::open(path, dialect)?, dialect, Purpose::Predict)
}

/// Notes on the classes that holding out every fifth row leaves on one side only, as can happen
/// to rare classes.
fn notes_on_split(data: &Dataset, classes: &[String]) -> impl Iterator<Item = String> {
    let sides = [
        (&data.train, "classes that fall only in the test rows, so the model cannot learn them"),
        (
            &data.test,
            "classes that fall only in the training rows, so the test says nothing of them",
        ),
    ];
    sides.into_iter().filter_map(|(examples, what)| {
        let mut absent: Vec<_> = classes.iter().map(Some).collect();
        (0..examples.len()).for_each(|row| absent[examples.label(row)] = None);
        let absent: Vec<_> = absent.into_iter().flatten().collect();
        (!absent.is_empty())
            .then(|| format!("{what}: {}; shuffle the rows, or give --test", listed(&absent)))
    })
}

/// Reads a file other than the training file.
fn read_with(
    encoder: &Encoder,
    source: &Source,
    dialect: &Dialect,
    purpose: Purpose,
) -> Result<(Examples, Vec<String>)> {
    source.naming_errors(|| {
        let expected = match &encoder.features {
            Features::Table(columns) => {
                columns.used().map(|at| columns.names[at].as_str()).collect()
            }
            Features::Libsvm(_) => Vec::new(),
        };
        let table = as_table(source, dialect, purpose, &expected)?;
        let read = |decimal| {
            let mut collector = Collector::new(encoder, dialect, purpose, &Findings::default())?;
            let marks =
                encode(source, table.as_ref(), decimal, dialect.shift_indices, &mut collector)?;
            collector.finish().map(|(store, notes)| (store, notes, marks))
        };
        let assumed = dialect.decimal.or(encoder.decimal).unwrap_or_default();
        let (mut store, mut notes, marks) = read(assumed)?;
        // Only a model without a decimal mark lets the file overturn the assumption.
        if let Some(Table { delimiter, .. }) = table
            && let Some(chosen) =
                marks.choose(dialect.decimal, encoder.decimal, delimiter, &mut notes)?
            && chosen != assumed
            && marks.has_ambiguous()
        {
            drop(store);
            (store, ..) = read(chosen)?;
        }
        Ok((store.into(), notes))
    })
}

/// The file as a table, or None if it is LIBSVM.
fn as_table<'a>(
    source: &'a Source,
    dialect: &'a Dialect,
    purpose: Purpose,
    expected: &[&str],
) -> Result<Option<Table<'a>>> {
    let head = source.head()?;
    match dialect.format.map_or_else(|| format::detect(source, &head), Ok)? {
        Format::Table => Table::open(source, &head, dialect, purpose, expected).map(Some),
        Format::Libsvm => Ok(None),
    }
}

/// Adds all rows to `collector`. Returns the decimal marks of a table's numbers.
fn encode(
    source: &Source,
    table: Option<&Table>,
    decimal: Decimal,
    shift: Option<i32>,
    collector: &mut Collector,
) -> Result<Marks> {
    let mismatch = |is, was| {
        Error::other(format!(
            "it reads as {is}, but the training file was {was}; if it is {was} too, say so with --format"
        ))
    };
    match (&collector.encoder.features, table) {
        (Features::Table(columns), Some(table)) => {
            table::encode::encode(columns, table, decimal, collector)
        }
        (Features::Libsvm(indices), None) => {
            libsvm::features::encode(indices, source, shift, collector).map(|()| Marks::default())
        }
        (Features::Table(_), None) => Err(mismatch("LIBSVM", "a table")),
        (Features::Libsvm(_), Some(_)) => Err(mismatch("a table", "LIBSVM")),
    }
}
