//! Looking for bugs by running a trainer many times in the simulator.

mod crashes;
mod determinism;
mod driver;
mod explore;
mod shrink;
mod subject;

pub use driver::{Explored, Search};
pub use subject::{Fingerprint, Purpose, Subject};
