//! The engines, as the types that a `Cluster` is generic over.

use std::fmt::Debug;
use std::sync::Arc;

use crate::engine::{RunOutput, Trainer};
use crate::error::Result;
use crate::settings::Settings;

/// Where a [`Cluster`](crate::Cluster)'s workers run: on [`Threads`], in the [`Sim`]ulator or under
/// [`Mpi`], or on one of them that is chosen at run time ([`Dynamic`]). This trait is sealed.
pub trait Engine: Debug + Send + Sync + 'static + Sealed {}

/// It cannot be named outside the crate.
pub trait Sealed {}

/// The engine of [`Cluster::threads`](crate::Cluster::threads).
#[derive(Clone, Copy, Debug)]
pub struct Threads;

/// The engine of [`Cluster::simulated`](crate::Cluster::simulated).
#[derive(Clone, Copy, Debug)]
pub struct Sim;

/// The engine of `Cluster::mpi`, which needs the Cargo feature `mpi`.
#[derive(Clone, Copy, Debug)]
pub struct Mpi;

/// The engine of a cluster that is picked by a flag, from
/// [`Cluster::into_dynamic`](crate::Cluster::into_dynamic).
#[derive(Clone, Copy, Debug)]
pub struct Dynamic;

macro_rules! engines {
    ($($engine:ty),*) => {$(
        impl Sealed for $engine {}
        impl Engine for $engine {}
    )*};
}
engines!(Threads, Sim, Mpi, Dynamic);

/// An engine as a value: the function that makes one run.
pub(super) type Launcher = fn(&Arc<Settings>, Trainer<'_>) -> Result<RunOutput>;
