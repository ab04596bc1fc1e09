//! Reading users' files. `docs/data-files.md` states the rules.
//!
//! A training file is read twice, so that its text is never held in memory. The first pass, the
//! survey, decides the [`Encoder`]. The second encodes the rows with it, which is all that test
//! files and the files of `predict` need. [`load`] drives both, `source` gives the text, and `table`
//! and `libsvm` hold what is particular to each format.

mod args;
mod categories;
mod classes;
mod encoder;
mod libsvm;
#[cfg(test)]
mod limit_tests;
mod limits;
mod missing;
mod notes;
mod number;
mod numbering;
mod pipeline;
mod source;
mod split;
mod table;

use anyhow::{Context, Result, bail, ensure};

pub use self::args::{DataArgs, Dialect};
use self::args::{Format, Split};
use self::classes::LabelSurvey;
pub use self::encoder::Encoder;
use self::encoder::{Collector, Features, Survey};
use self::notes::Notes;
use self::number::Decimal;
pub use self::source::InputFile;
use self::source::NumberedLine;
use self::split::FIFTHS;
use self::table::Sheet;
use crate::cli::data::{Dataset, Examples, StoredRows};

/// The built-in data is gzipped CSV without a header: 64 pixels, then the digit. `data/README.md`
/// has its source.
const DIGITS: &[u8] = include_bytes!("../../../data/digits.csv.gz");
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
        let survey =
            Survey { args, labels, decimal: args.dialect.decimal, notes: Notes::default() };
        read_training_file(&source, sheet.as_ref(), survey).context(name.clone())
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
        let (test, more) = load_with(&encoder, test_source)?;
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

/// Surveys the training file, and then encodes it.
fn read_training_file(
    source: &InputFile,
    sheet: Option<&Sheet>,
    mut survey: Survey,
) -> Result<(Encoder, StoredRows, Notes)> {
    let features = match sheet {
        Some(sheet) => table::survey(sheet, &mut survey)?,
        None => libsvm::survey(source, &mut survey)?,
    };
    let Survey { args, labels, decimal, mut notes } = survey;
    let classes = labels.finish(&mut notes)?;
    let spelling = args.spelling.unwrap_or_default();
    let decimal = decimal.filter(|_| sheet.is_some());
    let encoder = Encoder { classes, spelling, missing: args.missing(), decimal, features };
    if let (0, [flag, ..]) = (encoder.feature_count(), &notes.undoing_flags[..]) {
        bail!("it has no other features than the numbers of its rows; {flag} trains on those");
    }
    encoder.check_size()?;
    // The survey has settled the decimal mark, and the indices are those that others must match.
    let mut collector = Collector::new(&encoder, source);
    (collector.decimal, collector.shift) = (decimal, Some(0));
    let (rows, more) = encode(collector, sheet)?;
    notes.append(more);
    Ok((encoder, rows, notes))
}

/// Reads a file to test or to predict, with notes on what was left out or filled in.
pub fn load_with(encoder: &Encoder, source: &InputFile) -> Result<(Examples, Notes)> {
    let mut expected = Vec::new();
    if let Features::Table(columns) = &encoder.features {
        expected.extend(columns.used().map(|at| columns.names[at].as_str()));
    }
    let read = || encode(Collector::new(encoder, source), as_sheet(source, &expected)?.as_ref());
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

fn encode(mut collector: Collector, sheet: Option<&Sheet>) -> Result<(StoredRows, Notes)> {
    match (&collector.encoder.features, sheet) {
        (Features::Table(columns), Some(sheet)) => table::encode(columns, sheet, &mut collector)?,
        (Features::Libsvm(features), None) => libsvm::encode(features, &mut collector)?,
        _ => bail!(
            "of it and the training file, one reads as a table and one as LIBSVM; if they are alike, say what they are with --format"
        ),
    }
    let labelled = if collector.source.is_predicted { "" } else { " with a label" };
    ensure!(!collector.rows.labels.is_empty(), "it has no rows{labelled}");
    Ok((collector.rows, collector.notes))
}
