//! The coordinator: it gathers each collective, checks that the workers agree, and answers them.

mod checkpoints;
mod gathering;
mod meeting;
mod members;
mod newest;
mod regrouping;
mod resizing;
mod rules;
mod tensors;
#[cfg(test)]
mod tests;

pub(crate) use rules::Coordinator;
