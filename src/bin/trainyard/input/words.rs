//! The different values of a label or a text column, and when two spellings are the same value.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use trainyard::{Error, Result};
use unicode_normalization::UnicodeNormalization;

use super::args::{Decimal, Spelling};
use super::notes::{Tally, listed, quoted, refuse};
use super::{Map, cell, limits};

/// Evens out what the eye cannot tell apart, such as two encodings of an accent or of a space.
pub fn normal(word: &str) -> Cow<'_, str> {
    if word.is_ascii() { word.into() } else { word.nfkc().collect::<String>().into() }
}

fn key(word: &str, spelling: Spelling) -> Cow<'_, str> {
    match (spelling, word) {
        // A spreadsheet changes the case of these when it saves them.
        (_, "TRUE" | "True") => "true".into(),
        (_, "FALSE" | "False") => "false".into(),
        (Spelling::Exact, _) => normal(word),
        (Spelling::Loose, _) => {
            normal(word.strip_suffix('.').unwrap_or(word)).to_lowercase().into()
        }
    }
}

/// Counts each different word, and keeps its first spelling.
#[derive(Default)]
pub struct Counts {
    words: Map<String, Tally>,
}

impl Counts {
    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Says whether the word is new.
    pub fn add(&mut self, line: u64, word: &str, spelling: Spelling) -> bool {
        let key = key(word, spelling);
        if let Some(tally) = self.words.get_mut(&*key) {
            tally.count += 1;
            return false;
        }
        self.words.entry(key.into_owned()).or_default().add(line, word);
        true
    }

    /// The words, in an order that does not depend on the order of the rows.
    pub fn sorted(&self) -> Vec<&Tally> {
        let mut words: Vec<_> = self.words.iter().collect();
        words.sort_unstable_by_key(|&(key, _)| key);
        words.into_iter().map(|(_, tally)| tally).collect()
    }

    /// Two words that differ only in letter case or a final full stop, the rarer one first.
    pub fn lookalikes(&self) -> Option<(&Tally, &Tally)> {
        let mut seen = Map::default();
        self.sorted().into_iter().find_map(|word| {
            let other = seen.insert(key(&word.text, Spelling::Loose), word)?;
            Some(if word.count <= other.count { (word, other) } else { (other, word) })
        })
    }
}

/// Finds a word's place in a list.
pub struct Places(Map<String, u32>, Spelling);

impl Places {
    pub fn new(words: &[String], spelling: Spelling) -> Self {
        Self(words.iter().map(|word| key(word, spelling).into_owned()).zip(0..).collect(), spelling)
    }

    pub fn get(&self, word: &str) -> Option<u32> {
        self.0.get(&*key(word, self.1)).copied()
    }
}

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
    pub fn name<'a>(&self, label: &'a str, decimal: Option<Decimal>) -> Cow<'a, str> {
        let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        if self.as_text || digits(label.strip_prefix('-').unwrap_or(label)) {
            return label.into();
        }
        // Adding zero turns -0 into 0.
        cell::number(label, decimal)
            .map_or(label.into(), |number| (number + 0.0).to_string().into())
    }

    /// Fails on a label that training never saw.
    pub fn unknown<T>(&self, line: u64, label: &str) -> Result<T> {
        let cause = match Places::new(&self.names, Spelling::Loose).get(label) {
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
pub struct Labels {
    classes: Classes,
    counts: Counts,
    spelling: Option<Spelling>,
    /// The label's name in messages.
    what: String,
    pub rows: usize,
}

impl Labels {
    pub fn new(what: String, as_text: bool, spelling: Option<Spelling>) -> Self {
        let classes = Classes { names: Vec::new(), as_text };
        Self { classes, counts: Counts::default(), spelling, what, rows: 0 }
    }

    pub fn add(&mut self, line: u64, label: &str, decimal: Option<Decimal>) -> Result<()> {
        self.rows += 1;
        let name = self.classes.name(label, decimal);
        self.counts.add(line, &name, self.spelling.unwrap_or_default());
        if self.counts.len() > limits::CLASSES {
            let (what, limit) = (&self.what, limits::CLASSES);
            return refuse(line, format!("{what} passes the limit of {limit} classes; {ADVICE}"));
        }
        Ok(())
    }

    /// The classes, numbers first and by size. Fails unless they look like classes.
    pub fn finish(self, notes: &mut Vec<String>) -> Result<Classes> {
        let Self { mut classes, counts, spelling, what, rows } = self;
        let value = |class: &Tally| cell::number(&class.text, None).unwrap_or(f64::INFINITY);
        let mut sorted = counts.sorted();
        sorted.sort_by(|a, b| value(a).total_cmp(&value(b)));
        classes.names = sorted.iter().map(|class| class.text.clone()).collect();
        let (count, names) = (sorted.len(), listed(&classes.names));
        if count == 0 {
            return Err(Error::other(format!("no row has a value for {what}")));
        } else if count == 1 || (count > 20 && 2 * count > rows) {
            let values = if count == 1 {
                "only one value".to_owned()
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
        let mut lone = Tally::default();
        sorted
            .iter()
            .filter(|class| class.count == 1)
            .for_each(|class| lone.add(class.line, &class.text));
        notes.extend(lone.note("classes with a single row"));
        Ok(classes)
    }
}

const ADVICE: &str =
    "a classifier needs a few values that recur (in a table, --label chooses the column)";
