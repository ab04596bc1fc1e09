//! The first pass over a training table: what each column holds, and how to turn it into features.

use trainyard::{Error, Result};

use super::args::DataArgs;
use super::columns::{Columns, Numeric, Text};
use super::encoder::{Encoder, Features, Size};
use super::notes::{Tally, listed, quoted, refuse};
use super::table::Table;
use super::words::{Counts, Labels};
use super::{cell, limits};

/// Sums for a mean and a deviation, taken about the first value so that an offset costs no
/// precision.
#[derive(Default)]
struct Moments {
    count: usize,
    origin: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    #[inline]
    fn add(&mut self, value: f64) {
        if self.count == 0 {
            self.origin = value;
        }
        let offset = value - self.origin;
        self.count += 1;
        self.sum += offset;
        self.squares += offset * offset;
    }

    /// The deviation of a constant is given as 1, so that it can be divided by.
    fn mean_and_deviation(&self) -> (f64, f64) {
        let offset = self.sum / self.count as f64;
        let variance = self.squares / self.count as f64 - offset * offset;
        (self.origin + offset, if variance > 0.0 { variance.sqrt() } else { 1.0 })
    }
}

/// What was seen of one column: its kind over all rows, and its values over the training rows.
#[derive(Default)]
struct Seen {
    position: usize,
    as_text: bool,
    numbers: usize,
    gaps: usize,
    moments: Moments,
    words: Tally,
    categories: Counts,
}

impl Seen {
    fn new(position: usize, as_text: bool) -> Self {
        Self { position, as_text, ..Self::default() }
    }

    /// Whether the column is text. Fails if it is more like numbers with some cells amiss.
    fn is_text(&self, name: &str) -> Result<bool> {
        if self.as_text || self.words.count == 0 {
            return Ok(self.as_text || (self.numbers == 0 && self.gaps > 0));
        }
        // A few values such as "1st" and "2nd" are categories; many such as "72 kg" are not.
        let words = self.categories.sorted();
        let amounts = words.iter().filter(|word| cell::is_nearly_number(&word.text));
        let are_amounts = words.len() > 12 && 10 * amounts.count() >= 9 * words.len();
        let other_mark = cell::readings(&self.words.text).iter().any(Option::is_some);
        if self.numbers < self.words.count && !are_amounts && !other_mark {
            return Ok(true);
        }
        let (name, word) = (quoted(name), quoted(&self.words.text));
        let fix = if other_mark {
            "set the decimal mark with --decimal"
        } else {
            "list it with --missing"
        };
        refuse(
            self.words.line,
            format!(
                "column {name} seems to hold numbers, but {word} is not one (cells that are not: {} of {}); mend it, {fix}, read the column as categories with --text {name}, or leave it out with --ignore {name}",
                self.words.count,
                self.words.count + self.numbers
            ),
        )
    }
}

/// Learns the preprocessing from the training rows of `table`.
pub fn survey(table: &Table, args: &DataArgs, notes: &mut Vec<String>) -> Result<(Encoder, Size)> {
    let names = &table.names;
    let ignored = table.columns("--ignore", &args.ignore)?;
    let as_text = table.columns("--text", &args.text)?;
    let label = match &args.label {
        Some(value) => table.column("--label", value)?,
        None => (0..names.len()).rfind(|column| !ignored.contains(column)).unwrap_or(0),
    };
    if ignored.contains(&label) {
        return Err(Error::other(format!(
            "--ignore leaves out the label, {}",
            quoted(&names[label])
        )));
    }
    let row_names = table.has_row_names && label != 0 && !as_text.contains(&0);
    let mut seen: Vec<_> = (usize::from(row_names)..names.len())
        .filter(|column| *column != label && !ignored.contains(column))
        .map(|position| Seen::new(position, as_text.contains(&position)))
        .collect();
    if seen.is_empty() {
        return Err(Error::other(
            "it has no column besides the label; if its cells were not told apart, see --delimiter and --format",
        ));
    }

    let labels = loop {
        let labels = look(table, args, (label, as_text.contains(&label)), &mut seen)?;
        let mut has_lost_spellings = false;
        for column in &mut seen {
            let name = &names[column.position];
            column.as_text = column.is_text(name)?;
            if column.as_text && column.numbers > 0 {
                let (name, count) = (quoted(name), column.numbers);
                notes.push(format!(
                    "numbers among the words of {name}, read as categories: {count}"
                ));
                has_lost_spellings = true;
            }
        }
        if !has_lost_spellings {
            break labels;
        }
        // Numbers among words are categories too, and only their values were kept: read again.
        seen.iter_mut().for_each(|column| *column = Seen::new(column.position, column.as_text));
    };

    if row_names {
        notes.push(
            "the first column has no name, and is left out as the names of the rows".to_owned(),
        );
    }
    if !ignored.is_empty() {
        let ignored: Vec<_> = ignored.iter().map(|&column| &names[column]).collect();
        notes.push(format!("columns left out by --ignore: {}", listed(&ignored)));
    }
    let columns = describe(table, label, &seen, notes);
    let size = Size { rows: labels.rows, entries: labels.rows * columns.text.len() };
    let (classes, features) = (labels.finish(notes)?, Features::Table(columns));
    Ok((Encoder::new(classes, features, args), size))
}

