//! The deterministic simulator: all actors on one thread, and all messages through an event queue.
//!
//! [`simulator`] runs the actors. [`schedule`] says when what they ask for comes to its end, with
//! [`transport`] for all that crosses the network.

mod hostility;
mod network;
mod outages;
mod ports;
mod queue;
mod random;
mod schedule;
mod simulator;
mod transport;

pub(crate) use hostility::Draws;
pub(crate) use simulator::{run, run_here};
