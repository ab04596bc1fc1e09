//! The rank-order fold behind every reduction.

use std::ops::Range;

use bytemuck::Zeroable;

use super::parallel::{self, BLOCK, PIECE};
use super::vector::{STRIP, combine, combine_plainly, vectorized};
use crate::number::{Arithmetic, Element, Number, Op};

/// The most parts that the processor can fetch ahead in at once.
const FEW: usize = 16;

/// Folds `parts`, which are equally long, in order, and writes the result over the first `copies`.
pub(crate) fn fold<E: Number>(mut parts: Vec<&mut [E]>, op: Op, copies: usize) {
    let len = parts.first().map_or(0, |part| part.len());
    if len <= PIECE {
        return fold_piece(&mut parts, op, copies);
    }
    let bytes = len * size_of::<E>() * parts.len();
    let mut chunks: Vec<_> = parts.into_iter().map(|part| part.chunks_mut(PIECE)).collect();
    let pieces = std::iter::from_fn(|| chunks.iter_mut().map(Iterator::next).collect());
    parallel::for_each(bytes, pieces, |mut piece: Vec<_>| fold_piece(&mut piece, op, copies));
}

fn fold_piece<E: Number>(parts: &mut [&mut [E]], op: Op, copies: usize) {
    let is_plain_sum = matches!(op, Op::Sum | Op::Mean) && parts.len() <= FEW;
    let done = if is_plain_sum { sum_strips(parts, op, copies) } else { 0 };
    let (first, others) = parts.split_first_mut().expect("there is a worker");
    let rest = &mut first[done..];
    // Half precision is folded in a wider copy, and the rest where the first operand is.
    let mut wide =
        vec![E::Wide::zeroed(); if E::DTYPE == E::Wide::DTYPE { 0 } else { rest.len().min(BLOCK) }];
    for (result, start) in rest.chunks_mut(BLOCK).zip((done..).step_by(BLOCK)) {
        let block = start..start + result.len();
        if const { size_of::<E>() == size_of::<E::Wide>() } {
            fold_block(bytemuck::cast_slice_mut(result), others, block.clone(), op);
        } else {
            let totals = &mut wide[..block.len()];
            combine(totals, result, |_, x| x.to_wide());
            fold_block(totals, others, block.clone(), op);
            combine(result, totals, |_, total| E::from_wide(total));
        }
        for other in &mut others[..copies - 1] {
            other[block.clone()].copy_from_slice(result);
        }
    }
}

/// Sums in registers, a strip of all parts at a time, which is one pass over the memory of each.
/// Returns the number of elements in those strips.
fn sum_strips<E: Number>(parts: &mut [&mut [E]], op: Op, copies: usize) -> usize {
    let strips = parts[0].len() / STRIP;
    vectorized(
        #[inline(always)]
        move || {
            for strip in 0..strips {
                let mut totals = [E::Wide::zeroed(); STRIP];
                combine_plainly(&mut totals, &parts[0].as_chunks::<STRIP>().0[strip], |_, x| {
                    x.to_wide()
                });
                for part in &parts[1..] {
                    let operand = &part.as_chunks::<STRIP>().0[strip];
                    combine_plainly(&mut totals, operand, |total, x| total.plus(x.to_wide()));
                }
                finish(&mut totals, op, parts.len());
                let mut result = [E::zeroed(); STRIP];
                combine_plainly(&mut result, &totals, |_, total| E::from_wide(total));
                for part in &mut parts[..copies] {
                    part.as_chunks_mut::<STRIP>().0[strip] = result;
                }
            }
        },
    );
    strips * STRIP
}

#[inline(always)]
fn finish<W: Number + Arithmetic>(totals: &mut [W], op: Op, operands: usize) {
    if const { W::DTYPE.is_float() } && op == Op::Mean {
        totals.iter_mut().for_each(|total| *total = total.over(operands));
    }
}

/// `totals` holds the first operand.
fn fold_block<E: Number>(totals: &mut [E::Wide], others: &[&mut [E]], block: Range<usize>, op: Op) {
    others.iter().for_each(|other| fold_in(totals, &other[block.clone()], op));
    vectorized(
        #[inline(always)]
        || finish(totals, op, others.len() + 1),
    );
}

/// Folds one more operand into `totals`.
pub(crate) fn fold_in<E: Number>(totals: &mut [E::Wide], operand: &[E], op: Op) {
    match op {
        Op::Sum | Op::Mean => combine(totals, operand, |total, x| total.plus(x.to_wide())),
        Op::Product => combine(totals, operand, |total, x| total.times(x.to_wide())),
        Op::Max => combine(totals, operand, |total, x| total.larger(x.to_wide())),
        Op::Min => combine(totals, operand, |total, x| total.smaller(x.to_wide())),
        _ if const { E::DTYPE.is_float() } => unreachable!("the worker refuses {op:?} on floats"),
        Op::BitOr => combine(totals, operand, |total, x| total.bit_or(x.to_wide())),
        Op::BitAnd => combine(totals, operand, |total, x| total.bit_and(x.to_wide())),
        Op::BitXor => combine(totals, operand, |total, x| total.bit_xor(x.to_wide())),
    }
}
