//! The optimisers' steps, as `torch.optim` takes them with its default settings, and FTRL's.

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

/// Shrinks the weights, as AdamW does before Adam's step.
pub(crate) fn decay<W: Real>(weights: &mut [W], rate: f64, decay: f64) {
    let factor = W::from_f64(1.0 - rate * decay);
    for w in weights {
        *w = *w * factor;
    }
}

/// The states are the paper's z and n. The paper works a weight out when it is next needed; here
/// that is done at once, which gives the same.
pub(crate) fn ftrl<G: Number<Wide: Real>>(
    weights: &mut [G::Wide],
    [sums, squares]: [&mut [G::Wide]; 2],
    gradient: &[G],
    [alpha, beta, l1, l2]: [f64; 4],
) {
    let [zero, alpha, beta, l1, l2] = [0.0, alpha, beta, l1, l2].map(G::Wide::from_f64);
    for (((w, z), n), g) in weights.iter_mut().zip(sums).zip(squares).zip(gradient) {
        let g = g.to_wide();
        let earlier_root = n.sqrt();
        *n = *n + g * g;
        *z = *z + g - (n.sqrt() - earlier_root) / alpha * *w;
        let shrunk = if *z < zero { *z + l1 } else { *z - l1 };
        let is_within_l1 = zero - l1 <= *z && *z <= l1;
        *w = if is_within_l1 { zero } else { (zero - shrunk) / ((beta + n.sqrt()) / alpha + l2) };
    }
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
