//! The coordinator: it gathers each collective, checks that the workers agree, and answers them.

mod checkpoints;
mod groups;
mod line_order;
mod meeting;
mod members;
mod newest;
mod outcome;
mod regrouping;
mod resizing;
mod rules;
mod tensors;
#[cfg(test)]
mod tests;

#[cfg(feature = "mpi")]
pub(crate) use line_order::{LineOrder, OutOfOrder};
pub(crate) use rules::Coordinator;
