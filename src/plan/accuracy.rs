//! How far the times have been from measured steps, for each kind of job.

use serde::Serialize;

use super::{Framework, Workload};

/// The error of a step's time, on published runs that the fit did not see.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The median of |predicted / measured − 1|.
    pub median: f64,
    /// The error that nine in ten runs stay within.
    pub nine_in_ten: f64,
    /// Which runs those were.
    pub runs: &'static str,
}

impl Workload {
    /// The error that applies to this kind of job. `cargo bench --bench plan_fit` measures it.
    pub fn accuracy(&self) -> Accuracy {
        let is = |known: Framework| self.framework == Some(known);
        let (median, nine_in_ten, runs) = if self.model.experts().is_some() {
            match is(Framework::MEGATRON) {
                true => (0.14, 0.43, "Megatron's runs with evenly loaded experts"),
                false => (0.24, 0.61, "NVIDIA's runs with experts, predicted with no framework"),
            }
        } else if is(Framework::MEGATRON) {
            (0.06, 0.17, "Megatron's dense runs")
        } else if is(Framework::TORCHTITAN) {
            (0.14, 0.29, "torchtitan's runs, most of them compiled and on H100s of 500 W")
        } else if is(Framework::NANOTRON) {
            (0.13, 0.73, "nanotron's runs on up to 64 GPUs")
        } else if is(Framework::LLM_FOUNDRY) {
            (0.04, 0.12, "llm-foundry's runs, all with FSDP")
        } else {
            (0.17, 0.76, "the publisher that is predicted worst with no framework named")
        };
        Accuracy { median, nine_in_ten, runs }
    }
}
