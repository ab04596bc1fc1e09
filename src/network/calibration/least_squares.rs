//! Fits a few parameters by the method of Levenberg and Marquardt.

const MOST_STEPS: usize = 60;
/// The change in a parameter from which its derivative is taken.
const NUDGE: f64 = 1e-3;

/// The parameters near `start` with the least sum of squared `residuals`, and that sum.
pub(super) fn minimise(start: Vec<f64>, residuals: impl Fn(&[f64]) -> Vec<f64>) -> (Vec<f64>, f64) {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut here = residuals(&start);
    let mut damping = 1.0;
    let mut point = start;
    for _ in 0..MOST_STEPS {
        let slope = |axis: usize| -> Vec<f64> {
            let mut nudged = point.clone();
            nudged[axis] += NUDGE;
            residuals(&nudged).iter().zip(&here).map(|(new, old)| (new - old) / NUDGE).collect()
        };
        let slopes: Vec<_> = (0..point.len()).map(slope).collect();
        let equation =
            |a: &Vec<f64>| slopes.iter().map(|b| dot(a, b)).chain([-dot(a, &here)]).collect();
        let equations: Vec<Vec<f64>> = slopes.iter().map(equation).collect();
        let sum = dot(&here, &here);
        let better = (0..12).find_map(|_| {
            let step = solve(equations.clone(), damping);
            let next: Vec<_> =
                point.iter().zip(step).map(|(x, dx)| x + dx.clamp(-1.0, 1.0)).collect();
            let there = residuals(&next);
            let is_better = dot(&there, &there) < sum;
            damping *= if is_better { 0.3 } else { 4.0 };
            is_better.then_some((next, there))
        });
        let Some(better) = better else { break };
        (point, here) = better;
        if dot(&here, &here) > sum * (1.0 - 1e-5) {
            break;
        }
    }
    (point, dot(&here, &here))
}

/// Each row ends with its right-hand side. With `damping` added to its diagonal the matrix is
/// positive definite, so the elimination needs no pivoting.
fn solve(mut rows: Vec<Vec<f64>>, damping: f64) -> Vec<f64> {
    let size = rows.len();
    for at in 0..size {
        // Elimination only ever subtracts from this cell, so the damping can be added now.
        rows[at][at] += damping;
        let pivot = rows[at].clone();
        for (_, row) in rows.iter_mut().enumerate().filter(|row| row.0 != at) {
            let factor = row[at] / pivot[at];
            for (cell, above) in row.iter_mut().zip(&pivot) {
                *cell -= factor * above;
            }
        }
    }
    (0..size).map(|at| rows[at][size] / rows[at][at]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_finds_the_floor_of_rosenbrocks_valley() {
        let valley = |p: &[f64]| vec![10.0 * (p[1] - p[0] * p[0]), 1.0 - p[0]];
        let (point, _) = super::minimise(vec![-1.2, 1.0], valley);
        assert!(point.iter().all(|x| (x - 1.0).abs() < 1e-3), "{point:?}");
    }
}
