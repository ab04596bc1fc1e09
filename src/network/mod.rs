//! The simulated network, as pure data and arithmetic. `docs/simulator.md` states the model.
//!
//! `description` is what a user says of a network, and `file` stores it. `link` and `nodes` have the
//! formulas for a transfer that is alone, and `topology` says which links it loads. `fabric` holds
//! the transfers that are under way, and `flows` shares the links between them. `calibration` fits
//! the formulas to measurements.

pub mod calibration;
mod description;
mod fabric;
mod file;
mod flows;
mod link;
mod nodes;
#[cfg(feature = "plan")]
mod together;
mod topology;
mod traffic;
mod usage;

pub use description::Network;
pub(crate) use fabric::Fabric;
pub use link::Link;
pub(crate) use link::Wire;
#[cfg(feature = "plan")]
pub(crate) use together::Together;
pub(crate) use topology::{Cost, Topology};
pub use traffic::AllreduceAlgorithm;
pub(crate) use traffic::{Pattern, Traffic};
pub use usage::LinkUsage;
