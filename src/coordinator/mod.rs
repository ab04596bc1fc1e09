//! The coordinator: it gathers each collective, checks that the workers agree, and answers them.

mod checkpoints;
mod groups;
mod line_order;
mod meeting;
mod outcome;
mod rules;
#[cfg(test)]
mod tests;

pub(crate) use rules::Coordinator;
