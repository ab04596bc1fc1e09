//! The engine that runs workers on threads, and sends messages straight to their mailboxes.

mod host;
mod run;
mod workers_host;

#[cfg(feature = "mpi")]
pub(super) use host::{Remote, ThreadHost};
pub(crate) use run::run;
