//! Where each row occurs in the adds that take effect together.

use rustc_hash::FxHashSet;

/// One occurrence of a row: in which of the adds, and at which place in that add's list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mention {
    pub row: usize,
    pub term: usize,
    pub position: usize,
}

#[derive(Default)]
pub(super) struct Mentions(Vec<Mention>);

impl Mentions {
    pub fn add(&mut self, term: usize, rows: &[usize]) {
        let mention = |(position, &row)| Mention { row, term, position };
        self.0.extend(rows.iter().enumerate().map(mention));
    }

    /// Comes after the last `add`, and before any question.
    pub fn sort(&mut self) {
        self.0.sort_unstable();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The distinct rows.
    pub fn rows(&self) -> Vec<usize> {
        self.0.chunk_by(|a, b| a.row == b.row).map(|mentions| mentions[0].row).collect()
    }

    /// In the order in which they are to be summed.
    pub fn of(&self, row: usize) -> &[Mention] {
        let from_row = &self.0[self.0.partition_point(|other| other.row < row)..];
        &from_row[..from_row.iter().take_while(|other| other.row == row).count()]
    }
}

/// A row's mentions, add by add.
pub(super) fn by_term(mentions: &[Mention]) -> impl Iterator<Item = &[Mention]> {
    mentions.chunk_by(|a, b| a.term == b.term)
}

/// How many at the start of a row's mentions are this add's.
pub(super) fn leading(mentions: &[Mention], term: usize) -> usize {
    mentions.partition_point(|mention| mention.term == term)
}

pub(super) fn all_differ(rows: &[usize]) -> bool {
    rows.is_sorted_by(|a, b| a < b) || {
        let mut seen = FxHashSet::with_capacity_and_hasher(rows.len(), Default::default());
        rows.iter().all(|&row| seen.insert(row))
    }
}
