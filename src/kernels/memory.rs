//! Allocating and copying large buffers.

use bytemuck::Pod;

use super::parallel::{self, PARALLEL_BYTES, PIECE};
use super::vector::prefetch;
use crate::error::{Error, ErrorKind, Result};

/// A loop over scattered rows prefetches the row that it will reach this many steps later.
pub(crate) const LOOKAHEAD: usize = 8;
/// A thread copies this many bytes at a time. They stay in the cache while they go to several targets.
const COPY_PIECE: usize = 2 * PIECE;

/// Zeros that cost nothing until they are written, or `None` if the allocator refuses.
pub(crate) fn try_zeroed<T: Pod>(len: usize) -> Option<Vec<T>> {
    let mut cells = bytemuck::try_zeroed_vec(len).ok()?;
    ask_for_huge_pages(&mut cells);
    Some(cells)
}

pub(crate) fn zeroed<T: Pod>(len: usize) -> Vec<T> {
    try_zeroed(len).unwrap_or_else(|| panic!("out of memory for {len} elements"))
}

/// Room for `len` elements, which nothing has written to yet.
#[cfg(feature = "mpi")]
pub(crate) fn with_capacity<T>(len: usize) -> Vec<T> {
    let mut cells = Vec::with_capacity(len);
    ask_for_huge_pages(cells.spare_capacity_mut());
    cells
}

/// `len` copies of `value`, or a `Limit` error if the allocator refuses. It is for results that can
/// be far larger than their input, such as the column sums of an empty or sparse matrix.
pub(crate) fn try_filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut cells = Vec::new();
    let refused =
        |_| Error::new(ErrorKind::Limit, format!("a result of {len} elements cannot be allocated"));
    cells.try_reserve_exact(len).map_err(refused)?;
    cells.resize(len, value);
    Ok(cells)
}

/// The parts, one after the other.
pub(crate) fn joined<T: Pod>(parts: &[&[T]]) -> Vec<T> {
    let len = parts.iter().map(|part| part.len()).sum();
    if len * size_of::<T>() < PARALLEL_BYTES {
        return parts.concat();
    }
    let mut cells = zeroed(len);
    join_into(&mut cells, parts);
    cells
}

/// Fills `target` with the parts, one after the other.
pub(crate) fn join_into<T: Pod>(target: &mut [T], parts: &[&[T]]) {
    let mut target: &mut [u8] = bytemuck::cast_slice_mut(target);
    for part in parts {
        let part: &[u8] = bytemuck::cast_slice(part);
        let head = target.split_off_mut(..part.len()).expect("the target has room for the parts");
        let pieces = head.chunks_mut(COPY_PIECE).zip(part.chunks(COPY_PIECE));
        parallel::for_each(2 * part.len(), pieces, |(to, from)| to.copy_from_slice(from));
    }
}

/// Copies `source` over each of `targets`.
pub(crate) fn copy_to_all(source: &[u8], targets: &mut [&mut [u8]]) {
    let bytes = source.len() * (1 + targets.len());
    let mut chunks: Vec<_> =
        targets.iter_mut().map(|target| target.chunks_mut(COPY_PIECE)).collect();
    let pieces = source
        .chunks(COPY_PIECE)
        .map(|from| (from, chunks.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>()));
    parallel::for_each(bytes, pieces, |(from, targets)| {
        for to in targets {
            to.copy_from_slice(from);
        }
    });
}

/// The given rows of a row-major matrix whose first row has the number `first`.
pub(crate) fn gather_rows<T: Pod>(
    cells: &[T],
    width: usize,
    first: usize,
    rows: &[usize],
) -> Vec<T> {
    let row = |id: usize| &cells[(id - first) * width..][..width];
    let mut gathered = Vec::with_capacity(rows.len() * width);
    for (index, &id) in rows.iter().enumerate() {
        if let Some(&ahead) = rows.get(index + LOOKAHEAD) {
            prefetch(row(ahead));
        }
        gathered.extend_from_slice(row(id));
    }
    gathered
}

/// Asks Linux to back a large buffer with huge pages. With small ones, nearly every access to a
/// random row of a large table misses the TLB.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages<T>(cells: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    if size_of_val(cells) >= 2 * HUGE_PAGE {
        let start = cells.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(HUGE_PAGE);
        let len = (size_of_val(cells) - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies inside `cells`, and this advice does not change its contents.
        unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn ask_for_huge_pages<T>(_: &mut [T]) {}
