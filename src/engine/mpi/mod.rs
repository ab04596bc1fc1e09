//! The engine with one worker in each MPI process.
//!
//! Each process is a small threads engine. Its [`router`] passes what is for other processes to the
//! [`process`]'s one MPI thread, where a [`session`] carries it and agrees on the run's end.

mod backoff;
mod exchange;
mod frame;
mod loans;
mod pipe;
mod process;
mod quiescence;
mod router;
mod run;
mod session;

pub(crate) use process::Process;
pub(crate) use run::run;
