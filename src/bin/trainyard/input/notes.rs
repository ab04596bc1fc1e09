//! Wording for messages, and counts of what a reader left out or filled in.

use trainyard::{Error, Result};

/// Fails with a message about one line of a file.
pub fn refuse<T>(line: u64, cause: impl std::fmt::Display) -> Result<T> {
    Err(Error::other(format!("line {line}: {cause}")))
}

/// A user's text in quotes, cut short, with its control characters made visible.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The first few of `names`, quoted.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 10;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| quoted(name.as_ref())).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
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
            (self.line, self.text) = (line, text.to_owned());
        }
        self.count += 1;
    }

    /// Takes in another count of the same thing.
    pub fn merge(&mut self, other: &Self) {
        if other.count > 0 && (self.count == 0 || other.line < self.line) {
            (self.line, self.text) = (other.line, other.text.clone());
        }
        self.count += other.count;
    }

    /// A note on it, if it happened at all.
    pub fn note(&self, what: &str) -> Option<String> {
        let Self { count, line, text } = self;
        let example = if text.is_empty() { String::new() } else { format!(": {}", quoted(text)) };
        (*count > 0).then(|| format!("{what}: {count} (first on line {line}{example})"))
    }
}
