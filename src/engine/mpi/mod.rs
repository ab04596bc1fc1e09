//! The engine with one worker in each MPI process.
//!
//! Each process is a small threads engine. Its [`router`] passes what is for other processes to the
//! run's [`session`], which carries it and agrees on the run's end. Collectives need no coordinator:
//! their members agree among themselves in [`meetings`], and send each other the data. [`progress`]
//! says which thread calls MPI when.

mod agreed;
mod commands;
mod exchange;
mod failure;
mod frame;
mod loans;
mod meetings;
mod pipe;
mod process;
mod progress;
mod quiescence;
mod requests;
mod router;
mod run;
mod session;
mod slices;

pub(crate) use process::Process;
pub(crate) use run::run;
