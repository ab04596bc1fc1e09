//! The two inner loops of every aggregate: along a run of cells, and down the columns of some rows.

use std::array;

use super::cell::Cell;
use super::reducer::{RUN, Reducer};
use crate::kernels::vector::{Halves, STREAMS, prefetch_ahead, vectorized};

/// How far ahead a loop over narrow cells asks for memory, which may be in the next run.
const AHEAD_BYTES: usize = 2 << 10;
/// Rows that are stepped into a column's accumulator while it is in a register.
const DEPTH: usize = 4;

/// Reduces each run of `len` cells, from 1 to `RUN`, to a state. The last may be shorter.
///
/// Which cell of a run goes to which accumulator depends on the cell's size alone: not on the
/// processor's vectors, nor on the runs that it is reduced with.
pub(super) fn along<E: Cell, R: Reducer<E>>(cells: &[E], len: usize, states: &mut [R::State]) {
    debug_assert!(len <= RUN && states.len() == cells.len().div_ceil(len));
    if const { size_of::<E>() >= 8 } {
        along_streams::<E, R, 4>(cells, len, states);
    } else if const { size_of::<E>() == 4 } {
        along_streams::<E, R, 8>(cells, len, states);
    } else {
        // The accumulators of one run of narrow cells fill the registers.
        along_in_turn::<E, R, 32>(cells, len, states);
    }
}

fn along_streams<E: Cell, R: Reducer<E>, const LANES: usize>(
    cells: &[E],
    len: usize,
    states: &mut [R::State],
) {
    let apart = cells.len() / len / STREAMS;
    for first in 0..apart {
        let numbers: [_; STREAMS] = array::from_fn(|stream| first + stream * apart);
        let reduced =
            along_together::<E, R, STREAMS, LANES>(numbers.map(|n| &cells[n * len..][..len]));
        numbers.into_iter().zip(reduced).for_each(|(number, state)| states[number] = state);
    }
    let done = apart * STREAMS;
    along_in_turn::<E, R, LANES>(&cells[done * len..], len, &mut states[done..]);
}

fn along_in_turn<E: Cell, R: Reducer<E>, const LANES: usize>(
    cells: &[E],
    len: usize,
    states: &mut [R::State],
) {
    for (state, run) in states.iter_mut().zip(cells.chunks(len)) {
        [*state] = along_together::<E, R, 1, LANES>([run]);
    }
}

/// The runs are equally long.
fn along_together<E: Cell, R: Reducer<E>, const N: usize, const LANES: usize>(
    runs: [&[E]; N],
) -> [R::State; N] {
    let (len, halves) = (runs[0].len(), Halves::detect());
    let (steps, origins) = (len / LANES, runs.map(|run| run[0].key()));
    let starts = origins.map(R::start);
    let (a, b) = vectorized(
        #[inline(always)]
        || {
            let chunks = runs.map(|run| &run.as_chunks::<LANES>().0[..steps]);
            let (mut a, mut b) = (starts.map(|s| [s.0; LANES]), starts.map(|s| [s.1; LANES]));
            for step in 0..steps {
                for (((a, b), chunks), origin) in a.iter_mut().zip(&mut b).zip(chunks).zip(origins)
                {
                    if const { size_of::<E>() < 4 } {
                        prefetch_ahead(&chunks[step], AHEAD_BYTES);
                    }
                    let keys = E::keys(&chunks[step], halves);
                    for lane in 0..LANES {
                        let index = (step * LANES) as u32 + lane as u32;
                        (a[lane], b[lane]) = R::step((a[lane], b[lane]), keys[lane], origin, index);
                    }
                }
            }
            (a, b)
        },
    );
    array::from_fn(|run| {
        let lanes = a[run].into_iter().zip(b[run]).take(steps * LANES);
        let mut pair = lanes.fold(starts[run], R::join);
        for (index, x) in runs[run].iter().enumerate().skip(steps * LANES) {
            pair = R::step(pair, x.key(), origins[run], index as u32);
        }
        R::state(pair, origins[run], len as u64)
    })
}

/// Reduces `height` rows, at most `RUN`, which start `stride` apart in `cells`: a state per column.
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
    let deep = height / DEPTH * DEPTH;
    for top in (0..deep).step_by(DEPTH) {
        step_rows::<E, R, DEPTH>(&mut a, &mut b, origins, array::from_fn(|i| row(top + i)), top);
    }
    for top in deep..height {
        step_rows::<E, R, 1>(&mut a, &mut b, origins, [row(top)], top);
    }
    for (column, state) in states.iter_mut().enumerate() {
        *state = R::state((a[column], b[column]), origins[column].key(), height as u64);
    }
}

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
            // Equal lengths that the compiler can see spare the loop its bounds checks.
            let width = origins.len();
            let (a, b) = (&mut a[..width], &mut b[..width]);
            assert!(rows.iter().all(|row| row.len() == width));
            for column in 0..width {
                let mut pair = (a[column], b[column]);
                for (depth, row) in rows.iter().enumerate() {
                    pair = R::step(
                        pair,
                        row[column].key(),
                        origins[column].key(),
                        (top + depth) as u32,
                    );
                }
                (a[column], b[column]) = pair;
            }
        },
    );
}
