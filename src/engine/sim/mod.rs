//! The deterministic simulator: all actors on one thread, and all messages through an event queue.

mod hostility;
mod network;
mod ports;
mod random;
mod schedule;
mod simulator;

pub(crate) use hostility::Hostility;
pub(crate) use simulator::{run, run_here};
