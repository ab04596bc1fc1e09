//! The rank-order fold behind every reduction.

use bytemuck::Zeroable;

use super::parallel::{self, BLOCK, PIECE};
use super::vector::combine;
use crate::number::{Arithmetic, Number, Op};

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
    let len = parts.first().map_or(0, |part| part.len());
    let count = parts.len();
    let mut totals = [E::Wide::zeroed(); BLOCK];
    for start in (0..len).step_by(BLOCK) {
        let block = start..len.min(start + BLOCK);
        let totals = &mut totals[..block.len()];
        combine(totals, &parts[0][block.clone()], |_, x| x.to_wide());
        for part in &parts[1..] {
            fold_in(totals, &part[block.clone()], op);
        }
        let (first, others) = parts[..copies].split_first_mut().expect("a result is wanted");
        let result = &mut first[block.clone()];
        if const { E::DTYPE.is_float() } && op == Op::Mean {
            combine(result, totals, |_, total| E::from_wide(total.over(count)));
        } else {
            combine(result, totals, |_, total| E::from_wide(total));
        }
        for other in others {
            other[block.clone()].copy_from_slice(result);
        }
    }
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
