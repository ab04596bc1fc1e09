//! The fold behind every reduction. It combines the workers' buffers element by element and always
//! in rank order, so that the result has the same bits on every engine.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use smallvec::{SmallVec, smallvec};

use super::parallel::{self, BLOCK, PIECE};
use super::vector::{STRIP, are_finite_inline, combine_inline, vectorized};
use crate::number::{Arithmetic, Number, Op};

/// The most operands that [`sum_strips`] takes. It reads all of them at once, and the CPU
/// can prefetch only about this many sequences of addresses.
const MAX_STRIP_OPERANDS: usize = 16;

/// Folds `operands`, which are equally long, in order. The result overwrites the first `copies` of
/// them, which must be at least one. Returns the first element that has *overflowed*: it is finite in
/// all operands, and not in the result.
pub(crate) fn fold<E: Number>(operands: &mut [&mut [E]], op: Op, copies: usize) -> Option<usize> {
    let len = operands.first().map_or(0, |operand| operand.len());
    if len <= PIECE {
        return fold_piece(operands, op, copies);
    }
    let bytes = len * size_of::<E>() * operands.len();
    let mut chunks = Vec::from_iter(operands.iter_mut().map(|operand| operand.chunks_mut(PIECE)));
    let pieces = std::iter::from_fn(|| chunks.iter_mut().map(Iterator::next).collect());
    let first = AtomicUsize::new(len);
    parallel::for_each(bytes, pieces.enumerate(), |(index, mut piece): (_, Vec<_>)| {
        if let Some(overflow) = fold_piece(&mut piece, op, copies) {
            first.fetch_min(index * PIECE + overflow, Relaxed);
        }
    });
    Some(first.into_inner()).filter(|&first| first < len)
}

fn fold_piece<E: Number>(operands: &mut [&mut [E]], op: Op, copies: usize) -> Option<usize> {
    let len = operands[0].len();
    let has_strips =
        matches!(op, Op::Sum | Op::Mean) && operands.len() <= MAX_STRIP_OPERANDS && len >= STRIP;
    let (done, mut overflow) =
        if has_strips { sum_strips(operands, op, copies) } else { (0, None) };
    let mut room: SmallVec<[_; 8]> = smallvec![E::Wide::zeroed(); (len - done).min(BLOCK)];
    for start in (done..len).step_by(BLOCK) {
        let block = start..len.min(start + BLOCK);
        let totals = &mut room[..block.len()];
        vectorized(
            #[inline(always)]
            || {
                fold_block(totals, operands, block.clone(), op);
                overflow = overflow.or_else(|| first_overflow(totals, operands, start, op));
                let (first, others) = operands[..copies].split_first_mut().expect("there is one");
                let result = &mut first[block.clone()];
                combine_inline(result, totals, |_, total| E::from_wide(total));
                for other in others {
                    other[block.clone()].copy_from_slice(result);
                }
            },
        );
    }
    overflow
}

/// Sums `STRIP` elements of every operand at a time, with the totals in registers, so that memory
/// is passed over once. Returns how many elements it did, and the first overflow. Those after the last
/// whole strip are left.
fn sum_strips<E: Number>(
    operands: &mut [&mut [E]],
    op: Op,
    copies: usize,
) -> (usize, Option<usize>) {
    let strips = operands[0].len() / STRIP;
    vectorized(
        #[inline(always)]
        move || {
            let mut overflow = None;
            for strip in 0..strips {
                let mut totals = [E::Wide::zeroed(); STRIP];
                let first = &operands[0].as_chunks::<STRIP>().0[strip];
                combine_inline(&mut totals, first, |_, x| x.to_wide());
                for operand in &operands[1..] {
                    let cells = &operand.as_chunks::<STRIP>().0[strip];
                    combine_inline(&mut totals, cells, |total, x| total.plus(x.to_wide()));
                }
                divide_if_mean(&mut totals, op, operands.len());
                let mut result = [E::zeroed(); STRIP];
                combine_inline(&mut result, &totals, |_, total| E::from_wide(total));
                if E::DTYPE.is_float() && !are_finite_inline(&result) && overflow.is_none() {
                    overflow = find_overflow(result.into_iter(), operands, strip * STRIP);
                }
                for operand in &mut operands[..copies] {
                    operand.as_chunks_mut::<STRIP>().0[strip] = result;
                }
            }
            (strips * STRIP, overflow)
        },
    )
}

