//! The optimisers' steps, as `torch.optim` takes them with its default settings.

use super::vector::{combine, vectorized};
use crate::number::{Number, Real};

const ADAGRAD_EPSILON: f64 = 1e-10;
const ADAM_BETAS: (f64, f64) = (0.9, 0.999);
const ADAM_EPSILON: f64 = 1e-8;

pub(crate) fn sgd<G: Number<Wide: Real>>(weights: &mut [G::Wide], gradient: &[G], rate: f64) {
    let rate = G::Wide::from_f64(rate);
    combine(weights, gradient, |w, g| w - rate * g.to_wide());
}

pub(crate) fn momentum<G: Number<Wide: Real>>(
    weights: &mut [G::Wide],
    velocity: &mut [G::Wide],
    gradient: &[G],
    rate: f64,
    momentum: f64,
) {
    let [rate, momentum] = [rate, momentum].map(G::Wide::from_f64);
    with_state(weights, velocity, gradient, |w, v, g| {
        *v = momentum * *v + g;
        w - rate * *v
    });
}

pub(crate) fn adagrad<G: Number<Wide: Real>>(
    weights: &mut [G::Wide],
    squares: &mut [G::Wide],
    gradient: &[G],
    rate: f64,
) {
    let [rate, epsilon] = [rate, ADAGRAD_EPSILON].map(G::Wide::from_f64);
    with_state(weights, squares, gradient, |w, sum, g| {
        *sum = *sum + g * g;
        w - rate * g / (sum.sqrt() + epsilon)
    });
}

/// `step` counts from 1.
pub(crate) fn adam<G: Number<Wide: Real>>(
    weights: &mut [G::Wide],
    [means, squares]: [&mut [G::Wide]; 2],
    gradient: &[G],
    rate: f64,
    step: u64,
) {
    let (first, second) = ADAM_BETAS;
    let bias = |beta| 1.0 - libm::pow(beta, step as f64);
    let [rate, root_bias, epsilon] =
        [rate / bias(first), bias(second).sqrt(), ADAM_EPSILON].map(G::Wide::from_f64);
    let [mean_gain, square_decay, square_gain] =
        [1.0 - first, second, 1.0 - second].map(G::Wide::from_f64);
    vectorized(
        #[inline(always)]
        || {
            for (((w, mean), square), g) in weights.iter_mut().zip(means).zip(squares).zip(gradient)
            {
                let g = g.to_wide();
                *mean = *mean + mean_gain * (g - *mean);
                *square = square_decay * *square + square_gain * g * g;
                *w = *w - rate * *mean / (square.sqrt() / root_bias + epsilon);
            }
        },
    );
}

/// Sets each weight to `rule(weight, state, gradient)`. The rule also updates the state.
fn with_state<G: Number>(
    weights: &mut [G::Wide],
    state: &mut [G::Wide],
    gradient: &[G],
    rule: impl Fn(G::Wide, &mut G::Wide, G::Wide) -> G::Wide,
) {
    vectorized(
        #[inline(always)]
        || {
            for ((w, state), g) in weights.iter_mut().zip(state).zip(gradient) {
                *w = rule(*w, state, g.to_wide());
            }
        },
    );
}
