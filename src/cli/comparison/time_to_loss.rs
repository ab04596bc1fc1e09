//! How long a run takes to reach a loss, and how much of that figure is chance.
//!
//! The loss of stochastic gradient descent jumps up and down, so the first time that it dips below
//! a target is mostly luck. What is measured here is all the time that it spends above the target.
//! For a curve that only falls the two are the same. For a noisy one, a single point changes the
//! result by no more than the time between its neighbours.

use std::time::Duration;

/// Times that differ by less than this share are as good as each other.
const LEAST_GAP: f64 = 0.05;
/// A run is called level with another only if it is known to take at most this share longer.
const WIDEST_TIE: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
pub struct TimeToLoss {
    pub seconds: f64,
    /// How far chance may have moved `seconds`: about two standard errors.
    pub margin: f64,
}

/// A loss, and when the model had it.
#[derive(Clone, Copy)]
pub struct Reading {
    pub time: Duration,
    pub loss: f64,
}

/// What one curve gives.
struct Descent {
    seconds: f64,
    /// The time is a random number of rounds, each of a random length. Each adds to its variance.
    variance_of_count: f64,
    variance_of_lengths: f64,
}

impl Descent {
    /// The readings are in time order, and are taken to be joined by straight lines.
    fn of(curve: &[Reading], target: f64) -> Option<Self> {
        curve.last().filter(|last| last.loss <= target)?;
        let length = |[from, to]: &[Reading; 2]| (to.time - from.time).as_secs_f64();
        let mut seconds = curve[0].time.as_secs_f64();
        let mut rounds_above = 0.0;
        let mut crossings = 0.0;
        for round @ [from, to] in curve.array_windows() {
            let low = from.loss.min(to.loss);
            let high = from.loss.max(to.loss);
            let share_above = if high <= target {
                0.0
            } else if low > target {
                1.0
            } else {
                crossings += 1.0;
                1.0 - (target - low) / (high - low)
            };
            seconds += share_above * length(round);
            rounds_above += share_above;
        }
        let lengths = curve.array_windows().map(length);
        let mean_length = mean(lengths.clone());
        let length_variance = mean(lengths.map(|length| (length - mean_length).powi(2)));
        // A reading that is above the target with probability p adds p(1 - p) to the variance of
        // the number, and differs from the next reading with probability 2p(1 - p). So each crossing
        // adds a half, except for the one that every curve makes. That one may lie anywhere in its
        // round, which adds the variance of a uniform distribution.
        let count_variance = f64::max(crossings - 1.0, 0.0) / 2.0 + 1.0 / 12.0;
        let variance_of_count = count_variance * mean_length.powi(2);
        let variance_of_lengths = rounds_above * length_variance;
        Some(Self { seconds, variance_of_count, variance_of_lengths })
    }
}

impl TimeToLoss {
    /// The mean over the `curves` of one run under several seeds, or `None` if one of them ends
    /// above `target`.
    pub fn measure(curves: &[Vec<Reading>], target: f64) -> Option<Self> {
        let runs: Vec<_> =
            curves.iter().map(|curve| Descent::of(curve, target)).collect::<Option<_>>()?;
        let seconds = mean(runs.iter().map(|run| run.seconds));
        let pace = match runs.len() - 1 {
            0 => 2.0 * runs[0].variance_of_lengths.sqrt(),
            // One curve says little of rare crashes, so the spread of the times stands for them.
            freedom => {
                let squares = mean(runs.iter().map(|run| (run.seconds - seconds).powi(2)));
                student_t(freedom as f64) * (squares / freedom as f64).sqrt()
            }
        };
        // All seeds see the rows in one order, so the loss's own jumps do not average out.
        let count = 2.0 * mean(runs.iter().map(|run| run.variance_of_count)).sqrt();
        Some(Self { seconds, margin: libm::hypot(pace, count) })
    }

    /// Whether this time is longer than `other` by more than chance explains, and by enough to
    /// matter.
    pub fn is_clearly_longer_than(self, other: Self) -> bool {
        let chance = libm::hypot(self.margin, other.margin);
        self.seconds - other.seconds > chance.max(LEAST_GAP * self.seconds)
    }

    /// Whether the margins leave it open that this time is far longer than `other`.
    pub fn may_be_far_longer_than(self, other: Self) -> bool {
        let chance = libm::hypot(self.margin, other.margin);
        self.seconds - other.seconds + chance > WIDEST_TIE * other.seconds
    }
}

/// The mean of no values is 0.
pub fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1);
    values.sum::<f64>() / count as f64
}

/// The standard errors that hold 95% of a mean's chance, to within 5%.
fn student_t(degrees_of_freedom: f64) -> f64 {
    1.96 + 2.4 / degrees_of_freedom + 8.3 / degrees_of_freedom.powi(3)
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    /// The curve has one reading a second.
    fn measure(losses: &[f64], target: f64) -> Option<TimeToLoss> {
        let reading = |(second, &loss)| Reading { time: Duration::from_secs(second), loss };
        TimeToLoss::measure(&[(0..).zip(losses).map(reading).collect()], target)
    }

    #[test]
    fn a_falling_curve_is_timed_where_it_crosses_and_one_that_ends_above_is_not_timed() {
        assert_eq!(measure(&[9.0, 6.0, 2.0, 1.0], 3.0).unwrap().seconds, 1.75);
        assert!(measure(&[9.0, 2.0, 4.0], 3.0).is_none());
    }

    #[test]
    fn one_lucky_dip_or_late_spike_moves_the_time_by_under_two_readings() {
        let line: Vec<_> = (0..=100).rev().map(f64::from).collect();
        for (second, loss) in [(3, 0.0), (98, 100.0)] {
            let mut curve = line.clone();
            curve[second] = loss;
            assert!((measure(&curve, 20.0).unwrap().seconds - 80.0).abs() < 2.0);
        }
    }

    #[test]
    fn students_t_agrees_with_its_table() {
        for (freedom, t) in [(1.0, 12.706), (2.0, 4.303), (3.0, 3.182), (7.0, 2.365), (30.0, 2.042)]
        {
            assert!((student_t(freedom) / t - 1.0).abs() < 0.05, "{freedom}");
        }
    }

    #[test]
    fn the_margin_is_two_standard_deviations_of_repeated_runs() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut uniform = || f64::from(random.next_u32()) / f64::from(u32::MAX);
        // There is noise in the loss, then in the rounds' lengths, then in both.
        for (loss_noise, length_noise) in [(0.4, 0.0), (0.0, 2.0), (0.4, 2.0)] {
            let mut run = || {
                let mut time = Duration::ZERO;
                let reading = |round: u32| {
                    time += Duration::from_secs_f64(1.0 + length_noise * (uniform() - 0.5));
                    let loss = 1.0 - f64::from(round) / 200.0 + loss_noise * (uniform() - 0.5);
                    Reading { time, loss }
                };
                TimeToLoss::measure(&[(0..200).map(reading).collect()], 0.5).unwrap()
            };
            let runs: Vec<_> = (0..400).map(|_| run()).collect();
            let mean = |of: &dyn Fn(&TimeToLoss) -> f64| runs.iter().map(of).sum::<f64>() / 400.0;
            let seconds = mean(&|run| run.seconds);
            let deviation = mean(&|run| (run.seconds - seconds).powi(2)).sqrt();
            let ratio = mean(&|run| run.margin) / (2.0 * deviation);
            assert!((0.8..1.25).contains(&ratio), "{loss_noise} {length_noise}: {ratio}");
        }
    }
}
