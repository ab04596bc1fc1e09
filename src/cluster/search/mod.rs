//! Looking for bugs by running a trainer many times in the simulator.

mod crashes;
mod determinism;
mod driver;
mod explore;

pub use driver::Explored;
