//! Reading users' files. `docs/data-files.md` states the rules.
//!
//! A training file is read twice, so that its text is never held in memory: once to decide the
//! [`Encoder`], and once through it, as test files and the files of `predict` are.
//! `source` gives the text; `rows`, `sniff` and `table` cut it into cells, or `pairs` into pairs;
//! `survey` and `columns`, or `libsvm`, make features of those.

mod args;
mod cell;
mod columns;
mod encoder;
mod libsvm;
mod limits;
mod notes;
mod pairs;
mod relay;
mod rows;
mod sniff;
mod source;
mod survey;
mod table;
mod words;

use std::collections::HashMap;
use std::path::Path;

use trainyard::{Error, Result};

use self::args::Format;
pub use self::args::{DataArgs, Dialect};
pub use self::encoder::Encoder;
use self::encoder::{Features, Sink, Size};
use self::source::Source;
use self::table::Table;
use crate::data::{Dataset, Examples, Store};
use crate::digits;

/// Looked up for every text cell, so its hash is quick; and seeded at random, since files choose
/// the keys.
type Map<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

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
        Some(path) => Source::open(path)?,
        None => Source::built_in(digits::NAME, digits::FILE),
    };
    let test_source = args.test.as_deref().map(Source::open).transpose()?;
    let mut notes = Vec::new();
    let (encoder, store, form) = source.blame(|| {
        let expected: Vec<_> = args.label.iter().map(String::as_str).collect();
        let table = as_table(&source, &args.dialect, &expected)?;
        let (encoder, size) = match &table {
            Some(table) => survey::survey(table, args, &mut notes)?,
            None => libsvm::survey(&source, args, &mut notes)?,
        };
        encoder.check_size()?;
        let sink = Sink::new(&encoder, &args.dialect, true, &size)?;
        let (store, more) = encode(&source, table.as_ref(), &args.dialect, sink)?;
        notes.extend(more);
        if test_source.is_none() && store.labels.len() < 5 {
            return Err(Error::other(format!(
                "its {} rows are too few to keep every fifth for testing; add rows, or give --test",
                store.labels.len()
            )));
        }
        Ok((encoder, store, table.map_or("LIBSVM".to_owned(), |table| table.describe())))
    })?;

    let classes = encoder.classes().len();
    let (data, tested_on) = match &test_source {
        Some(test_source) => {
            let (test, more) = read_with(&encoder, test_source, &args.dialect, true)?;
            notes.extend(more.iter().map(|note| format!("in the test file, {note}")));
            (Dataset { classes, train: store.into(), test }, test_source.name.as_str())
        }
        None => (Dataset::split(store, classes), "every fifth row"),
    };

    let mut lines = vec![
        source.name.clone(),
        format!("format: {form}"),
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

/// Reads rows to classify, in their order, with notes on what was left out or filled in.
pub fn load_unlabelled(
    path: &Path,
    dialect: &Dialect,
    encoder: &Encoder,
) -> Result<(Examples, Vec<String>)> {
    read_with(encoder, &Source::open(path)?, dialect, false)
}

fn read_with(
    encoder: &Encoder,
    source: &Source,
    dialect: &Dialect,
    labelled: bool,
) -> Result<(Examples, Vec<String>)> {
    source.blame(|| {
        let expected = match &encoder.features {
            Features::Table(columns) => {
                columns.used().map(|at| columns.names[at].as_str()).collect()
            }
            Features::Libsvm(_) => Vec::new(),
        };
        let table = as_table(source, dialect, &expected)?;
        let sink = Sink::new(encoder, dialect, labelled, &Size::default())?;
        let (store, notes) = encode(source, table.as_ref(), dialect, sink)?;
        Ok((store.into(), notes))
    })
}

/// The file as a table, or None if it is LIBSVM.
fn as_table<'a>(
    source: &'a Source,
    dialect: &'a Dialect,
    expected: &[&str],
) -> Result<Option<Table<'a>>> {
    let head = source.head(dialect.skip.unwrap_or(0))?;
    if dialect.format.map_or_else(|| pairs::is_libsvm(&head), |format| format == Format::Libsvm) {
        return Ok(None);
    } else if dialect.format.is_none() && is_json(&head) {
        return Err(Error::other(
            "it looks like JSON; give its rows as CSV, or say that it is a table with --format table",
        ));
    }
    Table::open(source, &head, dialect, expected).map(Some)
}

/// Objects have commas between their fields, so they would pass for rows of words.
fn is_json(head: &str) -> bool {
    let object = head.trim_start().trim_start_matches('[').trim_start().strip_prefix('{');
    object.is_some_and(|fields| fields.trim_start().starts_with('"'))
}

fn encode(
    source: &Source,
    table: Option<&Table>,
    dialect: &Dialect,
    mut sink: Sink,
) -> Result<(Store, Vec<String>)> {
    let mismatch = |is, was| {
        Error::other(format!(
            "it reads as {is}, but the training file was {was}; if it is {was} too, say so with --format"
        ))
    };
    match (&sink.encoder.features, table) {
        (Features::Table(columns), Some(table)) => columns.encode(table, &mut sink)?,
        (Features::Libsvm(indices), None) => indices.encode(source, dialect.skip, &mut sink)?,
        (Features::Table(_), None) => return Err(mismatch("LIBSVM", "a table")),
        (Features::Libsvm(_), Some(_)) => return Err(mismatch("a table", "LIBSVM")),
    }
    sink.finish()
}
