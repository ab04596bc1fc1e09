//! The first pass over a training table: what each column holds, and how to turn it into features.

use trainyard::{Error, Result};

use super::args::{DataArgs, Spelling};
use super::columns::{Category, Columns, Numeric};
use super::encoder::{Encoder, Features, Size};
use super::notes::{Tally, listed, quoted, refuse};
use super::table::Table;
use super::words::{Counts, Labels};
use super::{cell, limits};
use crate::data::is_held_out;

/// Sums for a mean and a deviation, taken about the first value so that an offset costs no precision.
#[derive(Default)]
pub struct Moments {
    count: usize,
    origin: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    #[inline]
    pub fn add(&mut self, value: f64) {
        if self.count == 0 {
            self.origin = value;
        }
        let offset = value - self.origin;
        self.count += 1;
        self.sum += offset;
        self.squares += offset * offset;
    }

    /// The deviation of a constant is given as 1, so that it can be divided by.
    pub fn mean_and_deviation(&self) -> (f64, f64) {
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
    let find = |flag, values: &[String]| -> Result<Vec<_>> {
        values.iter().map(|value| table.column(flag, value)).collect()
    };
    let (ignored, as_text) = (find("--ignore", &args.ignore)?, find("--text", &args.text)?);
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
        .map(|position| Seen { position, as_text: as_text.contains(&position), ..Seen::default() })
        .collect();
    if seen.is_empty() {
        return Err(Error::other(
            "it has no column besides the label; if its cells were not told apart, see --delimiter and --format",
        ));
    }

    let what = format!("the label {}", quoted(&names[label]));
    let (missing, spelling) = (&args.dialect.missing, args.spelling.unwrap_or_default());
    let labels = loop {
        let mut labels = Labels::new(what.clone(), as_text.contains(&label), args.spelling);
        table.rows(|row| {
            if cell::is_missing(row.cell(label), missing) {
                return Ok(());
            }
            let trains = args.test.is_some() || !is_held_out(labels.rows);
            labels.add(row.line, row.cell(label), table.decimal)?;
            for column in &mut seen {
                let cell = row.cell(column.position);
                match cell::number(cell, table.decimal) {
                    Some(number) if !column.as_text && !missing.iter().any(|m| m == cell) => {
                        column.numbers += 1;
                        if trains {
                            column.moments.add(number);
                        }
                    }
                    _ if cell::is_missing(cell, missing) => {}
                    _ => add_word(column, (row.line, cell), trains, spelling, names)?,
                }
            }
            Ok(())
        })?;
        // Numbers among words are categories too, and their spellings were not kept: read again.
        let mut again = false;
        for column in &mut seen {
            let as_text = column.is_text(&names[column.position])?;
            if as_text && column.numbers > 0 {
                let name = quoted(&names[column.position]);
                notes.push(format!(
                    "numbers among the words of {name}, read as categories: {}",
                    column.numbers
                ));
                again = true;
            }
            column.as_text = as_text;
        }
        if !again {
            break labels;
        }
        for column in &mut seen {
            *column =
                Seen { position: column.position, as_text: column.as_text, ..Seen::default() };
        }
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
    Ok((Encoder { classes, spelling, missing: missing.clone(), features }, size))
}

fn add_word(
    column: &mut Seen,
    (line, word): (u64, &str),
    trains: bool,
    spelling: Spelling,
    names: &[String],
) -> Result<()> {
    if cell::is_gap(word) {
        column.gaps += 1;
    } else {
        column.words.add(line, word);
    }
    if trains {
        column.categories.add(line, word, spelling);
    }
    if column.categories.len() > limits::CATEGORIES {
        let (name, limit) = (quoted(&names[column.position]), limits::CATEGORIES);
        return refuse(
            line,
            format!(
                "column {name} passes the limit of {limit} categories; leave it out with --ignore {name}"
            ),
        );
    }
    Ok(())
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
            text.push(Category { position, categories });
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
