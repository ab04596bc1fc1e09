//! The engines, as the types that a `Cluster` is generic over.

use std::fmt::Debug;
use std::sync::Arc;

use crate::engine::{self, Remains};
use crate::error::Result;
use crate::settings::Settings;
use crate::worker::Trainer;

/// Where a [`Cluster`](crate::Cluster)'s workers run: on [`Threads`], in the [`Sim`]ulator or under
/// [`Mpi`]. This trait is sealed.
pub trait Engine: Debug + Send + Sync + 'static + Launch {}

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

/// The engine of `Cluster::mpi`, which needs the Cargo feature `mpi`.
#[derive(Clone, Copy, Debug)]
pub struct Mpi;

impl Engine for Mpi {}
impl Launch for Mpi {
    #[cfg(feature = "mpi")]
    fn launch(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains> {
        engine::mpi::run(settings, trainer)
    }

    #[cfg(not(feature = "mpi"))]
    fn launch(_: &Arc<Settings>, _: Trainer<'_>) -> Result<Remains> {
        unreachable!("without the feature, there is no way to make such a cluster")
    }
}
