//! Telling whether a table's first row names its columns.

use std::collections::HashSet;

use super::rows::TableRow;
use crate::input::missing::Missing;
use crate::input::number::is_number;

/// Whether `first` names the columns of `rest`. Returns None if the signs are absent or disagree.
pub fn is_header(first: &TableRow, rest: &[TableRow], missing: &Missing) -> Option<bool> {
    let is_value = |cell: &&str| !missing.is_missing_number(cell);
    // Files that were joined end to end repeat their header.
    let rest: Vec<_> = rest.iter().filter(|row| !row.cells().eq(first.cells())).take(500).collect();
    if rest.is_empty() {
        return Some(!first.cells().any(is_number));
    }
    // Above a column of numbers, `first` has one of the `words` or of the `numbers`. Above a column
    // of a few categories, it has a word that is `repeated` below or one that is `unique`.
    let mut words = 0;
    let mut numbers = 0;
    let mut unique = 0;
    let mut repeated = 0;
    for (column, top) in first.cells().enumerate().filter(|(_, top)| is_value(top)) {
        let below: Vec<_> = rest.iter().map(|row| row.cell(column)).filter(is_value).collect();
        if 2 * below.iter().filter(|cell| is_number(cell)).count() > below.len() {
            *if is_number(top) { &mut numbers } else { &mut words } += 1;
        } else if below.contains(&top) {
            repeated += 1;
        } else if !below.is_empty() && 3 * below.iter().collect::<HashSet<_>>().len() <= below.len()
        {
            unique += 1;
        }
    }
    // pandas names columns 0, 1, 2 and so on when they have no names.
    let mut tops = first.cells().filter(|cell| is_number(cell)).enumerate();
    let counts_from_0 = numbers >= 3 && tops.all(|(count, cell)| cell == count.to_string());
    match (words, numbers) {
        (0, 0) if repeated != unique => Some(unique > repeated),
        (0, 0) => None,
        (0, _) => (!counts_from_0 && (unique == 0 || repeated > 0)).then_some(false),
        (1, 0) => (repeated <= unique).then_some(true),
        _ => (words > numbers || (repeated == 0 && unique > 0)).then_some(true),
    }
}
