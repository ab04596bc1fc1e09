//! Cuts a dense array into runs whose bounds depend on its shape and layout alone, and merges their
//! states in order. That is why the number of threads makes no difference.

use ndarray::{ArrayView, ArrayViewD, Axis, Dimension, RemoveAxis};
use smallvec::{SmallVec, smallvec};

use super::cell::Cell;
use super::loops;
use super::reducer::{RUN, Reducer};
use crate::error::Result;
use crate::kernels::memory::try_filled;
use crate::kernels::parallel;
use crate::kernels::vector::STREAMS;

/// Columns whose accumulators stay in the cache together.
const COLUMNS: usize = 4096;
/// A slice is cut into a run for each stream, unless that would make them shorter than this.
const LEAST_RUN: usize = 256;
/// The fewest rows in a band, so that the bands' states stay small beside the input.
const LEAST_BAND: usize = 256;

pub(super) fn all<E: Cell, R: Reducer<E>>(x: ArrayViewD<'_, E>) -> R::State {
    let contiguous = if R::LOCATES { x.to_slice() } else { x.to_slice_memory_order() };
    match contiguous {
        Some(cells) => slice::<E, R>(cells),
        None => strided::<E, R>(x),
    }
}

/// Reduces any number of cells but none.
pub(super) fn slice<E: Cell, R: Reducer<E>>(cells: &[E]) -> R::State {
    if cells.len() <= LEAST_RUN {
        let mut state = [R::of_zeros(1)];
        loops::along::<E, R>(cells, cells.len(), &mut state);
        return state[0];
    }
    let len = (cells.len() / STREAMS).clamp(LEAST_RUN, RUN);
    let mut states: SmallVec<[_; STREAMS + 1]> =
        smallvec![R::of_zeros(1); cells.len().div_ceil(len)];
    runs::<E, R>(cells, len, &mut states);
    let counts = cells.chunks(len).map(|run| run.len() as u64);
    states.into_iter().zip(counts).reduce(R::append).expect("there are cells").0
}

/// [`loops::along`], on several threads. Each takes a whole run's worth for every stream at a time.
fn runs<E: Cell, R: Reducer<E>>(cells: &[E], len: usize, states: &mut [R::State]) {
    let batch = RUN / len * STREAMS;
    let batches = cells.chunks(batch * len).zip(states.chunks_mut(batch));
    parallel::for_each(size_of_val(cells), batches, |(cells, states)| {
        loops::along::<E, R>(cells, len, states);
    });
}

/// Halves the outermost axis until the parts are small enough to copy.
fn strided<E: Cell, R: Reducer<E>>(x: ArrayViewD<'_, E>) -> R::State {
    if x.len() <= RUN {
        let mut cells = Vec::with_capacity(x.len());
        x.iter().for_each(|&cell| cells.push(cell));
        return slice::<E, R>(&cells);
    }
    let axis = x.shape().iter().position(|&len| len > 1).expect("there are several cells");
    let (bytes, middle) = (x.len().saturating_mul(size_of::<E>()), x.shape()[axis] / 2);
    let (first, second) = x.split_at(Axis(axis), middle);
    let mut states = [(R::of_zeros(1), first.len() as u64), (R::of_zeros(1), second.len() as u64)];
    parallel::for_each(bytes, [first, second].into_iter().zip(&mut states), |(half, state)| {
        state.0 = strided::<E, R>(half);
    });
    R::append(states[0], states[1]).0
}

pub(super) fn lanes<E: Cell, R: Reducer<E>>(
    x: ArrayViewD<'_, E>,
    axis: Axis,
) -> Result<Vec<R::State>> {
    let height = x.len_of(axis);
    if let Some(cells) = x.to_slice() {
        let width = x.shape()[axis.index() + 1..].iter().product();
        if width > 1 {
            return columns::<E, R>(cells, height, width);
        } else if height <= RUN {
            let mut states = try_filled(x.len() / height, R::of_zeros(1))?;
            runs::<E, R>(cells, height, &mut states);
            return Ok(states);
        }
    } else if x.t().is_standard_layout() {
        let (x, axis) = (x.t(), Axis(x.ndim() - 1 - axis.index()));
        let states = lanes::<E, R>(x.view(), axis)?;
        let states = ArrayView::from_shape(x.raw_dim().remove_axis(axis).slice(), &states)?;
        return Ok(states.t().iter().copied().collect());
    }
    each_lane::<E, R>(x, axis)
}

/// A thread takes about a run's worth of lanes at a time.
fn each_lane<E: Cell, R: Reducer<E>>(x: ArrayViewD<'_, E>, axis: Axis) -> Result<Vec<R::State>> {
    let (len, mut lanes) = (x.len_of(axis), x.lanes(axis).into_iter());
    let mut states = try_filled(x.len() / len, R::of_zeros(1))?;
    let batches = states.chunks_mut((RUN / len).max(1)).map(|states| {
        let batch: Vec<_> = lanes.by_ref().take(states.len()).collect();
        (batch, states)
    });
    parallel::for_each(x.len().saturating_mul(size_of::<E>()), batches, |(batch, states)| {
        for (state, lane) in states.iter_mut().zip(batch) {
            *state = all::<E, R>(lane.into_dyn());
        }
    });
    Ok(states)
}

/// Reduces the columns of row-major matrices of `height` by `width` that lie one after the other.
fn columns<E: Cell, R: Reducer<E>>(
    cells: &[E],
    height: usize,
    width: usize,
) -> Result<Vec<R::State>> {
    let (results, band) = (cells.len() / height, (RUN / width).max(LEAST_BAND));
    let (matrices, bands) = (results / width, height.div_ceil(band));
    let height_of = |number: usize| band.min(height - number * band);
    let mut states = try_filled(bands * results, R::of_zeros(1))?;
    let tiles = states.chunks_mut(width).enumerate().flat_map(|(index, states)| {
        let (number, matrix) = (index / matrices, index % matrices);
        let corners = ((matrix * height + number * band) * width..).step_by(COLUMNS);
        states
            .chunks_mut(COLUMNS)
            .zip(corners)
            .map(move |(states, corner)| (states, corner, number))
    });
    parallel::for_each(size_of_val(cells), tiles, |(states, corner, number)| {
        loops::down::<E, R>(&cells[corner..], height_of(number), width, states);
    });
    let (totals, later) = states.split_at_mut(results);
    for (number, states) in (1..).zip(later.chunks(results)) {
        let (above, own) = ((number * band) as u64, height_of(number) as u64);
        for (total, &state) in totals.iter_mut().zip(states) {
            *total = R::append((*total, above), (state, own)).0;
        }
    }
    states.truncate(results);
    Ok(states)
}
