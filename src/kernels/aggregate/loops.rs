//! The two inner loops of every aggregate: along a segment of cells, and down the columns of some
//! rows.

use std::array;

use super::cell::Cell;
use super::reducer::{MAX_SEGMENT, Reducer};
use crate::kernels::vector::{F16Widener, STREAMS, prefetch_ahead, vectorized};

/// How far ahead a loop prefetches a lone stream, and each of several. That may be in the next segment.
const PREFETCH_BYTES: [usize; 2] = [4 << 10, 2 << 10];
/// Rows that a column's accumulator takes in each time that it is loaded into a register.
const ROWS_AT_ONCE: usize = 4;

/// Cuts `cells` into segments of `len`, which is from 1 to `MAX_SEGMENT`, and reduces each to a
/// state. The last one may be shorter.
///
/// Cell i of a segment goes to accumulator `i % ACCUMULATORS`. That number depends only on the size
/// of a cell, so the result is the same on every CPU and however segments are batched.
pub(super) fn along<E: Cell, R: Reducer<E>>(cells: &[E], len: usize, states: &mut [R::State]) {
    debug_assert!(len <= MAX_SEGMENT && states.len() == cells.len().div_ceil(len));
    if const { size_of::<E>() >= 8 } {
        along_streams::<E, R, 4>(cells, len, states);
    } else if const { size_of::<E>() == 4 } {
        along_streams::<E, R, 8>(cells, len, states);
    } else {
        // For cells this small, one segment's accumulators fill the registers, which leaves no
        // room for several streams.
        along_in_turn::<E, R, 32>(cells, len, states);
    }
}

/// Reduces `STREAMS` segments at a time, far apart in memory, and then those that are left.
fn along_streams<E: Cell, R: Reducer<E>, const ACCUMULATORS: usize>(
    cells: &[E],
    len: usize,
    states: &mut [R::State],
) {
    let per_stream = cells.len() / len / STREAMS;
    for first in 0..per_stream {
        let numbers: [_; STREAMS] = array::from_fn(|stream| first + stream * per_stream);
        let segments = numbers.map(|number| &cells[number * len..][..len]);
        let reduced = along_together::<E, R, STREAMS, ACCUMULATORS>(segments);
        for (number, state) in numbers.into_iter().zip(reduced) {
            states[number] = state;
        }
    }
    let done = per_stream * STREAMS;
    along_in_turn::<E, R, ACCUMULATORS>(&cells[done * len..], len, &mut states[done..]);
}

/// Reduces one segment at a time.
fn along_in_turn<E: Cell, R: Reducer<E>, const ACCUMULATORS: usize>(
    cells: &[E],
    len: usize,
    states: &mut [R::State],
) {
    for (state, segment) in states.iter_mut().zip(cells.chunks(len)) {
        [*state] = along_together::<E, R, 1, ACCUMULATORS>([segment]);
    }
}

/// Reduces `N` equally long segments in one loop.
fn along_together<E: Cell, R: Reducer<E>, const N: usize, const ACCUMULATORS: usize>(
    segments: [&[E]; N],
) -> [R::State; N] {
    let len = segments[0].len();
    let widener = F16Widener::detect();
    let steps = len / ACCUMULATORS;
    let origins = segments.map(|segment| segment[0].key());
    let starts = origins.map(R::start);
    let (a, b) = vectorized(
        #[inline(always)]
        || {
            let chunks = segments.map(|segment| &segment.as_chunks::<ACCUMULATORS>().0[..steps]);
            let mut a = starts.map(|s| [s.0; ACCUMULATORS]);
            let mut b = starts.map(|s| [s.1; ACCUMULATORS]);
            for step in 0..steps {
                for (((a, b), chunks), origin) in a.iter_mut().zip(&mut b).zip(chunks).zip(origins)
                {
                    prefetch_ahead(&chunks[step], PREFETCH_BYTES[usize::from(N > 1)]);
                    let keys = E::keys(&chunks[step], widener);
                    for i in 0..ACCUMULATORS {
                        let index = (step * ACCUMULATORS) as u32 + i as u32;
                        (a[i], b[i]) = R::step((a[i], b[i]), keys[i], origin, index);
                    }
                }
            }
            (a, b)
        },
    );
    array::from_fn(|segment| {
        let accumulators = a[segment].into_iter().zip(b[segment]).take(steps * ACCUMULATORS);
        let mut pair = accumulators.fold(starts[segment], R::join);
        for (index, x) in segments[segment].iter().enumerate().skip(steps * ACCUMULATORS) {
            pair = R::step(pair, x.key(), origins[segment], index as u32);
        }
        R::state(pair, origins[segment], len as u64)
    })
}

/// Reduces each column of `height` rows to a state. The rows start `stride` cells from each other,
/// and there are at most `MAX_SEGMENT` of them.
pub(super) fn down<E: Cell, R: Reducer<E>>(
    cells: &[E],
    height: usize,
    stride: usize,
    states: &mut [R::State],
) {
    let width = states.len();
    let row = |index: usize| &cells[index * stride..][..width];
    let origins = row(0);
    let (mut a, mut b): (Vec<_>, Vec<_>) =
        origins.iter().map(|origin| R::start(origin.key())).unzip();
    let batched_rows = height / ROWS_AT_ONCE * ROWS_AT_ONCE;
    for top in (0..batched_rows).step_by(ROWS_AT_ONCE) {
        let rows = array::from_fn(|offset| row(top + offset));
        step_rows::<E, R, ROWS_AT_ONCE>(&mut a, &mut b, origins, rows, top);
    }
    for top in batched_rows..height {
        step_rows::<E, R, 1>(&mut a, &mut b, origins, [row(top)], top);
    }
    for (column, state) in states.iter_mut().enumerate() {
        *state = R::state((a[column], b[column]), origins[column].key(), height as u64);
    }
}

/// Takes `N` rows, of which the first has the index `top`, into the columns' accumulators.
fn step_rows<E: Cell, R: Reducer<E>, const N: usize>(
    a: &mut [R::A],
    b: &mut [R::B],
    origins: &[E],
    rows: [&[E]; N],
    top: usize,
) {
    vectorized(
        #[inline(always)]
        move || {
            // Showing the compiler that the lengths are equal removes the bounds checks in the
            // loop.
            let width = origins.len();
            let a = &mut a[..width];
            let b = &mut b[..width];
            assert!(rows.iter().all(|row| row.len() == width));
            for column in 0..width {
                let mut pair = (a[column], b[column]);
                let origin = origins[column].key();
                for (offset, row) in rows.iter().enumerate() {
                    pair = R::step(pair, row[column].key(), origin, (top + offset) as u32);
                }
                (a[column], b[column]) = pair;
            }
        },
    );
}
