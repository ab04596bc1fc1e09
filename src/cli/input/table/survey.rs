//! The first pass over a training table: what each column holds, and how to turn it into features.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::Sheet;
use crate::cli::input::categories::WordCounts;
use crate::cli::input::encoder::{Columns, Features, NumericColumn, Survey, TextColumn};
use crate::cli::input::limits::{CATEGORIES, FEATURES};
use crate::cli::input::notes::{Tally, quoted};
use crate::cli::input::number::{self, Decimal, Marks};
use crate::cli::input::numbering::Numbering;

/// Sums for a mean and a deviation, taken about the first value so that an offset costs no
/// precision.
#[derive(Default)]
struct CentredSums {
    count: f64,
    origin: f64,
    sum: f64,
    squares: f64,
}

impl CentredSums {
    #[inline]
    fn add(&mut self, value: f64) {
        if self.count == 0.0 {
            self.origin = value;
        }
        let offset = value - self.origin;
        self.count += 1.0;
        self.sum += offset;
        self.squares += offset * offset;
    }

    /// How to standardise the column at `position`, or None if it has no values. The deviation of a
    /// constant is given as 1, so that it can be divided by.
    fn feature(&self, position: usize) -> Option<NumericColumn> {
        let offset = self.sum / self.count;
        let variance = self.squares / self.count - offset * offset;
        let deviation = if variance > 0.0 { variance.sqrt() } else { 1.0 };
        let mean = self.origin + offset;
        (self.count > 0.0).then_some(NumericColumn { position, mean, deviation })
    }
}

/// `spread` and `categories` cover the training rows, and the other fields all labelled rows.
#[derive(Default)]
struct ColumnStats {
    position: usize,
    /// Whether the column is known to be text, so that its numbers count as words.
    as_text: bool,
    numbers: usize,
    marks: Marks,
    numbering: Numbering,
    spread: CentredSums,
    /// Whether there are cells such as `-`, which are missing among numbers but categories among
    /// words.
    has_placeholders: bool,
    words: Tally,
    categories: WordCounts,
}

impl ColumnStats {
    fn new(position: usize, as_text: bool) -> Self {
        Self { position, as_text, ..Self::default() }
    }

    /// Whether the column is text. Fails if it is more like numbers with some bad cells.
    fn is_text(&self, name: &str) -> Result<bool> {
        let Tally { count, line, text } = &self.words;
        if self.as_text || *count == 0 {
            return Ok(self.as_text || (self.numbers == 0 && self.has_placeholders));
        } else if self.numbers < *count && !self.holds_amounts() {
            return Ok(true);
        }
        let name = quoted(name);
        let word = quoted(text);
        let all = count + self.numbers;
        bail!(
            "line {line}: column {name} seems to hold numbers, but {word} is not one (cells that are not: {count} of {all}); mend it, list it with --missing, read the column as categories with --text {name}, or leave it out with --ignore {name}"
        )
    }

    /// Whether there are many different words, and nearly all are a number with the same unit.
    fn holds_amounts(&self) -> bool {
        let words = self.categories.sorted();
        let units = words.iter().filter_map(|word| number::unit(&word.text)).counts();
        words.len() > 12 && units.values().any(|count| 10 * count >= 9 * words.len())
    }
}

