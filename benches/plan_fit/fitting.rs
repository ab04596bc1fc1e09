//! Robust least squares on the logarithm of predicted over measured.

use trainyard::Result;
use trainyard::plan::{Framework, Gpu, Workload};

use crate::runs::Published;

const ROUNDS: usize = 10;
/// The change in a constant's logarithm that gives its slope, and the most of one round.
const NUDGE: f64 = 0.02;
const LONGEST_STEP: f64 = 0.4;
/// A run that misses by this share counts half.
const OUTLIER: f64 = 0.1;
/// It keeps a constant where it is if the runs say nothing of it.
const DAMPING: f64 = 0.01;
const SWEEPS: usize = 100;

#[derive(Clone, Copy)]
pub struct Constants {
    pub framework: Framework,
    /// The matrix share of a B200 and a GB200.
    pub blackwell_share: f64,
}

/// One that is free in a fit.
#[derive(Clone, Copy)]
pub struct Constant {
    pub name: &'static str,
    /// The values that its meaning allows.
    pub range: [f64; 2],
    pub place: fn(&mut Constants) -> &mut f64,
}

impl Constants {
    pub fn of(framework: Framework) -> Self {
        Self { framework, blackwell_share: Gpu::B200.matrix_share }
    }

    pub fn apply(self, run: &Published) -> Workload {
        let mut job = run.job.clone();
        job.framework = Some(self.framework);
        if job.gpu.peak >= Gpu::B200.peak {
            job.gpu.matrix_share = self.blackwell_share;
        }
        job
    }

    pub fn show(mut self, free: &[Constant]) -> String {
        let show = |constant: &Constant| {
            let name = constant.name.rsplit('.').next().unwrap_or_default().trim();
            format!("{name} {:.4}", (constant.place)(&mut self))
        };
        free.iter().map(show).collect::<Vec<_>>().join(", ")
    }
}

/// `ratio` is `None` for a run that lacks the measurement. The fit starts from the middle of each
/// range, so that what is shipped, which has seen all runs, gives it no hint.
pub fn fit(
    mut constants: Constants,
    free: &[Constant],
    runs: &[&Published],
    ratio: fn(&Published, Constants) -> Result<Option<f64>>,
    weight: impl Fn(&Published) -> f64,
) -> Result<Constants> {
    for constant in free {
        *(constant.place)(&mut constants) = (constant.range[0] * constant.range[1]).sqrt();
    }
    let weights: Vec<_> = runs.iter().map(|run| weight(run)).collect();
    for _ in 0..if free.is_empty() { 0 } else { ROUNDS } {
        // These are the normal equations of a step of Gauss and Newton.
        let mut matrix = vec![vec![0.0; free.len()]; free.len()];
        let mut gradient = vec![0.0; free.len()];
        for (run, weight) in runs.iter().zip(&weights) {
            let Some(here) = ratio(run, constants)? else { continue };
            let mut slopes = Vec::new();
            for constant in free {
                let mut nudged = constants;
                *(constant.place)(&mut nudged) *= (-NUDGE).exp();
                slopes.push((here / ratio(run, nudged)?.unwrap_or(here)).ln() / NUDGE);
            }
            let weight = weight / (1.0 + (here.ln() / OUTLIER).powi(2));
            for (row, slope) in slopes.iter().enumerate() {
                gradient[row] += weight * slope * here.ln();
                for (column, other) in slopes.iter().enumerate() {
                    matrix[row][column] += weight * slope * other;
                }
            }
        }
        step(&mut constants, free, &matrix, &gradient);
    }
    Ok(constants)
}

/// Solves for one constant at a time, which keeps each within its range.
fn step(constants: &mut Constants, free: &[Constant], matrix: &[Vec<f64>], gradient: &[f64]) {
    let mut steps = vec![0.0; free.len()];
    for row in (0..free.len()).cycle().take(SWEEPS * free.len()) {
        let value = *(free[row].place)(constants);
        let [least, most] =
            free[row].range.map(|end| (end / value).ln().clamp(-LONGEST_STEP, LONGEST_STEP));
        let pull: f64 = matrix[row].iter().zip(&steps).map(|(entry, step)| entry * step).sum();
        let change = (gradient[row] + pull + DAMPING * steps[row]) / (matrix[row][row] + DAMPING);
        steps[row] = (steps[row] - change).clamp(least, most);
    }
    for (constant, step) in free.iter().zip(steps) {
        let value = (constant.place)(constants);
        *value = (*value * step.exp()).clamp(constant.range[0], constant.range[1]);
    }
}
