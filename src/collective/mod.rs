//! The rules of collectives, for the coordinator and for the members that do without it under MPI.
//!
//! They read each collective's `Spec` in `protocol/verb.rs`, and not its name. What
//! members must agree on is in `protocol/agreement.rs`.

#![deny(clippy::wildcard_enum_match_arm)]

mod line_order;
mod resolve;
mod roles;

pub(crate) use line_order::{LineOrder, OutOfOrder};
pub(crate) use resolve::Resolver;
pub(crate) use roles::{Received, Roles};
