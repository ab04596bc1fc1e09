//! The classes of a label: how they are named, and whether a column's values look like classes.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::args::{DataArgs, Spelling};
use super::categories::WordCounts;
use super::limits::CLASSES;
use super::missing::Missing;
use super::notes::{Notes, Tally, listed, quoted};
use super::number::{self, Decimal, Marks, Numeral};
use super::split::is_held_out;

const ADVICE: &str =
    "a classifier needs a few values that recur (in a table, --label chooses the column)";

/// The classes of a label.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Classes {
    pub names: Vec<String>,
    /// Whether labels such as `1`, `+1` and `1.0` are different classes.
    pub as_text: bool,
}

impl Classes {
    /// The name of a label's class. Codes with leading zeros, or too long to be exact, stay as they
    /// are.
    pub fn name<'a>(&self, label: &'a str, decimal: Decimal) -> Cow<'a, str> {
        let unsigned = label.strip_prefix('-').unwrap_or(label);
        if self.as_text || unsigned.bytes().all(|byte| byte.is_ascii_digit()) {
            return label.into();
        }
        // Adding zero turns -0 into 0.
        number::parse_as(label, decimal)
            .map_or(label.into(), |number| (number + 0.0).to_string().into())
    }
}

/// Collects the classes from the labels of a training file.
#[derive(Clone, Default)]
pub struct LabelSurvey {
    pub classes: Classes,
    counts: WordCounts,
    spelling: Option<Spelling>,
    missing: Missing,
    /// Labels such as `NA`, which mean "no value" unless they are the name of a class.
    markers: WordCounts,
    /// The label's name in messages.
    pub what: String,
    pub marks: Marks,
    split: Vec<bool>,
    pub rows: usize,
    last_class: String,
    /// The number of stretches of rows that share a class.
    runs: usize,
}

impl LabelSurvey {
    pub fn new(args: &DataArgs, split: Vec<bool>) -> Self {
        let what = "the label".to_owned();
        Self { spelling: args.spelling, missing: args.missing(), what, split, ..Self::default() }
    }

    /// Counts a row's label. Returns whether the row is trained on, or None if it has no label.
    pub fn add(&mut self, line: u64, label: &str, decimal: Decimal) -> Result<Option<bool>> {
        if self.missing.is_missing(label) {
            if !label.is_empty() && !self.missing.added.iter().any(|cell| cell == label) {
                self.markers.add(line, label, Spelling::Exact);
            }
            return Ok(None);
        }
        self.rows += 1;
        if let Some(number) = Numeral::parse(label).filter(|_| !self.classes.as_text) {
            self.marks.add(line, label, number);
        }
        let name = self.classes.name(label, decimal);
        if name != self.last_class {
            self.runs += 1;
            name.as_ref().clone_into(&mut self.last_class);
        }
        self.counts.add(line, &name, self.spelling.unwrap_or_default());
        if self.counts.len() > CLASSES {
            bail!("line {line}: {} passes the limit of {CLASSES} classes; {ADVICE}", self.what);
        }
        Ok(Some(!is_held_out(&self.split, self.rows - 1)))
    }

    /// Whether the rows of each class stand together.
    pub fn is_sorted(&self) -> bool {
        self.runs > 1 && self.runs == self.counts.len()
    }

    /// The classes, numbers first and by size. Fails unless they look like classes.
    pub fn finish(self, notes: &mut Notes) -> Result<Classes> {
        let Self { classes: Classes { as_text, .. }, counts, markers, what, rows, .. } = self;
        let value = |class: &Tally| number::parse_as(&class.text, Decimal::Point);
        let place = |class| value(class).unwrap_or(f64::MAX);
        let mut sorted = counts.sorted();
        sorted.sort_by(|a, b| place(a).total_cmp(&place(b)));
        let words = &sorted[sorted.partition_point(|class| value(class).is_some())..];
        let is_numeric = !as_text && sorted.len() - words.len() >= 2;

        let are_numbers = sorted.iter().all(|class| number::is_number(&class.text));
        let doubtful = markers.sorted().into_iter().find(|marker| could_be_class(marker, &sorted));
        if let Some(marker) = doubtful.filter(|_| as_text || sorted.len() < 2 || !are_numbers) {
            let Tally { count, line, .. } = marker;
            let text = quoted(&marker.text);
            bail!(
                "line {line}: {what} is {text}, which could be a class or mean \"no value\" (rows that have it: {count}); keep the rows with --not-missing {text}, or leave them out with --missing {text}"
            );
        }
        let names: Vec<_> = sorted.iter().map(|class| class.text.clone()).collect();
        let shown = listed(&names);
        let count = names.len();
        ensure!(count > 0, "no row has a value for {what}");
        if count == 1 {
            bail!(
                "{what} has only one value, besides any that mean \"no value\" (see --not-missing), in {rows} rows ({shown}); {ADVICE}"
            );
        } else if count > 20 && 2 * count > rows {
            bail!("{what} has {count} different values in {rows} rows ({shown}); {ADVICE}");
        }
        if let (None, Some((rare, common))) = (self.spelling, counts.lookalikes()) {
            bail!(
                "{rare} is much like {common} in {what}; say that they are one class with --spelling loose, or two with --spelling exact"
            );
        }
        let strays: usize = words.iter().map(|class| class.count).sum();
        if is_numeric && (1..=(rows / 100).max(1)).contains(&strays) {
            let fix = "mend it, list it with --missing, or make it a class with --text";
            bail!("{} stands among numbers in {what}; {fix}", words[0]);
        }
        let sum: f64 =
            sorted.iter().filter_map(|class| Some(value(class)? * class.count as f64)).sum();
        for class in sorted.iter().filter(|class| class.count == 1) {
            // As a row of data, the totals would swamp the deviation of every column.
            let is_sum = rows > 20 && value(class).is_some_and(|value| 2.0 * value == sum);
            let is_last = class.text == self.last_class && sorted.len() > 2;
            let is_totals = is_last && (is_sum || class.text.eq_ignore_ascii_case("total"));
            if is_totals && !self.missing.removed.contains(&class.text) {
                let keep = format!("keep it as a class with --not-missing={}", quoted(&class.text));
                bail!(
                    "{class} in {what} seems to belong to a row of totals; remove that row, or {keep}"
                );
            }
            notes.tally("classes with a single row").merge(class);
        }
        Ok(Classes { names, as_text })
    }
}

/// Whether a label such as `NA` is a code like another class, such as `EU`, or is not much rarer
/// than one.
fn could_be_class(marker: &Tally, classes: &[&Tally]) -> bool {
    let shape = |word: &str| (word.len(), word.chars().filter(char::is_ascii_uppercase).count());
    let is_like = |class: &str| shape(class) == shape(&marker.text) && shape(class).1 > 1;
    classes.iter().any(|class| 10 * marker.count >= class.count || is_like(&class.text))
}
