//! The different values of a label or a text column, and when two spellings are the same value.

use std::borrow::Cow;
use std::collections::HashMap;

use itertools::Itertools;
use unicode_normalization::UnicodeNormalization;

use super::args::Spelling;
use super::notes::Tally;

/// Every text cell is looked up in one of these, so the hash is a quick one. It is seeded at
/// random, since files choose the keys.
type WordMap<V> = HashMap<String, V, foldhash::fast::RandomState>;

/// Evens out what the eye cannot tell apart, such as two encodings of an accent or of a space.
pub fn normalized(word: &str) -> Cow<'_, str> {
    if word.is_ascii() { word.into() } else { word.nfkc().collect::<String>().into() }
}

/// The form in which words are compared.
fn key(word: &str, spelling: Spelling) -> Cow<'_, str> {
    match (spelling, word) {
        // A spreadsheet changes the case of these when it saves them.
        (_, "TRUE" | "True") => "true".into(),
        (_, "FALSE" | "False") => "false".into(),
        (Spelling::Exact, _) => normalized(word),
        (Spelling::Loose, _) => {
            normalized(word.strip_suffix('.').unwrap_or(word)).to_lowercase().into()
        }
    }
}

/// Counts each different word, and keeps its first spelling.
#[derive(Clone, Default)]
pub struct WordCounts(WordMap<Tally>);

impl WordCounts {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Counts a word, and returns whether it is new.
    pub fn add(&mut self, line: u64, word: &str, spelling: Spelling) -> bool {
        let key = key(word, spelling);
        if let Some(tally) = self.0.get_mut(&*key) {
            tally.count += 1;
            return false;
        }
        self.0.entry(key.into_owned()).or_default().add(line, word);
        true
    }

    /// The words, in an order that does not depend on the order of the rows.
    pub fn sorted(&self) -> Vec<&Tally> {
        self.0.iter().sorted_unstable_by_key(|&(key, _)| key).map(|(_, tally)| tally).collect()
    }

    /// Two words that differ only in letter case or a final full stop, the rarer one first.
    pub fn lookalikes(&self) -> Option<(&Tally, &Tally)> {
        let mut seen = HashMap::new();
        self.sorted().into_iter().find_map(|word| {
            let other = seen.insert(key(&word.text, Spelling::Loose), word)?;
            Some(if word.count <= other.count { (word, other) } else { (other, word) })
        })
    }
}

/// Finds a word's position in a list.
pub struct Lookup(WordMap<u32>, Spelling);

impl Lookup {
    pub fn new(words: &[String], spelling: Spelling) -> Self {
        Self(words.iter().map(|word| key(word, spelling).into_owned()).zip(0..).collect(), spelling)
    }

    pub fn get(&self, word: &str) -> Option<u32> {
        self.0.get(&*key(word, self.1)).copied()
    }
}
