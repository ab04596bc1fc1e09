//! The sum of the adds that take effect together, worked out a block at a time.
//!
//! The order is fixed: within an add, the occurrences of a row as they were given; then the adds.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::Zeroable;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::kernels::parallel::BLOCK;
use crate::kernels::vector::combine;
use crate::number::{Arithmetic, Number};
use crate::protocol::Delta;

/// A part of the sum.
pub(super) enum SumPart<'a, E: Number> {
    /// There was only one term.
    Plain(&'a [E]),
    Summed(&'a [E::Wide]),
}

pub(super) struct Sum<'a, E: Number> {
    first_row: usize,
    width: usize,
    terms: SmallVec<[Term<'a, E>; 1]>,
    /// The distinct rows that are named, unless some add covers all of them.
    rows: Option<Cow<'a, [usize]>>,
    /// This is empty for a single add without repeats, which needs no sum.
    mentions: Mentions,
}

enum Term<'a, E> {
    Whole(&'a [E]),
    Rows(&'a [usize], &'a [E]),
    EveryRow(&'a [E]),
    EveryColumn(&'a [E]),
}

impl<'a, E> Term<'a, E> {
    /// The rows that the add names, or `None` if it covers all rows.
    fn rows(&self) -> Option<&'a [usize]> {
        if let Term::Rows(rows, _) = self { Some(rows) } else { None }
    }
}

impl<'a, E: Number> Sum<'a, E> {
    /// Returns `None` if the deltas name no row.
    pub fn new(deltas: &[&'a Delta], first_row: usize, width: usize) -> Option<Self> {
        let mut terms = SmallVec::<[Term<E>; 1]>::new();
        for delta in deltas {
            terms.push(match delta {
                Delta::Nothing => continue,
                Delta::Whole(data) => Term::Whole(data.cells()),
                Delta::Rows(rows, data) => Term::Rows(rows, data.cells()),
                Delta::EveryRow(data) => Term::EveryRow(data.cells()),
                Delta::EveryColumn(data) => Term::EveryColumn(data.cells()),
            });
        }
        let mut mentions = Mentions::default();
        let rows = match terms[..] {
            [] => return None,
            [Term::Rows(rows, _)] if all_differ(rows) => Some(rows.into()),
            _ => {
                mentions = Mentions::new(terms.iter().map(|term| term.rows().unwrap_or_default()));
                terms.iter().all(|term| term.rows().is_some()).then(|| mentions.rows().into())
            }
        };
        Some(Sum { first_row, width, terms, rows, mentions })
    }

    /// The rows that change, unless all do.
    pub fn sparse_rows(&self) -> Option<&[usize]> {
        self.rows.as_deref()
    }

    /// The sum for the row at `index` in `sparse_rows`.
    pub fn sparse_row<'s>(&'s self, index: usize, scratch: &'s mut Vec<E::Wide>) -> SumPart<'s, E> {
        if self.mentions.is_empty() {
            return SumPart::Plain(self.mentioned(Mention { row: 0, term: 0, position: index }));
        }
        let row = self.rows.as_ref().expect("the sum is sparse")[index];
        let mut total = RunningSum::new(scratch, self.width);
        for of_one_add in self.mentions.of(row).chunk_by(|a, b| a.term == b.term) {
            self.add_mentions(&mut total, of_one_add, 0..self.width);
        }
        SumPart::Summed(total.sum)
    }

    /// Gives `visit` the sum for `cells` of the shard, in blocks, each with its place in `cells`.
    pub fn for_each_block(
        &self,
        cells: Range<usize>,
        mut visit: impl FnMut(Range<usize>, SumPart<'_, E>),
    ) {
        if let [Term::Whole(only)] = self.terms[..] {
            return visit(0..cells.len(), SumPart::Plain(&only[cells]));
        }
        let by_row = !self.terms.iter().all(|term| matches!(term, Term::Whole(_)));
        let mut scratch = Vec::new();
        let mut start = cells.start;
        while start < cells.end {
            let (row, column) = (self.first_row + start / self.width, start % self.width);
            let len = (cells.end - start).min(if by_row { self.width - column } else { BLOCK });
            let mut total = RunningSum::new(&mut scratch, len);
            let mut mentions = self.mentions.of(row);
            for (index, term) in self.terms.iter().enumerate() {
                match term {
                    Term::Whole(whole) => total.add(&whole[start..][..len]),
                    Term::EveryRow(vector) => total.add(&vector[column..][..len]),
                    Term::EveryColumn(vector) => total.add_to_all(vector[row - self.first_row]),
                    Term::Rows(..) => {
                        let own = mentions.partition_point(|mention| mention.term == index);
                        self.add_mentions(&mut total, &mentions[..own], column..column + len);
                        mentions = &mentions[own..];
                    }
                }
            }
            visit(start - cells.start..start - cells.start + len, SumPart::Summed(total.sum));
            start += len;
        }
    }

    fn mentioned(&self, mention: Mention) -> &'a [E] {
        let Term::Rows(_, cells) = self.terms[mention.term] else { unreachable!("it has rows") };
        &cells[mention.position * self.width..][..self.width]
    }

    /// Adds one add's occurrences of a row, which are first summed among themselves.
    fn add_mentions(
        &self,
        total: &mut RunningSum<'_, E>,
        mentions: &[Mention],
        columns: Range<usize>,
    ) {
        let add_all = |total: &mut RunningSum<'_, E>| {
            for &mention in mentions {
                total.add(&self.mentioned(mention)[columns.clone()]);
            }
        };
        if mentions.len() < 2 || total.is_empty {
            return add_all(total);
        }
        add_all(&mut RunningSum { sum: total.spare, spare: &mut [], is_empty: true });
        combine(total.sum, total.spare, Arithmetic::plus);
    }
}

/// A running sum that starts from its first term, as adding that to zero could change a sign.
struct RunningSum<'s, E: Number> {
    sum: &'s mut [E::Wide],
    spare: &'s mut [E::Wide],
    is_empty: bool,
}

impl<'s, E: Number> RunningSum<'s, E> {
    fn new(scratch: &'s mut Vec<E::Wide>, len: usize) -> Self {
        scratch.resize(2 * len, E::Wide::zeroed());
        let (sum, spare) = scratch.split_at_mut(len);
        RunningSum { sum, spare, is_empty: true }
    }

    fn add_to_all(&mut self, operand: E) {
        let operand = operand.to_wide();
        if std::mem::take(&mut self.is_empty) {
            return self.sum.fill(operand);
        }
        for sum in &mut *self.sum {
            *sum = sum.plus(operand);
        }
    }

    fn add(&mut self, operand: &[E]) {
        if std::mem::take(&mut self.is_empty) {
            combine(self.sum, operand, |_, x| x.to_wide());
        } else {
            combine(self.sum, operand, |total, x| total.plus(x.to_wide()));
        }
    }
}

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
