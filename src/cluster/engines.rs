//! The engines, as the types that a `Cluster` is generic over.

use std::sync::Arc;

use crate::engine::{self, Remains};
use crate::error::Result;
use crate::settings::Settings;
use crate::worker::Trainer;

/// Where a [`Cluster`](crate::Cluster)'s workers run. This trait is sealed.
pub trait Engine: Launch {}

/// How an [`Engine`] starts. It cannot be named outside the crate.
pub trait Launch {
    fn launch(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains>;
}

/// The engine of [`Cluster::threads`](crate::Cluster::threads).
#[derive(Clone, Copy, Debug)]
pub struct Threads;

impl Engine for Threads {}
impl Launch for Threads {
    fn launch(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains> {
        engine::threads::run(settings, trainer)
    }
}

/// The engine of [`Cluster::simulated`](crate::Cluster::simulated).
#[derive(Clone, Copy, Debug)]
pub struct Sim;

impl Engine for Sim {}
impl Launch for Sim {
    fn launch(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains> {
        engine::sim::run(settings, trainer)
    }
}
