//! The two inner loops of every aggregate: along a run of cells, and down the columns of some rows.

use super::cell::Cell;
use super::reducer::{RUN, Reducer};
use crate::kernels::vector::{Halves, STREAMS, prefetch_ahead, vectorized};

/// Which cell of a run goes to which accumulator does not depend on the processor's vectors.
const ACCUMULATORS: usize = 32;
/// Shorter streams end before the processor has noticed them.
const STREAMED_BYTES: usize = 64 << 10;
/// How far ahead a single stream asks for memory, which may be in the next row.
const AHEAD_BYTES: usize = 8 << 10;
/// Rows that are stepped into a column's accumulator while it is in a register.
const DEPTH: usize = 4;

/// Reduces between 1 and `RUN` cells.
pub(super) fn along<E: Cell, R: Reducer<E>>(cells: &[E]) -> R::State {
    debug_assert!(cells.len() <= RUN);
    // Narrow cells are bound by arithmetic, not by memory.
    if const { size_of::<E>() >= 4 } && size_of_val(cells) >= STREAMED_BYTES {
        along_streams::<E, R, STREAMS, { ACCUMULATORS / STREAMS }>(cells)
    } else {
        along_streams::<E, R, 1, ACCUMULATORS>(cells)
    }
}

fn along_streams<E: Cell, R: Reducer<E>, const N: usize, const LANES: usize>(
    cells: &[E],
) -> R::State {
    let (origin, halves) = (cells[0].key(), Halves::detect());
    let steps = cells.len() / (N * LANES);
    let (streamed, rest) = cells.split_at(steps * N * LANES);
    let mut pair = R::start(origin);
    if steps > 0 {
        let chunks = streamed.as_chunks::<LANES>().0;
        let (a, b) = vectorized(
            #[inline(always)]
            || {
                let (mut a, mut b) = ([[pair.0; LANES]; N], [[pair.1; LANES]; N]);
                for step in 0..steps {
                    for (stream, (a, b)) in a.iter_mut().zip(&mut b).enumerate() {
                        let number = stream * steps + step;
                        if const { N == 1 && size_of::<E>() >= 4 } {
                            prefetch_ahead(&chunks[number], AHEAD_BYTES);
                        }
                        let chunk = E::keys(&chunks[number], halves);
                        for lane in 0..LANES {
                            let index = (number * LANES) as u32 + lane as u32;
                            (a[lane], b[lane]) =
                                R::step((a[lane], b[lane]), chunk[lane], origin, index);
                        }
                    }
                }
                (a, b)
            },
        );
        pair = a.into_iter().flatten().zip(b.into_iter().flatten()).fold(pair, R::join);
    }
    for (index, &x) in ((cells.len() - rest.len()) as u32..).zip(rest) {
        pair = R::step(pair, x.key(), origin, index);
    }
    R::state(pair, origin, cells.len() as u64)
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
        step_rows::<E, R, DEPTH>(
            &mut a,
            &mut b,
            origins,
            std::array::from_fn(|i| row(top + i)),
            top,
        );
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
