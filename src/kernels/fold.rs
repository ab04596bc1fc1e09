//! The fold behind every reduction. It combines the workers' buffers element by element and always
//! in rank order, so that the result has the same bits on every engine.

use std::ops::Range;

use bytemuck::Zeroable;

use super::parallel::{self, BLOCK, PIECE};
use super::vector::{STRIP, combine, combine_inline, vectorized};
use crate::number::{Arithmetic, Element, Number, Op};

/// The most operands that [`sum_strips`] takes. It reads all of them at once, and the CPU
/// can prefetch only about this many sequences of addresses.
const MAX_STRIP_OPERANDS: usize = 16;

/// Folds `operands`, which are equally long, in order. The result overwrites the first `copies` of
/// them, which must be at least one.
pub(crate) fn fold<E: Number>(mut operands: Vec<&mut [E]>, op: Op, copies: usize) {
    let len = operands.first().map_or(0, |operand| operand.len());
    if len <= PIECE {
        return fold_piece(&mut operands, op, copies);
    }
    let bytes = len * size_of::<E>() * operands.len();
    let mut chunks: Vec<_> =
        operands.into_iter().map(|operand| operand.chunks_mut(PIECE)).collect();
    let pieces = std::iter::from_fn(|| chunks.iter_mut().map(Iterator::next).collect());
    parallel::for_each(bytes, pieces, |mut piece: Vec<_>| fold_piece(&mut piece, op, copies));
}

fn fold_piece<E: Number>(operands: &mut [&mut [E]], op: Op, copies: usize) {
    let is_small_sum = matches!(op, Op::Sum | Op::Mean) && operands.len() <= MAX_STRIP_OPERANDS;
    let done = if is_small_sum { sum_strips(operands, op, copies) } else { 0 };
    let (first, others) = operands.split_first_mut().expect("there is a worker");
    let rest = &mut first[done..];
    // Half precision is folded in an `f32` buffer. Other types are folded in place, in the first
    // operand, and need no buffer.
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

/// Sums `STRIP` elements of every operand at a time, with the totals in registers, so that memory
/// is passed over once. Returns how many elements it did: those after the last whole strip are
/// left.
fn sum_strips<E: Number>(operands: &mut [&mut [E]], op: Op, copies: usize) -> usize {
    let strips = operands[0].len() / STRIP;
    vectorized(
        #[inline(always)]
        move || {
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
                for operand in &mut operands[..copies] {
                    operand.as_chunks_mut::<STRIP>().0[strip] = result;
                }
            }
        },
    );
    strips * STRIP
}

#[inline(always)]
fn divide_if_mean<W: Number + Arithmetic>(totals: &mut [W], op: Op, count: usize) {
    if const { W::DTYPE.is_float() } && op == Op::Mean {
        for total in totals {
            *total = total.divided_by(count);
        }
    }
}

/// Folds the range `block` of each of `others` into `totals`, which starts as the first operand.
fn fold_block<E: Number>(totals: &mut [E::Wide], others: &[&mut [E]], block: Range<usize>, op: Op) {
    for other in others {
        fold_in(totals, &other[block.clone()], op);
    }
    vectorized(
        #[inline(always)]
        || divide_if_mean(totals, op, others.len() + 1),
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
