//! Shuffled batches that are a function of the step.

use crate::api::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::number::mix;

/// This is far more rows than fit a step, and few enough that their list can be allocated.
const LARGEST_BATCH: usize = 1 << 28;
const FEISTEL_ROUNDS: u64 = 8;

/// Shuffled batches that are a function of the step, so there is nothing to checkpoint.
///
/// Each epoch takes every row once, in a new order; its last batch may be short. The whole batch is
/// the same on any number of workers and in every release. Memory does not grow with the rows.
///
/// ```
/// use trainyard::{Cluster, Sampler};
///
/// let sampler = Sampler::new(1000, 6, 42)?;
/// let batch = |workers| Cluster::simulated(workers).run(async |w| Ok(sampler.rows(&w, 7)));
/// assert_eq!(batch(4)?.outputs().concat(), batch(1)?.outputs()[0]);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    rows: usize,
    batch: usize,
    seed: u64,
}

impl Sampler {
    /// Batches of `batch` rows among `0..rows`, counted over all workers.
    ///
    /// # Errors
    /// `InvalidInput` if `rows` or `batch` is 0, and `Limit` for batches of over 2²⁸ rows.
    pub fn new(rows: usize, batch: usize, seed: u64) -> Result<Self> {
        let asked = || format!("a sampler of {rows} rows in batches of {batch}");
        match batch.min(rows) {
            0 => Err(Error::invalid(format!("{} was asked for; both must be at least 1", asked()))),
            batch @ ..=LARGEST_BATCH => Ok(Sampler { rows, batch, seed }),
            _ => Err(Error::new(
                ErrorKind::Limit,
                format!("{}: the limit is {LARGEST_BATCH}", asked()),
            )),
        }
    }

    /// The number of batches that take every row once.
    pub fn steps_per_epoch(&self) -> u64 {
        self.rows.div_ceil(self.batch) as u64
    }

    /// This worker's [`share`](Worker::share) of that step's batch. Steps count from 0, through all epochs.
    pub fn rows(&self, worker: &Worker, step: u64) -> Vec<usize> {
        let (epoch, place) = (step / self.steps_per_epoch(), step % self.steps_per_epoch());
        let first = place as usize * self.batch;
        let key = mix(mix(self.seed).wrapping_add(epoch));
        let own = worker.share(self.batch.min(self.rows - first));
        own.map(|index| self.shuffled(key, first + index)).collect()
    }

    /// A Feistel network permutes the numbers of an even count of bits. Applying it until the result
    /// is a row again permutes the rows (Black and Rogaway, 2002).
    fn shuffled(&self, key: u64, index: usize) -> usize {
        // With fewer bits, some orders of a few rows would be likelier than others.
        let half = (self.rows.ilog2() / 2 + 1).max(3);
        let mask = (1 << half) - 1;
        let mut number = index as u64;
        loop {
            let (mut left, mut right) = (number >> half, number & mask);
            for round in 0..FEISTEL_ROUNDS {
                (left, right) = (right, left ^ (mix(key ^ (right << 8 | round)) & mask));
            }
            number = left << half | right;
            if number < self.rows as u64 {
                return number as usize;
            }
        }
    }
}