/// Learns the features from `sheet`, and adds its labels and its decimal mark to `survey`.
pub fn survey(sheet: &Sheet, survey: &mut Survey) -> Result<Features> {
    let Survey { args, labels, notes, .. } = survey;
    let names = &sheet.names;
    let kept = sheet.columns("--keep", &args.keep)?;
    let ignored = sheet.columns("--ignore", &args.ignore)?;
    let as_text = sheet.columns("--text", &args.text)?;
    let label = match &args.label {
        Some(value) => sheet.column("--label", value)?,
        None => (0..names.len()).rfind(|column| !ignored.contains(column)).unwrap_or(0),
    };
    ensure!(!ignored.contains(&label), "--ignore leaves out the label, {}", quoted(&names[label]));
    notes.list("columns left out by --ignore", ignored.iter().map(|&column| &names[column]));
    let row_names =
        sheet.has_row_names && label != 0 && !as_text.contains(&0) && !kept.contains(&0);
    if row_names {
        notes.say("the first column has no name, and is left out as the names of the rows");
    }
    let mut stats: Vec<_> = (usize::from(row_names)..names.len())
        .filter(|column| *column != label && !ignored.contains(column))
        .map(|position| ColumnStats::new(position, as_text.contains(&position)))
        .collect();
    ensure!(
        !stats.is_empty(),
        "it has no column besides the label; if its cells were not told apart, see --delimiter and --format"
    );

    labels.what = format!("the label {}", quoted(&names[label]));
    labels.classes.as_text = as_text.contains(&label);
    let no_labels = labels.clone();
    let given = args.dialect.decimal;
    scan(sheet, label, &mut stats, survey)?;
    let mut marks = Marks::default();
    for column in &mut stats {
        let name = &names[column.position];
        column.as_text = column.is_text(name)?;
        if !column.as_text {
            marks.merge(&column.marks);
        } else if column.numbers > 0 {
            let what = format!("numbers among the words of {}, read as categories", quoted(name));
            survey.notes.say(format!("{what}: {}", column.numbers));
        }
    }
    // Labels may be codes such as `1,7`, so they choose the mark only where no feature has one.
    let of_labels = &survey.labels.marks;
    let deciding = if marks.is_empty() && given.is_none() { of_labels } else { &marks };
    survey.decimal = deciding.choose(given, None, sheet.delimiter, &mut survey.notes)?;
    let is_overturned = given.is_none() && survey.decimal == Some(Decimal::Comma);
    let is_misread = is_overturned && (marks.has_ambiguous() || !of_labels.is_empty());
    // The first scan kept only the values of numbers, so another mark or their spelling takes a
    // second.
    if is_misread || stats.iter().any(|column| column.as_text && column.numbers > 0) {
        for column in &mut stats {
            *column = ColumnStats::new(column.position, column.as_text);
        }
        survey.labels = no_labels;
        scan(sheet, label, &mut stats, survey)?;
    }

    let mut columns =
        Columns { names: names.clone(), header: sheet.has_header, label, ..Columns::default() };
    let mut empty = Vec::new();
    let mut unique = Vec::new();
    for column in &stats {
        let position = column.position;
        let name = &names[position];
        if column.as_text && column.categories.len() > 0 {
            if let Some((rare, common)) = column.categories.lookalikes() {
                let name = quoted(name);
                survey.notes.say(format!("{rare} and {common} are two categories of {name}; --spelling loose makes them one"));
            }
            let categories: Vec<_> =
                column.categories.sorted().iter().map(|word| word.text.clone()).collect();
            if categories.len() > 20 && 2 * categories.len() > column.words.count {
                unique.push(name);
            }
            columns.text.push(TextColumn { position, categories });
        } else if kept.contains(&position) || !numbers_the_rows(column, name, survey)? {
            match column.spread.feature(position) {
                Some(feature) => columns.numeric.push(feature),
                None => empty.push(name),
            }
        }
    }
    let notes = &mut survey.notes;
    notes.list("columns with no value in training, left out", empty);
    notes.list("text columns whose values seldom recur, which --ignore would leave out", unique);
    Ok(Features::Table(columns))
}

/// Goes through the rows once, and adds their cells to `stats` and those of `label` to `survey`.
fn scan(sheet: &Sheet, label: usize, stats: &mut [ColumnStats], survey: &mut Survey) -> Result<()> {
    let Survey { args, labels, decimal, .. } = survey;
    let decimal = decimal.unwrap_or_default();
    let missing = args.missing();
    let spelling = args.spelling.unwrap_or_default();
    let mut all_categories = 0;
    sheet.each_row(|row| {
        let line = row.line;
        let Some(trains) = labels.add(line, row.cell(label), decimal)? else { return Ok(()) };
        for column in &mut *stats {
            let cell = row.cell(column.position);
            if !column.as_text && let Some(number) = missing.number(cell) {
                let value = number.value(decimal);
                column.numbers += 1;
                column.marks.add(line, cell, number);
                column.numbering.add(value);
                if trains {
                    column.spread.add(value);
                }
            } else if !missing.is_missing(cell) {
                if missing.is_missing_number(cell) {
                    column.has_placeholders = true;
                } else {
                    column.words.add(line, cell);
                }
                all_categories += usize::from(trains && column.categories.add(line, cell, spelling));
                // Each category takes far more memory than its cell, so this cannot wait.
                if column.categories.len() > CATEGORIES || all_categories > FEATURES {
                    let name = quoted(&sheet.names[column.position]);
                    bail!("line {line}: column {name} passes the limit of {CATEGORIES} categories, or of {FEATURES} features in all; leave it out with --ignore {name}");
                }
            }
        }
        Ok(())
    })?;
    Ok(())
}

/// Whether a column is left out because it numbers the rows. Fails if that is unclear and matters.
fn numbers_the_rows(column: &ColumnStats, name: &str, survey: &mut Survey) -> Result<bool> {
    let Survey { labels, notes, .. } = survey;
    let what = format!("column {}", quoted(name));
    // The flag is for pasting into a shell, which leaves a number as it is.
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let value = if is_plain { name.to_owned() } else { (column.position + 1).to_string() };
    if column.numbering.leaves_out(labels.rows, &what, &value, notes) {
        return Ok(true);
    } else if column.numbering.is_ordered(labels.rows) {
        let doubt = format!("{what} only rises or only falls, so it may number the rows");
        if labels.is_sorted() {
            bail!(
                "{doubt}, and would give the class away since they are sorted by class; leave it out with --ignore {value}, or train on it with --keep {value}"
            );
        }
        notes.say(format!("{doubt}; --ignore {value} leaves it out"));
    }
    Ok(false)
}
