//! The coordinator: it gathers each collective, checks that the workers agree, and answers them.

mod coordinator;
mod keeper;
mod meeting;
mod outcome;

pub(crate) use coordinator::Coordinator;
