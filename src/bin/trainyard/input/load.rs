//! Loading the files of a command: each pass over them, and the summary of what was read.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::args::{DataArgs, Dialect, Format, Split};
use super::classes::LabelSurvey;
use super::collector::Collector;
use super::encoder::{Encoder, Features};
use super::notes::Notes;
use super::number::Decimal;
use super::source::{InputFile, NumberedLine};
use super::split::{self, FIFTHS};
use super::table::layout::Sheet;
use super::{libsvm, table};
use crate::data::{Dataset, Examples, StoredRows};

/// The built-in data is gzipped CSV without a header: 64 pixels, then the digit. `data/README.md`
/// has its source.
const DIGITS: &[u8] = include_bytes!("../../../../data/digits.csv.gz");
const DIGITS_NAME: &str = "UCI handwritten digits (Ethem Alpaydin and Cenk Kaynak, CC BY 4.0)";

/// Reads the files that `args` name, or else the built-in digits.
pub fn load(args: &DataArgs) -> Result<(Dataset, Encoder)> {
    let open = |path| InputFile::open(path, &args.dialect);
    let source = args.data.as_deref().map(open).transpose()?;
    let source = source.unwrap_or_else(|| InputFile::built_in(DIGITS_NAME, DIGITS));
    let test_source = args.test.as_deref().map(open).transpose()?;
    let expected: Vec<_> = args.label.iter().map(String::as_str).collect();
    let name = &source.name;
    let sheet = as_sheet(&source, &expected).context(name.clone())?;
    let read = |held_out: &[bool]| {
        let labels = LabelSurvey::new(args, held_out.to_vec());
        read_training_file(&source, sheet.as_ref(), args, labels).context(name.clone())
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
    let trained = data.train.len();
    let tested = data.test.len();
    if tested == 0 {
        bail!(
            "{name}: its {trained} rows are too few to keep every fifth for testing; add rows, or give --test"
        );
    } else if test_source.is_none() {
        split::note_one_sided_classes(&data, encoder.classes(), &mut notes);
    }

    let form = sheet.map_or("LIBSVM".to_owned(), |sheet| sheet.describe());
    let commas = if encoder.decimal == Some(Decimal::Comma) { ", decimal commas" } else { "" };
    let features = encoder.describe();
    data.understood = format!(
        "{name}\nformat: {form}{commas}\nrows: {trained} to train on, {tested} to test on ({tested_on})\n{features}"
    );
    data.understood.extend(notes.lines().map(|note| format!("\nnote: {note}")));
    data.undoing_flags = notes.undoing_flags;
    Ok((data, encoder))
}

/// Reads rows to classify, in their order, with notes on what was left out or filled in.
pub fn load_unlabelled(
    path: &Path,
    dialect: &Dialect,
    encoder: &Encoder,
) -> Result<(Examples, Notes)> {
    let mut source = InputFile::open(path, dialect)?;
    source.is_predicted = true;
    read_with(encoder, &source)
}

/// Surveys the training file, and then encodes it.
fn read_training_file(
    source: &InputFile,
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
        bail!("it has no other features than the numbers of its rows; {flag} trains on those");
    }
    encoder.check_size()?;
    // The survey has settled the decimal mark, and the indices are those that others must match.
    let settled = Dialect { decimal, shift_indices: Some(0), ..Dialect::default() };
    let (rows, more) = encode(&encoder, source, sheet, &settled)?;
    notes.append(more);
    Ok((encoder, rows, notes))
}

/// Reads a file other than the training file.
fn read_with(encoder: &Encoder, source: &InputFile) -> Result<(Examples, Notes)> {
    let mut expected = Vec::new();
    if let Features::Table(columns) = &encoder.features {
        expected.extend(columns.used().map(|at| columns.names[at].as_str()));
    }
    let read = || encode(encoder, source, as_sheet(source, &expected)?.as_ref(), &source.dialect);
    let (rows, notes) = read().context(source.name.clone())?;
    Ok((rows.into(), notes))
}

/// The file as a table, or None if it is LIBSVM.
fn as_sheet<'a>(source: &'a InputFile, expected: &[&str]) -> Result<Option<Sheet<'a>>> {
    let head = source.head()?;
    match source.dialect.format.map_or_else(|| detect_format(source, &head), Ok)? {
        Format::Table => Sheet::open(source, &head, expected).map(Some),
        Format::Libsvm => Ok(None),
    }
}

/// Tells a table from LIBSVM, and refuses the text formats that would pass for a table.
fn detect_format(source: &InputFile, head: &[NumberedLine]) -> Result<Format> {
    let lines = || head.iter().map(|(_, text)| text.trim());
    let marks = lines().flat_map(str::chars).filter(|c| !c.is_whitespace());
    let first = lines().find(|text| !text.is_empty() && !text.starts_with('%'));
    let has_keyword = |line: &str, keyword| {
        line.split_whitespace().next().is_some_and(|word| word.eq_ignore_ascii_case(keyword))
    };
    if libsvm::rows::is_libsvm(lines()) {
        return Ok(Format::Libsvm);
    } else if marks.skip_while(|&c| c == '[').take(2).eq(['{', '"']) {
        // Objects have commas between their fields, so they would pass for rows of words.
        bail!(
            "it looks like JSON; give its rows as CSV, or say that it is a table with --format table"
        );
    } else if first.is_some_and(|text| has_keyword(text, "@relation")) {
        let mut readable = source.lines()?.map_while(Result::ok);
        let data = readable.find(|(_, text)| has_keyword(text, "@data"));
        let (line, _) = data.context("it is an ARFF file; save it as CSV")?;
        bail!(
            "it is an ARFF file; save it as CSV, or read the rows below @data with --skip {line} --header no"
        );
    }
    Ok(Format::Table)
}

/// Encodes all rows, with the decimal mark and the shift of indices that `given` has, if any.
fn encode(
    encoder: &Encoder,
    source: &InputFile,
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
        _ => bail!(
            "of it and the training file, one reads as a table and one as LIBSVM; if they are alike, say what they are with --format"
        ),
    }
    let labelled = if source.is_predicted { "" } else { " with a label" };
    ensure!(!collector.rows.labels.is_empty(), "it has no rows{labelled}");
    Ok((collector.rows, collector.notes))
}