/// `totals` are those of the operands' elements from `start` on.
#[inline(always)]
fn first_overflow<E: Number>(
    totals: &[E::Wide],
    operands: &[&mut [E]],
    start: usize,
    op: Op,
) -> Option<usize> {
    if !E::DTYPE.is_float() || matches!(op, Op::Max | Op::Min) {
        return None;
    }
    let results = totals.iter().map(|&total| E::from_wide(total));
    // A loop that could end early would not become vector code.
    let is_any = results.clone().fold(false, |is_any, x| is_any | x.to_wide().is_nan_or_infinite());
    if is_any { find_overflow(results, operands, start) } else { None }
}

#[cold]
fn find_overflow<E: Number>(
    results: impl Iterator<Item = E>,
    operands: &[&mut [E]],
    start: usize,
) -> Option<usize> {
    let is_finite = |x: E| !x.to_wide().is_nan_or_infinite();
    let suspects = (start..).zip(results).filter(|&(_, result)| !is_finite(result));
    suspects.map(|(at, _)| at).find(|&at| operands.iter().all(|operand| is_finite(operand[at])))
}

#[inline(always)]
fn divide_if_mean<W: Number + Arithmetic>(totals: &mut [W], op: Op, count: usize) {
    if const { W::DTYPE.is_float() } && op == Op::Mean {
        for total in totals {
            *total = total.divided_by(count);
        }
    }
}

/// Folds the range `block` of the operands into `totals`.
#[inline(always)]
fn fold_block<E: Number>(
    totals: &mut [E::Wide],
    operands: &[&mut [E]],
    block: Range<usize>,
    op: Op,
) {
    combine_inline(totals, &operands[0][block.clone()], |_, x| x.to_wide());
    fold_all_in(totals, operands[1..].iter().map(|operand| &operand[block.clone()]), op);
    divide_if_mean(totals, op, operands.len());
}

#[inline(always)]
fn fold_all_in<'a, E: Number>(
    totals: &mut [E::Wide],
    operands: impl Iterator<Item = &'a [E]>,
    op: Op,
) {
    macro_rules! by {
        ($rule:ident) => {
            for operand in operands {
                combine_inline(totals, operand, |total, x| total.$rule(x.to_wide()));
            }
        };
    }
    match op {
        Op::Sum | Op::Mean => by!(plus),
        Op::Product => by!(times),
        Op::Max => by!(larger),
        Op::Min => by!(smaller),
        _ if const { E::DTYPE.is_float() } => unreachable!("the worker refuses {op:?} on floats"),
        Op::BitOr => by!(bit_or),
        Op::BitAnd => by!(bit_and),
        Op::BitXor => by!(bit_xor),
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::number::{Float, Real};

    /// Elements on both sides of the end of a strip, a block and a piece.
    const PLACES: [usize; 7] = [0, STRIP - 1, STRIP, BLOCK + 1, PIECE - 1, PIECE + 70, PIECE + 130];

    fn finds_the_first_overflow<E: Float>(largest: E) {
        let infinity = E::from_wide(Real::from_f64(f64::INFINITY));
        let cases = [(2, Op::Sum), (MAX_STRIP_OPERANDS + 1, Op::Sum), (2, Op::Product)];
        let with_skips = |case| (0..=PLACES.len()).map(move |skipped| (case, skipped));
        for ((count, op), skipped) in cases.into_iter().flat_map(with_skips) {
            let mut operands = vec![vec![E::zeroed(); PIECE + 131]; count];
            for (index, &place) in PLACES.iter().enumerate() {
                operands[0][place] = largest;
                operands[count - 1][place] = largest;
                // An element that goes in as an infinity may come out as one.
                if index < skipped {
                    operands[index % count][place] = infinity;
                }
            }
            let mut operands = Vec::from_iter(operands.iter_mut().map(Vec::as_mut_slice));
            let found = fold(&mut operands, op, count);
            assert_eq!(found, PLACES.get(skipped).copied(), "{op:?} of {count}");
        }
    }

    #[test]
    fn an_overflow_is_found_wherever_it_is() {
        finds_the_first_overflow(f32::MAX);
        finds_the_first_overflow(f16::MAX);
    }
}
