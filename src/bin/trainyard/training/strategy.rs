//! The five ways to train one model on many workers: their names, and what each does in words.

use std::fmt;

use serde::Serialize;

use super::settings::Settings;
use crate::units::show_workers;

/// How workers combine what they learn.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    Allreduce,
    Bsp,
    Ssp,
    Async,
    Local,
}

impl Strategy {
    pub const ALL: [Self; 5] = [Self::Allreduce, Self::Bsp, Self::Ssp, Self::Async, Self::Local];

    /// What a run of this strategy is called.
    pub fn title(self, workers: usize) -> String {
        format!("{self} on {}", show_workers(workers))
    }

    /// What the strategy does, in a line.
    pub fn describe(self, settings: &Settings) -> String {
        let Settings { staleness, round, .. } = settings;
        match self {
            Self::Allreduce => "workers sum their gradients at every step".into(),
            Self::Bsp => {
                "a parameter server applies a step once every worker has sent its part".into()
            }
            Self::Ssp => {
                format!("a parameter server lets workers run up to {staleness} steps ahead")
            }
            Self::Async => {
                "a parameter server lets workers run freely, so the fast ones do more".into()
            }
            Self::Local => {
                format!("workers train alone and average their models every {round} steps")
            }
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
