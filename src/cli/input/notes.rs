//! Wording for messages, and notes on what a reader left out or filled in.

use std::fmt;

use itertools::Itertools;

/// A user's text in quotes, cut short, with its control characters made visible.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The first few of `names`, quoted.
pub fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(10).map(|name| quoted(name.as_ref())).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// How often something happened, and where first.
#[derive(Clone, Default)]
pub struct Tally {
    pub count: usize,
    pub line: u64,
    pub text: String,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, line: u64, text: &str) {
        if self.count == 0 {
            self.line = line;
            self.text = text.to_owned();
        }
        self.count += 1;
    }

    /// Takes in another count of the same thing.
    pub fn merge(&mut self, other: &Self) {
        let count = self.count + other.count;
        if other.count > 0 && (self.count == 0 || other.line < self.line) {
            self.clone_from(other);
        }
        self.count = count;
    }
}

/// Shows the first case, as in `line 4: "NA"`.
impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.text.as_str() {
            "" => write!(out, "line {}", self.line),
            text => write!(out, "line {}: {}", self.line, quoted(text)),
        }
    }
}

/// What the user is told about a file. A plain statement has an empty tally.
#[derive(Default)]
pub struct Notes {
    notes: Vec<(String, Tally)>,
    /// The flags that undo what was decided unasked about the features and the split.
    pub undoing_flags: Vec<String>,
}

impl Notes {
    pub fn say(&mut self, statement: impl Into<String>) {
        self.notes.push((statement.into(), Tally::default()));
    }

    /// Says `what` of `names`, unless there are none.
    pub fn list(&mut self, what: &str, names: impl IntoIterator<Item = impl AsRef<str>>) {
        let names = listed(names);
        if !names.is_empty() {
            self.say(format!("{what}: {names}"));
        }
    }

    /// The count of the cases of `what`, to add to.
    pub fn tally(&mut self, what: &str) -> &mut Tally {
        let place = self.notes.iter().position(|(known, _)| known == what);
        let place = place.unwrap_or(self.notes.len());
        if place == self.notes.len() {
            self.say(what);
        }
        &mut self.notes[place].1
    }

    pub fn append(&mut self, other: Self) {
        self.notes.extend(other.notes);
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.notes.iter().map(|(what, tally)| match tally.count {
            0 => what.clone(),
            count => format!("{what}: {count} (first on {tally})"),
        })
    }
}
