//! Random draws that are the same on every machine.
//!
//! The distributions are written out over `libm`, since the platform's `exp` and `log` vary.

use std::f64::consts::TAU;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use crate::settings::{Distribution, Noise};

/// What draws are for. Each purpose has a stream of its own, so that turning one on leaves the
/// others' draws as they were.
#[derive(Clone, Copy)]
pub(super) enum Stream {
    Noise,
    Crashes,
    Jitter,
    Hostility,
}

pub(super) struct Random(ChaCha8Rng);

impl Random {
    pub fn new(seed: u64, purpose: Stream) -> Random {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(purpose as u64);
        Random(generator)
    }

    /// A uniform draw between 0 and 1, both excluded.
    pub fn uniform(&mut self) -> f64 {
        ((self.0.next_u64() >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.uniform() < probability
    }

    pub fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[(self.uniform() * N as f64) as usize % N]
    }

    /// A draw from 1 to `most`, with each order of magnitude as likely as any other.
    pub fn log_uniform(&mut self, most: f64) -> f64 {
        libm::pow(most, self.uniform())
    }

    /// An exponential draw with mean 1.
    pub fn exponential(&mut self) -> f64 {
        -libm::log(self.uniform())
    }

    /// A draw from `noise`, or 1 without any.
    pub fn factor(&mut self, noise: Option<&Noise>) -> f64 {
        match noise.map(|noise| noise.0) {
            None => 1.0,
            Some(Distribution::Exponential) => self.exponential(),
            Some(Distribution::LogNormal { sigma }) => {
                // This is the transform of Box and Muller.
                let normal = (2.0 * self.exponential()).sqrt() * libm::cos(TAU * self.uniform());
                libm::exp(sigma * (normal - sigma / 2.0))
            }
        }
    }
}
