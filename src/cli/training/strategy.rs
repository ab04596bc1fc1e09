//! The five ways to train one model on many workers: their names, and what each does in words.

use std::fmt;

use serde::Serialize;

use self::Strategy::*;
use super::args::TrainingArgs;
use crate::cli::units::show_count;

/// How workers combine what they learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    Allreduce,
    Bsp,
    Ssp,
    Async,
    Local,
}

impl Strategy {
    pub const ALL: [Self; 5] = [Allreduce, Bsp, Ssp, Async, Local];

    /// What a run of this strategy is called.
    pub fn title(self, workers: usize) -> String {
        format!("{self} on {}", show_count(workers, "worker"))
    }

    /// What the strategy does, in a line.
    pub fn describe(self, args: &TrainingArgs) -> String {
        let TrainingArgs { staleness, average_every: round, .. } = args;
        match self {
            Allreduce => "workers sum their gradients at every step".into(),
            Bsp => "a parameter server applies a step once every worker has sent its part".into(),
            Ssp => format!("a parameter server lets workers run up to {staleness} steps ahead"),
            Async => "a parameter server lets workers run freely, so the fast ones do more".into(),
            Local => format!("workers train alone and average their models every {round} steps"),
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
