//! One step of a table's updater on some of its cells.

use std::ops::Range;

use super::sum::SumPart;
use crate::kernels::update;
use crate::kernels::vector::{combine, combine_long};
use crate::number::{Arithmetic, Float, Number, Real};
use crate::settings::Rule;

/// Neighbouring cells of a shard.
pub(super) struct Cells<'a, E: Number> {
    pub values: &'a mut [E],
    /// The master weights of a half-precision table, then the updater's first and second state.
    /// Each is empty where it is not needed.
    pub state: [&'a mut [E::Wide]; 3],
}

impl<'a, E: Number> Cells<'a, E> {
    pub fn part(&mut self, range: Range<usize>) -> Cells<'_, E> {
        let state =
            self.state.each_mut().map(|state| state.get_mut(range.clone()).unwrap_or_default());
        Cells { values: &mut self.values[range], state }
    }

    /// Takes up to `len` cells off the front, unless none are left.
    pub fn split_off(&mut self, len: usize) -> Option<Cells<'a, E>> {
        fn front<'a, T>(cells: &mut &'a mut [T], len: usize) -> &'a mut [T] {
            cells.split_off_mut(..len.min(cells.len())).unwrap_or_default()
        }
        let values = front(&mut self.values, len);
        let state = self.state.each_mut().map(|state| front(state, len));
        (!values.is_empty()).then_some(Cells { values, state })
    }
}

pub(super) fn add<E: Number>(values: &mut [E], block: SumPart<'_, E>) {
    match block {
        SumPart::Plain(delta) => {
            combine_long(values, delta, |w, g| E::from_wide(w.to_wide().plus(g.to_wide())))
        }
        SumPart::Summed(delta) => combine(values, delta, |w, g| E::from_wide(w.to_wide().plus(g))),
    }
}

/// A step of an updater other than `add`.
pub(super) struct OptimiserStep<'a> {
    pub rule: Rule,
    pub rate: f64,
    pub width: usize,
    /// Adam's count for each row of the shard, this step included.
    pub steps: &'a [u64],
}

impl OptimiserStep<'_> {
    /// `start` is the place of `cells` in the shard.
    pub fn take<E: Float>(&self, cells: Cells<'_, E>, gradient: SumPart<'_, E>, start: usize) {
        let Cells { values, state: [master, first, second] } = cells;
        // Without a master copy, the values are of the wide type themselves.
        let weights =
            if master.is_empty() { bytemuck::cast_slice_mut(&mut *values) } else { &mut *master };
        match gradient {
            SumPart::Plain(gradient) => self.descend(weights, [first, second], gradient, start),
            SumPart::Summed(gradient) => self.descend(weights, [first, second], gradient, start),
        }
        combine(values, master, |_, weight| E::from_wide(weight));
    }

    fn descend<G: Number<Wide: Real>>(
        &self,
        weights: &mut [G::Wide],
        [first, second]: [&mut [G::Wide]; 2],
        gradient: &[G],
        start: usize,
    ) {
        match self.rule {
            Rule::Add => unreachable!("adding is no descent"),
            Rule::Sgd => update::sgd(weights, gradient, self.rate),
            Rule::Momentum(momentum) => {
                update::momentum(weights, first, gradient, self.rate, momentum)
            }
            Rule::Adagrad => update::adagrad(weights, first, gradient, self.rate),
            Rule::Ftrl { beta, l1, l2 } => {
                update::ftrl(weights, [first, second], gradient, [self.rate, beta, l1, l2])
            }
            Rule::Adam | Rule::AdamW(_) => {
                if let Rule::AdamW(decay) = self.rule {
                    update::decay(weights, self.rate, decay);
                }
                let mut row = start / self.width;
                let end = start + gradient.len();
                // Neighbouring rows with the same count share its bias correction.
                for alike in self.steps[row..end.div_ceil(self.width)].chunk_by(|a, b| a == b) {
                    let from = (row * self.width).saturating_sub(start);
                    row += alike.len();
                    let at = from..(row * self.width).min(end) - start;
                    let moments = [&mut first[at.clone()], &mut second[at.clone()]];
                    let weights = &mut weights[at.clone()];
                    update::adam(weights, moments, &gradient[at], self.rate, alike[0]);
                }
            }
        }
    }
}
