//! How to lay a transformer out on a cluster of GPUs, as `trainyard plan` finds it. Needs the Cargo
//! feature `plan`. `docs/plan.md` states the model, and how far to trust it.
//!
//! ```
//! use trainyard::Network;
//! use trainyard::plan::{self, Fixed, Gpu, Machines, Sizes, Transformer, Workload};
//!
//! let sizes = Sizes { layers: Some(4), hidden: Some(2048), ..Sizes::default() };
//! let workload = Workload::new(Transformer::gpt(sizes, 1024)?, Gpu::H100, 8, 1024);
//! let clusters = [Machines::new(2, Network::dgx_h100())];
//! let plan = plan::search(&workload, &clusters, Fixed::default(), |_| {})?;
//! let best = &plan.predictions[0];
//! assert!(best.fits && best.step_seconds < 1.0, "{}", best.layout);
//! # trainyard::Result::<()>::Ok(())
//! ```
//!
//! An error names a setting in backticks, such as `` `micro_batch` ``, so that a caller can put its
//! own name for that setting in its place.

// `choices` lists the layouts, and `search` drops those that `memory` rules out and orders the rest
// by the `formula`. `simulation` then runs the `trainer` on the best of them.
mod accuracy;
mod choices;
mod computing;
mod config;
mod counts;
mod crashes;
mod design;
mod fold;
mod formula;
mod framework;
mod gpu;
mod grid;
mod layout;
mod limits;
mod memory;
mod prediction;
mod probe;
mod schedule;
mod search;
mod simulation;
mod traffic;
mod trainer;
mod transformer;
mod workload;

pub use self::accuracy::Accuracy;
pub use self::choices::Fixed;
pub use self::crashes::{Checkpointing, Crashes};
pub use self::framework::Framework;
pub use self::gpu::{Gpu, Preset};
pub use self::layout::{Layout, Recompute, Sharding};
pub use self::limits::MAX_GPUS;
pub use self::memory::Memory;
pub use self::prediction::Prediction;
pub use self::search::{Plan, Shortfall, estimate, search};
pub use self::simulation::Times;
pub use self::transformer::{Sizes, Transformer};
pub use self::workload::{Machines, Measured, Precision, Workload};
