//! Loading the files of a command: each pass over them, and the summary of what was read.

use std::path::Path;

use trainyard::Result;

use super::args::{DataArgs, Dialect, Format, Split};
use super::classes::LabelSurvey;
use super::collector::Collector;
use super::encoder::{Encoder, Features};
use super::notes::{Notes, refuse};
use super::number::Decimal;
use super::source::Source;
use super::split::{self, FIFTHS};
use super::table::layout::Sheet;
use super::{format, libsvm, table};
use crate::data::{Dataset, Examples, StoredRows};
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
    let open = |path| Source::open(path, &args.dialect);
    let source = args.data.as_deref().map(open).transpose()?;
    let source = source.unwrap_or_else(|| Source::built_in(digits::NAME, digits::FILE));
    let test_source = args.test.as_deref().map(open).transpose()?;
    let expected: Vec<_> = args.label.iter().map(String::as_str).collect();
    let sheet = source.naming_errors(|| as_sheet(&source, &expected))?;
    let read = |held_out: &[bool]| {
        let labels = LabelSurvey::new(args, held_out.to_vec());
        source.naming_errors(|| read_training_file(&source, sheet.as_ref(), args, labels))
    };
    let mut held_out = if args.test.is_some() { vec![false] } else { FIFTHS.to_vec() };
    let mut tested_on = "every fifth row";
    let (mut encoder, mut rows, mut notes) = read(&held_out)?;

    let classes = encoder.classes().len();
    let is_open = args.test.is_none() && args.split.is_none();
    if args.split == Some(Split::Classes) || (is_open && split::is_in_step(&rows.labels, classes)) {
        held_out = split::fifths_of_classes(&rows.labels, classes);
        tested_on = "every fifth row of each class";
        // The preprocessing comes from the training rows, so other rows mean reading again.
        drop(rows);
        (encoder, rows, notes) = read(&held_out)?;
        if is_open {
            notes.say("the classes repeat in step with every fifth row, so each class is split by itself (see --split)");
            notes.undoing_flags.push("--split rows".to_owned());
        }
    }
    let mut data = Dataset::split(rows, classes, |row| split::is_held_out(&held_out, row));
    if let Some(test_source) = &test_source {
        let (test, more) = read_with(&encoder, test_source)?;
        for note in more.lines() {
            notes.say(format!("in the test file, {note}"));
        }
        data.test = test;
        tested_on = &test_source.name;
    }
    let name = &source.name;
    let trained = data.train.len();
    let tested = data.test.len();
    if tested == 0 {
        refuse!(
            "{name}: its {trained} rows are too few to keep every fifth for testing; add rows, or give --test"
        );
    } else if test_source.is_none() {
        split::note_one_sided_classes(&data, encoder.classes(), &mut notes);
    }

    let form = sheet.map_or("LIBSVM".to_owned(), |sheet| sheet.describe());
    let commas = if encoder.decimal == Some(Decimal::Comma) { ", decimal commas" } else { "" };
    let features = encoder.describe();
    let mut understood = format!(
        "{name}\nformat: {form}{commas}\nrows: {trained} to train on, {tested} to test on ({tested_on})\n{features}"
    );
    understood.extend(notes.lines().map(|note| format!("\nnote: {note}")));
    data.undoing_flags = notes.undoing_flags;
    Ok(Loaded { data, encoder, understood })
}

/// Reads rows to classify, in their order, with notes on what was left out or filled in.
pub fn load_unlabelled(
    path: &Path,
    dialect: &Dialect,
    encoder: &Encoder,
) -> Result<(Examples, Notes)> {
    let mut source = Source::open(path, dialect)?;
    source.is_predicted = true;
    read_with(encoder, &source)
}

/// Surveys the training file, and then encodes it.
fn read_training_file(
    source: &Source,
    sheet: Option<&Sheet>,
    args: &DataArgs,
    mut labels: LabelSurvey,
) -> Result<(Encoder, StoredRows, Notes)> {
    let mut notes = Notes::default();
    let (features, decimal) = match sheet {
        Some(sheet) => table::survey::survey(sheet, args, &mut labels, &mut notes)?,
        None => (libsvm::features::survey(source, args, &mut labels, &mut notes)?, None),
    };
    let classes = labels.finish(&mut notes)?;
    let spelling = args.spelling.unwrap_or_default();
    let encoder = Encoder { classes, spelling, missing: args.missing(), decimal, features };
    if let (0, [flag, ..]) = (encoder.feature_count(), &notes.undoing_flags[..]) {
        refuse!("it has no other features than the numbers of its rows; {flag} trains on those");
    }
    encoder.check_size()?;
    // The survey has settled the decimal mark, and the indices are those that others must match.
    let settled = Dialect { decimal, shift_indices: Some(0), ..Dialect::default() };
    let (rows, more) = encode(&encoder, source, sheet, &settled)?;
    notes.append(more);
    Ok((encoder, rows, notes))
}

/// Reads a file other than the training file.
fn read_with(encoder: &Encoder, source: &Source) -> Result<(Examples, Notes)> {
    let mut expected = Vec::new();
    if let Features::Table(columns) = &encoder.features {
        expected.extend(columns.used().map(|at| columns.names[at].as_str()));
    }
    let read = || encode(encoder, source, as_sheet(source, &expected)?.as_ref(), &source.dialect);
    let (rows, notes) = source.naming_errors(read)?;
    Ok((rows.into(), notes))
}

/// The file as a table, or None if it is LIBSVM.
fn as_sheet<'a>(source: &'a Source, expected: &[&str]) -> Result<Option<Sheet<'a>>> {
    let head = source.head()?;
    match source.dialect.format.map_or_else(|| format::detect(source, &head), Ok)? {
        Format::Table => Sheet::open(source, &head, expected).map(Some),
        Format::Libsvm => Ok(None),
    }
}

/// Encodes all rows, with the decimal mark and the shift of indices that `given` has, if any.
fn encode(
    encoder: &Encoder,
    source: &Source,
    sheet: Option<&Sheet>,
    given: &Dialect,
) -> Result<(StoredRows, Notes)> {
    let mut collector = Collector::new(encoder, source);
    match (&encoder.features, sheet) {
        (Features::Table(columns), Some(sheet)) => {
            table::encode::encode(columns, sheet, given.decimal, &mut collector)?;
        }
        (Features::Libsvm(features), None) => {
            libsvm::features::encode(features, source, given.shift_indices, &mut collector)?;
        }
        _ => refuse!(
            "of it and the training file, one reads as a table and one as LIBSVM; if they are alike, say what they are with --format"
        ),
    }
    if collector.rows.labels.is_empty() {
        refuse!("it has no rows{}", if source.is_predicted { "" } else { " with a label" });
    }
    Ok((collector.rows, collector.notes))
}
