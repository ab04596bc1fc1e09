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
    /// `terms` has the rows that each add names.
    pub fn new<'a>(terms: impl Iterator<Item = &'a [usize]>) -> Mentions {
        let mut all = Vec::new();
        for (term, rows) in terms.enumerate() {
            let mention = |(position, &row)| Mention { row, term, position };
            all.extend(rows.iter().enumerate().map(mention));
        }
        all.sort_unstable();
        Mentions(all)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The distinct rows.
    pub fn rows(&self) -> Vec<usize> {
        self.0.chunk_by(|a, b| a.row == b.row).map(|mentions| mentions[0].row).collect()
    }

    /// The mentions of one row, in the order in which they are to be summed.
    pub fn of(&self, row: usize) -> &[Mention] {
        let from_row = &self.0[self.0.partition_point(|other| other.row < row)..];
        &from_row[..from_row.iter().take_while(|other| other.row == row).count()]
    }
}

pub(super) fn all_differ(rows: &[usize]) -> bool {
    rows.is_sorted_by(|a, b| a < b) || {
        let mut seen = FxHashSet::with_capacity_and_hasher(rows.len(), Default::default());
        rows.iter().all(|&row| seen.insert(row))
    }
}
