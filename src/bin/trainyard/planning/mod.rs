//! `trainyard plan`: how to lay a transformer out on a cluster of GPUs. `docs/plan.md` states the
//! model.
//!
//! `search` lists the layouts, drops those that `memory` rules out, and orders the rest by
//! `estimate`. `simulation` then runs the `trainer` on the best of them.

mod answer;
mod args;
mod command;
mod computing;
mod config;
mod crashes;
mod estimate;
mod gpu;
mod grid;
mod job;
mod layout;
mod memory;
mod outcome;
mod schedule;
mod search;
mod simulation;
mod traffic;
mod trainer;
mod transformer;

pub use self::args::Args;
pub use self::command::run;
