//! The rules of one worker. They read no clock, do no I/O and wait for no other actor.
//!
//! [`rules`] takes the trainer's calls and the other actors' messages, and [`checks`] has all that a plain
//! call is spared. [`calls`] follows each call from its start until the trainer has its reply, and
//! [`requests`] deals with the other actors. [`lifecycle`] has what happens at a crash.

mod call_table;
mod calls;
mod checkpoints;
mod checks;
mod crash_plan;
mod inbox;
mod lanes;
mod lifecycle;
mod losses;
mod messages;
mod replay;
mod replay_log;
mod requests;
mod rules;
mod spin;
mod split;
mod tables;
#[cfg(test)]
mod tests;

pub(crate) use call_table::Release;
pub(crate) use calls::Start;
pub(crate) use lifecycle::{MOST_RESTARTS, Relaunch, Survivor, WorkerReport};
pub(crate) use rules::WorkerRules;
