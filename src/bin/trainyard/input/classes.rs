//! The classes of a label: how they are named, and whether a column's values look like classes.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use trainyard::{Error, Result};

use super::args::{DataArgs, Spelling};
use super::categories::{Counts, Lookup};
use super::limits;
use super::missing::Missing;
use super::notes::{Tally, listed, quoted, refuse};
use super::number::{self, Decimal};

/// The classes of a label.
#[derive(Default, Serialize, Deserialize)]
pub struct Classes {
    pub names: Vec<String>,
    /// Whether labels such as `1`, `+1` and `1.0` are different classes.
    pub as_text: bool,
}

impl Classes {
    /// The name of a label's class. Codes with leading zeros, or too long to be exact, stay as they
    /// are.
    pub fn name<'a>(&self, label: &'a str, decimal: Decimal) -> Cow<'a, str> {
        let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        if self.as_text || digits(label.strip_prefix('-').unwrap_or(label)) {
            return label.into();
        }
        // Adding zero turns -0 into 0.
        number::parse_as(label, decimal)
            .map_or(label.into(), |number| (number + 0.0).to_string().into())
    }

    /// Fails on a label that training never saw.
    pub fn unknown<T>(&self, line: u64, label: &str) -> Result<T> {
        let cause = match Lookup::new(&self.names, Spelling::Loose).get(label) {
            Some(like) => format!(
                "training has {}. Mend the file, or let case and a final full stop pass with --spelling loose",
                quoted(&self.names[like as usize])
            ),
            None => format!("its classes are {}", listed(&self.names)),
        };
        refuse(line, format!("training never saw the class {}; {cause}", quoted(label)))
    }
}

/// Collects the classes from the labels of a training file.
#[derive(Default)]
pub struct LabelSurvey {
    classes: Classes,
    counts: Counts,
    spelling: Option<Spelling>,
    missing: Missing,
    /// Labels such as `NA`, which mean "no value" unless they are the name of a class.
    markers: Counts,
    /// The label's name in messages.
    description: String,
    pub rows: usize,
    last_class: String,
    /// The number of stretches of rows that share a class.
    runs: usize,
}

impl LabelSurvey {
    pub fn new(description: String, as_text: bool, args: &DataArgs) -> Self {
        let classes = Classes { names: Vec::new(), as_text };
        let spelling = args.spelling;
        Self { classes, spelling, missing: args.missing(), description, ..Self::default() }
    }

    /// Counts a row's label. Returns the row's number among those that have one, or else None.
    pub fn add(&mut self, line: u64, label: &str, decimal: Decimal) -> Result<Option<usize>> {
        if self.missing.is_missing(label) {
            if !label.is_empty() && !self.missing.added.iter().any(|cell| cell == label) {
                self.markers.add(line, label, Spelling::Exact);
            }
            return Ok(None);
        }
        self.rows += 1;
        let name = self.classes.name(label, decimal);
        if name != self.last_class {
            self.runs += 1;
            name.as_ref().clone_into(&mut self.last_class);
        }
        self.counts.add(line, &name, self.spelling.unwrap_or_default());
        if self.counts.len() > limits::CLASSES {
            let (what, limit) = (&self.description, limits::CLASSES);
            return refuse(line, format!("{what} passes the limit of {limit} classes; {ADVICE}"));
        }
        Ok(Some(self.rows - 1))
    }

    /// Whether the rows of each class stand together.
    pub fn is_sorted(&self) -> bool {
        self.runs > 1 && self.runs == self.counts.len()
    }

    /// Fails on a label such as `NA` that could be a class. Among numbers it cannot. Among words it
    /// can if it is a code like others, such as `EU`, or if it is not much rarer than they are.
    fn check_markers(&self) -> Result<()> {
        let classes = self.counts.sorted();
        let is_numeric = |class: &&Tally| number::is_number(&class.text);
        if classes.len() > 1 && !self.classes.as_text && classes.iter().all(is_numeric) {
            return Ok(());
        }
        let shape =
            |word: &str| (word.len(), word.chars().filter(char::is_ascii_uppercase).count());
        for Tally { count, line, text } in self.markers.sorted() {
            let is_like = |class: &&Tally| {
                10 * count >= class.count
                    || (shape(&class.text) == shape(text) && shape(text).1 > 1)
            };
            if classes.iter().any(is_like) {
                let what = &self.description;
                let text = quoted(text);
                return refuse(
                    *line,
                    format!(
                        "{what} is {text}, which could be a class or mean \"no value\" (rows that have it: {count}); keep the rows with --not-missing {text}, or leave them out with --missing {text}"
                    ),
                );
            }
        }
        Ok(())
    }

    /// The classes, numbers first and by size. Fails unless they look like classes.
    pub fn finish(self, notes: &mut Vec<String>) -> Result<Classes> {
        self.check_markers()?;
        let Self { mut classes, counts, spelling, description: what, rows, .. } = self;
        let value =
            |class: &Tally| number::parse_as(&class.text, Decimal::Point).unwrap_or(f64::INFINITY);
        let mut sorted = counts.sorted();
        sorted.sort_by(|a, b| value(a).total_cmp(&value(b)));
        classes.names = sorted.iter().map(|class| class.text.clone()).collect();
        let (count, names) = (sorted.len(), listed(&classes.names));
        if count == 0 {
            return Err(Error::other(format!("no row has a value for {what}")));
        } else if count == 1 || (count > 20 && 2 * count > rows) {
            let values = if count == 1 {
                "only one value, besides any that mean \"no value\" (see --not-missing),".to_owned()
            } else {
                format!("{count} different values")
            };
            return Err(Error::other(format!(
                "{what} has {values} in {rows} rows ({names}); {ADVICE}"
            )));
        }
        if let (None, Some((rare, common))) = (spelling, counts.lookalikes()) {
            return refuse(
                rare.line,
                format!(
                    "{what} is {} here and {} on line {}; say that they are one class with --spelling loose, or two with --spelling exact",
                    quoted(&rare.text),
                    quoted(&common.text),
                    common.line
                ),
            );
        }
        let words = &sorted[sorted.partition_point(|class| value(class).is_finite())..];
        let strays: usize = words.iter().map(|class| class.count).sum();
        if let Some(word) = words.first()
            && !classes.as_text
            && count - words.len() >= 2
            && strays <= (rows / 100).max(1)
        {
            return refuse(
                word.line,
                format!(
                    "{what} is {} here, among numbers; mend it, list it with --missing, or make it a class with --text",
                    quoted(&word.text)
                ),
            );
        }
        let mut single = Tally::default();
        sorted
            .iter()
            .filter(|class| class.count == 1)
            .for_each(|class| single.add(class.line, &class.text));
        notes.extend(single.note("classes with a single row"));
        Ok(classes)
    }
}

const ADVICE: &str =
    "a classifier needs a few values that recur (in a table, --label chooses the column)";
