//! The C interfaces of Multiverso and Rabit, as `include/trainyard.h` declares them.
//!
//! C calls block and a trainer is async, so a [`world`] runs a trainer that does whatever its C
//! caller's [`session`] asks of it. [`boundary`] checks what comes from C and turns errors into an
//! exit.
//!
//! Every exported function that takes a pointer has the same contract: the pointer is null, or
//! valid for the size that comes with it.

mod arguments;
mod boundary;
mod launch;
mod multiverso;
mod rabit;
mod session;
mod world;

/// A failure is only ever printed, so its text is all that matters.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
