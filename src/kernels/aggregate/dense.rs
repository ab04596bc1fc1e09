//! Cuts a dense array into runs whose bounds depend on its shape and layout alone, and merges their
//! states in order. That is why the number of threads makes no difference.

use ndarray::{ArrayView, ArrayView1, ArrayViewD, Axis, Dimension, RemoveAxis};

use super::cell::Cell;
use super::loops;
use super::reducer::{RUN, Reducer};
use crate::error::Result;
use crate::kernels::memory::try_filled;
use crate::kernels::parallel;

/// Columns whose accumulators stay in the first-level cache together.
const COLUMNS: usize = 2048;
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
    if cells.len() <= RUN {
        return loops::along::<E, R>(cells);
    }
    let mut states = vec![(R::of_zeros(1), 0); cells.len().div_ceil(RUN)];
    parallel::for_each(size_of_val(cells), cells.chunks(RUN).zip(&mut states), |(run, state)| {
        *state = (loops::along::<E, R>(run), run.len() as u64);
    });
    states.into_iter().reduce(R::append).expect("there are cells").0
}

/// Halves the outermost axis until the parts are small enough to copy.
fn strided<E: Cell, R: Reducer<E>>(x: ArrayViewD<'_, E>) -> R::State {
    if x.len() <= RUN {
        let mut cells = Vec::with_capacity(x.len());
        x.iter().for_each(|&cell| cells.push(cell));
        return loops::along::<E, R>(&cells);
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
        return match x.shape()[axis.index() + 1..].iter().product() {
            1 => each_lane::<E, R, _>(x.len(), height, cells.chunks(height), slice::<E, R>),
            width => columns::<E, R>(cells, height, width),
        };
    }
    if x.t().is_standard_layout() {
        let (x, axis) = (x.t(), Axis(x.ndim() - 1 - axis.index()));
        let states = lanes::<E, R>(x.view(), axis)?;
        let states = ArrayView::from_shape(x.raw_dim().remove_axis(axis).slice(), &states)?;
        return Ok(states.t().iter().copied().collect());
    }
    let reduce = |lane: ArrayView1<'_, E>| all::<E, R>(lane.into_dyn());
    each_lane::<E, R, _>(x.len(), height, x.lanes(axis).into_iter(), reduce)
}

/// Reduces lanes of `len` cells each, `cells` in all. A thread takes about a run's worth at a time.
fn each_lane<E: Cell, R: Reducer<E>, L>(
    cells: usize,
    len: usize,
    mut lanes: impl Iterator<Item = L> + Send,
    reduce: impl Fn(L) -> R::State + Sync,
) -> Result<Vec<R::State>> {
    let mut states = try_filled(cells / len, R::of_zeros(1))?;
    let batches = states.chunks_mut((RUN / len).max(1)).map(|states| {
        let batch: Vec<L> = lanes.by_ref().take(states.len()).collect();
        (batch, states)
    });
    parallel::for_each(cells.saturating_mul(size_of::<E>()), batches, |(batch, states)| {
        states.iter_mut().zip(batch).for_each(|(state, lane)| *state = reduce(lane));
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
