//! The hostile schedule that `explore` draws for a seed: who is late, who is slow, and how erratic.

use super::random::{Random, Stream};
use crate::settings::{Noise, Settings};

/// A late worker's messages are late by multiples of at least this many nanoseconds, so that an
/// ideal network has races too.
const LEAST_LATENCY: f64 = 25_000.0;
const MOST_DELAY: f64 = 1e6;
/// This is lower than the greatest delay, because a worker that polls for a slow one makes a call
/// each time, and the run would take too long to simulate.
const MOST_SLOWDOWN: f64 = 1e4;
const LONGEST_PAUSE: f64 = 1e3;

pub(crate) struct Draws {
    workers: Vec<WorkerFactors>,
    spread: Option<Noise>,
    /// The share of messages and costs that meet a pause.
    pauses: f64,
    random: Random,
}

struct WorkerFactors {
    delay: f64,
    slowdown: f64,
}

impl Draws {
    pub(crate) fn new(settings: &Settings) -> Draws {
        let mut random = Random::new(settings.seed, Stream::Hostility);
        let spread = random.pick([None, Some(0.5), Some(2.0)]).map(Noise::log_normal);
        let pauses = random.pick([0.0, 0.02, 0.2]);
        let factors = |_| {
            let delay = if random.chance(0.5) { random.log_uniform(MOST_DELAY) } else { 1.0 };
            let most = random.pick([1.0, 1.0, 1.0, 1.0, 10.0, 10.0, 10.0, MOST_SLOWDOWN]);
            WorkerFactors { delay, slowdown: random.log_uniform(most) }
        };
        Draws { workers: (0..settings.workers).map(factors).collect(), spread, pauses, random }
    }

    fn draw_variation(&mut self) -> f64 {
        let is_paused = self.random.chance(self.pauses);
        let pause = if is_paused { self.random.log_uniform(LONGEST_PAUSE) } else { 1.0 };
        pause * self.random.factor(self.spread.as_ref())
    }

    /// The latency of one of this worker's messages, in place of the `usual`.
    pub(super) fn latency(&mut self, rank: usize, usual: f64) -> f64 {
        let factor = self.workers[rank].delay * self.draw_variation();
        factor * if factor > 1.0 { usual.max(LEAST_LATENCY) } else { usual }
    }

    /// The factor on one of this worker's costs.
    pub(super) fn slowdown(&mut self, rank: usize) -> f64 {
        self.workers[rank].slowdown * self.draw_variation()
    }

    /// Roughly how many times longer the run is, so that random crashes can be as much rarer.
    pub(super) fn stretch(&self) -> f64 {
        let factors = self.workers.iter().flat_map(|factors| [factors.delay, factors.slowdown]);
        let worst = factors.fold(1.0, f64::max);
        worst * (1.0 + self.pauses * LONGEST_PAUSE / libm::log(LONGEST_PAUSE))
    }

    /// The schedule in words, a line each for the things that matter most.
    pub(crate) fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (rank, times) in worst(self.workers.iter().map(|factors| factors.delay)) {
            lines.push(format!("rank {rank} was late: its messages took {times} times as long"));
        }
        for (rank, times) in worst(self.workers.iter().map(|factors| factors.slowdown)) {
            lines.push(format!("rank {rank} was slow: it computed {times} times as long"));
        }
        if self.spread.is_some() {
            lines.push("the times of messages and costs varied at random".to_owned());
        }
        if self.pauses > 0.0 {
            lines.push(format!("{}% of messages and costs met a long pause", self.pauses * 100.0));
        }
        if lines.is_empty() { vec!["nobody was late or slow".to_owned()] } else { lines }
    }
}

/// The few ranks whose factors are largest and worth a mention, each with its factor as text.
fn worst(factors: impl Iterator<Item = f64>) -> impl Iterator<Item = (usize, String)> {
    let mut ranks: Vec<_> = factors.enumerate().filter(|&(_, factor)| factor >= 1.1).collect();
    ranks.sort_by(|a, b| b.1.total_cmp(&a.1));
    let shown = |factor: f64| format!("{factor:.0$}", usize::from(factor < 10.0));
    ranks.into_iter().take(4).map(move |(rank, factor)| (rank, shown(factor)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_the_workers_are_late_and_each_order_of_magnitude_is_as_likely() {
        let draws = Draws::new(&Settings { workers: 12_000, ..Settings::default() });
        let mut decades = [0usize; 6];
        for factors in draws.workers.iter().filter(|factors| factors.delay != 1.0) {
            decades[factors.delay.log10() as usize] += 1;
        }
        // Four standard deviations.
        assert!(decades.iter().all(|count| count.abs_diff(1000) < 122), "{decades:?}");
    }
}
