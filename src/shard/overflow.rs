//! Finds a NaN or an infinity that an update has made out of finite numbers.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::store::Store;
use crate::payload::Data;
use crate::protocol::Delta;

/// A cell that is not finite, and was before the update.
pub(super) struct Overflow {
    pub row: usize,
    pub column: usize,
    pub value: String,
    /// Whether it is in the updater's state, and not among the values.
    pub is_in_state: bool,
}

/// Applies `deltas` as [`Store::apply`] does, and looks at the rows that they name. A cell that was
/// not finite before, or whose delta is not, is passed over.
pub(super) fn apply_checked(store: &mut Store, deltas: &[&Delta], rate: f64) -> Option<Overflow> {
    if !store.arrays().0.dtype().is_float() {
        store.apply(deltas, rate);
        return None;
    }
    let mut excused = FxHashSet::default();
    if store.may_hold_non_finite {
        for_non_finite(store, deltas, |_, cell, _| {
            excused.insert(cell);
            None::<()>
        });
    }
    store.apply(deltas, rate);
    let mut are_deltas_excused = false;
    let overflow = for_non_finite(store, deltas, |array, cell, is_in_state| {
        if !std::mem::replace(&mut are_deltas_excused, true) {
            for delta in deltas {
                excuse_delta(store, delta, &mut excused);
            }
        }
        (!excused.contains(&cell)).then(|| Overflow {
            row: store.rows.start + cell / store.width,
            column: cell % store.width,
            value: array.cell_text(cell),
            is_in_state,
        })
    });
    store.may_hold_non_finite |= are_deltas_excused;
    overflow
}

/// Shows `visit` each cell of the named rows that is not finite, until it returns something. It gets
/// the array, the cell's index, and whether the array is the updater's state.
#[inline]
fn for_non_finite<T>(
    store: &Store,
    deltas: &[&Delta],
    mut visit: impl FnMut(&Data, usize, bool) -> Option<T>,
) -> Option<T> {
    let (values, [_, first, second, _]) = store.arrays();
    let mut look_at = |cells: Range<usize>| {
        for (array, is_in_state) in [(values, false), (first, true), (second, true)] {
            if array.len() > 0
                && !array.is_finite(cells.clone())
                && let Some(found) =
                    array.non_finite_in(cells.clone()).find_map(|at| visit(array, at, is_in_state))
            {
                return Some(found);
            }
        }
        None
    };
    if deltas.iter().any(|delta| !matches!(delta, Delta::Nothing | Delta::Rows(..))) {
        return look_at(0..values.len());
    }
    let mut rows = deltas.iter().flat_map(|delta| delta.rows());
    rows.find_map(|&row| look_at(store.cells_of(row)))
}

/// Adds the cells to which `delta` adds a NaN or an infinity.
fn excuse_delta(store: &Store, delta: &Delta, excused: &mut FxHashSet<usize>) {
    let width = store.width;
    for index in delta.data().into_iter().flat_map(Data::non_finite) {
        match delta {
            Delta::Nothing | Delta::Whole(_) => excused.extend([index]),
            Delta::Rows(rows, _) => {
                excused.extend([store.cells_of(rows[index / width]).start + index % width])
            }
            Delta::EveryRow(_) => excused.extend((index..store.len() * width).step_by(width)),
            Delta::EveryColumn(_) => excused.extend(index * width..(index + 1) * width),
        }
    }
}
