//! Cuts a dense array into segments, and merges their states in order. The cuts depend only on the
//! array's shape and layout, so the number of threads makes no difference to the result.

use ndarray::{ArrayView, ArrayViewD, Axis, Dimension, RemoveAxis};
use smallvec::{SmallVec, smallvec};

use super::cell::Cell;
use super::loops;
use super::reducer::{MAX_SEGMENT, Reducer};
use crate::error::Result;
use crate::kernels::memory::try_filled;
use crate::kernels::parallel;
use crate::kernels::vector::STREAMS;

/// This many columns are reduced together, which is few enough for their accumulators to stay in the cache.
const COLUMNS: usize = 4096;
/// A slice is cut into a segment for each stream, unless that would make them shorter than this.
const MIN_SEGMENT: usize = 256;
/// Columns are reduced in bands of at least this many rows. Each band needs a state for every
/// column, so thinner bands would take much memory compared with the input.
const MIN_BAND: usize = 256;

/// Reduces all cells of `x`, which must not be empty.
pub(super) fn all<E: Cell, R: Reducer<E>>(x: ArrayViewD<'_, E>) -> R::State {
    let contiguous = if R::IS_POSITION { x.to_slice() } else { x.to_slice_memory_order() };
    match contiguous {
        Some(cells) => slice::<E, R>(cells),
        None => strided::<E, R>(x),
    }
}

/// Reduces `cells`, which must not be empty.
pub(super) fn slice<E: Cell, R: Reducer<E>>(cells: &[E]) -> R::State {
    if cells.len() <= MIN_SEGMENT {
        let mut state = [R::of_zeros(1)];
        loops::along::<E, R>(cells, cells.len(), &mut state);
        return state[0];
    }
    let len = (cells.len() / STREAMS).clamp(MIN_SEGMENT, MAX_SEGMENT);
    let mut states: SmallVec<[_; STREAMS + 1]> =
        smallvec![R::of_zeros(1); cells.len().div_ceil(len)];
    segments::<E, R>(cells, len, &mut states);
    let counts = cells.chunks(len).map(|segment| segment.len() as u64);
    states.into_iter().zip(counts).reduce(R::append).expect("there are cells").0
}

/// [`loops::along`] on several threads. A thread takes about `MAX_SEGMENT` cells for each stream at
/// a time.
fn segments<E: Cell, R: Reducer<E>>(cells: &[E], len: usize, states: &mut [R::State]) {
    let batch = MAX_SEGMENT / len * STREAMS;
    let batches = cells.chunks(batch * len).zip(states.chunks_mut(batch));
    parallel::for_each(size_of_val(cells), batches, |(cells, states)| {
        loops::along::<E, R>(cells, len, states);
    });
}

/// Reduces an array that is not contiguous. It halves the outermost axis until a part fits a
/// segment, and copies that part into a slice.
fn strided<E: Cell, R: Reducer<E>>(x: ArrayViewD<'_, E>) -> R::State {
    if x.len() <= MAX_SEGMENT {
        return slice::<E, R>(x.as_standard_layout().as_slice().expect("it is in standard layout"));
    }
    let axis = x.shape().iter().position(|&len| len > 1).expect("there are several cells");
    let bytes = x.len().saturating_mul(size_of::<E>());
    let middle = x.shape()[axis] / 2;
    let (first, second) = x.split_at(Axis(axis), middle);
    let mut states = [(R::of_zeros(1), first.len() as u64), (R::of_zeros(1), second.len() as u64)];
    parallel::for_each(bytes, [first, second].into_iter().zip(&mut states), |(half, state)| {
        state.0 = strided::<E, R>(half);
    });
    R::append(states[0], states[1]).0
}

/// The state of each lane along `axis`, by the fastest loop that the layout allows.
pub(super) fn lanes<E: Cell, R: Reducer<E>>(
    x: ArrayViewD<'_, E>,
    axis: Axis,
) -> Result<Vec<R::State>> {
    let height = x.len_of(axis);
    if let Some(cells) = x.to_slice() {
        let width = x.shape()[axis.index() + 1..].iter().product();
        if width > 1 {
            return columns::<E, R>(cells, height, width);
        } else if height <= MAX_SEGMENT {
            let mut states = try_filled(x.len() / height, R::of_zeros(1))?;
            segments::<E, R>(cells, height, &mut states);
            return Ok(states);
        }
    } else if x.t().is_standard_layout() {
        let x = x.t();
        let axis = Axis(x.ndim() - 1 - axis.index());
        let states = lanes::<E, R>(x.view(), axis)?;
        let states = ArrayView::from_shape(x.raw_dim().remove_axis(axis).slice(), &states)?;
        return Ok(states.t().iter().copied().collect());
    }
    each_lane::<E, R>(x, axis)
}

/// Reduces the lanes one by one, which works for any layout. A thread takes about `MAX_SEGMENT`
/// cells at a time.
fn each_lane<E: Cell, R: Reducer<E>>(x: ArrayViewD<'_, E>, axis: Axis) -> Result<Vec<R::State>> {
    let len = x.len_of(axis);
    let mut lanes = x.lanes(axis).into_iter();
    let mut states = try_filled(x.len() / len, R::of_zeros(1))?;
    let batches = states.chunks_mut((MAX_SEGMENT / len).max(1)).map(|states| {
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
    let results = cells.len() / height;
    let band_height = (MAX_SEGMENT / width).max(MIN_BAND);
    let matrices = results / width;
    let bands = height.div_ceil(band_height);
    let height_of = |band_index: usize| band_height.min(height - band_index * band_height);
    let mut states = try_filled(bands * results, R::of_zeros(1))?;
    let tiles = states.chunks_mut(width).enumerate().flat_map(|(index, states)| {
        let (band_index, matrix) = (index / matrices, index % matrices);
        let corners = ((matrix * height + band_index * band_height) * width..).step_by(COLUMNS);
        let tiles = states.chunks_mut(COLUMNS).zip(corners);
        tiles.map(move |(states, corner)| (states, corner, band_index))
    });
    parallel::for_each(size_of_val(cells), tiles, |(states, corner, band_index)| {
        loops::down::<E, R>(&cells[corner..], height_of(band_index), width, states);
    });
    let (totals, later) = states.split_at_mut(results);
    for (band_index, states) in (1..).zip(later.chunks(results)) {
        let rows_above = (band_index * band_height) as u64;
        let rows = height_of(band_index) as u64;
        for (total, &state) in totals.iter_mut().zip(states) {
            *total = R::append((*total, rows_above), (state, rows)).0;
        }
    }
    states.truncate(results);
    Ok(states)
}