/// Goes through the rows once, and notes in `seen` what their cells hold.
fn look(
    table: &Table,
    args: &DataArgs,
    (label, label_is_text): (usize, bool),
    seen: &mut [Seen],
) -> Result<Labels> {
    let what = format!("the label {}", quoted(&table.names[label]));
    let mut labels = Labels::new(what, label_is_text, args.spelling);
    let (missing, spelling) = (&args.dialect.missing[..], args.spelling.unwrap_or_default());
    let (decimal, mut all_categories) = (table.decimal, 0);
    table.rows(|row| {
        if cell::is_missing(row.cell(label), missing) {
            return Ok(());
        }
        let trains = args.trains_on(labels.rows);
        labels.add(row.line, row.cell(label), decimal)?;
        for column in &mut *seen {
            let cell = row.cell(column.position);
            if !column.as_text
                && let Some(number) = cell::value(cell, decimal, missing)
            {
                column.numbers += 1;
                if trains {
                    column.moments.add(number);
                }
            } else if !cell::is_missing(cell, missing) {
                if cell::is_gap(cell) {
                    column.gaps += 1;
                } else {
                    column.words.add(row.line, cell);
                }
                if trains && column.categories.add(row.line, cell, spelling) {
                    all_categories += 1;
                    let name = &table.names[column.position];
                    check_categories(row.line, name, column.categories.len(), all_categories)?;
                }
            }
        }
        Ok(())
    })?;
    Ok(labels)
}

/// Refuses at once, since each category takes far more memory than its cell in the file.
fn check_categories(line: u64, name: &str, own: usize, all: usize) -> Result<()> {
    let limit = match (own > limits::CATEGORIES, all > limits::FEATURES) {
        (true, _) => format!("{} categories", limits::CATEGORIES),
        (_, true) => format!("{} features in all", limits::FEATURES),
        _ => return Ok(()),
    };
    let name = quoted(name);
    refuse(
        line,
        format!("column {name} passes the limit of {limit}; leave it out with --ignore {name}"),
    )
}

fn describe(table: &Table, label: usize, seen: &[Seen], notes: &mut Vec<String>) -> Columns {
    let (mut numeric, mut text, mut empty, mut unique) = (vec![], vec![], vec![], vec![]);
    for column in seen {
        let (position, name) = (column.position, &table.names[column.position]);
        if column.as_text && column.categories.len() > 0 {
            if let Some((rare, common)) = column.categories.lookalikes() {
                notes.push(format!(
                    "{} (line {}) and {} are two categories of {}; --spelling loose makes them one",
                    quoted(&rare.text),
                    rare.line,
                    quoted(&common.text),
                    quoted(name)
                ));
            }
            let categories: Vec<_> =
                column.categories.sorted().iter().map(|word| word.text.clone()).collect();
            if categories.len() > 20 && 2 * categories.len() > column.words.count {
                unique.push(name);
            }
            text.push(Text { position, categories });
        } else if column.moments.count > 0 {
            let (mean, deviation) = column.moments.mean_and_deviation();
            numeric.push(Numeric { position, mean, deviation });
        } else {
            empty.push(name);
        }
    }
    for (names, what) in [
        (empty, "columns with no value in training, left out"),
        (unique, "text columns whose values seldom recur, which --ignore would leave out"),
    ] {
        notes.extend((!names.is_empty()).then(|| format!("{what}: {}", listed(&names))));
    }
    Columns { names: table.names.clone(), header: table.has_header(), label, numeric, text }
}
