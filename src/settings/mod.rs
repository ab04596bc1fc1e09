//! The settings of a run and of its tables, as plain data.

mod crash;
mod faults;
mod numbers;
mod outage;
mod recovery;
mod run;
mod scale;
mod table;
mod uniform;
mod updater;
mod warnings;

pub use crash::Crash;
pub(crate) use crash::Trigger;
pub(crate) use faults::{Fault, Faults, Stage, Target};
pub(crate) use numbers::{Nanos, check_factor, check_rank, nanos, share};
pub use outage::Outage;
pub use recovery::Recovery;
pub(crate) use run::{FiniteCheck, Settings};
pub(crate) use scale::Scale;
pub use table::Consistency;
pub(crate) use table::TableSpec;
pub(crate) use uniform::Uniform;
pub(crate) use updater::Rule;
pub use updater::Updater;
pub(crate) use warnings::{Warnings, warn};

pub use crate::network::{AllreduceAlgorithm, Network};
pub(crate) use crate::noise::Distribution;
pub use crate::noise::Noise;
