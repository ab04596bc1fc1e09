//! The deterministic simulator: all actors on one thread, and all messages through an event queue.

mod costs;
mod network;
mod profile;
mod random;
mod schedule;
mod simulator;

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread;

pub(crate) use self::profile::Profile;
use self::simulator::Simulator;
use super::crew::Crew;
use super::directory::mailboxes;
use super::{Remains, join, spawn};
use crate::collective::Coordinator;
use crate::error::Result;
use crate::settings::Settings;
use crate::worker::Trainer;

/// Runs on a new thread, so that the caller's runtime, pool or stack size makes no difference.
pub(crate) fn run(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains> {
    thread::scope(|scope| {
        spawn(scope, "trainyard-sim".into(), || run_here(settings, trainer)).and_then(join)
    })
}

pub(crate) fn run_here(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains> {
    let coordinator = Coordinator::new(settings)?;
    let (inlets, mailboxes) = mailboxes(settings.workers);
    let sim =
        Arc::new_cyclic(|sim: &Weak<Simulator>| Simulator::new(settings, inlets, sim.clone()));
    sim.directory.start(coordinator);
    let transport = sim.directory.transport();
    let mut crew = Crew::new(0, mailboxes, settings, &transport, trainer, Waker::noop().clone());
    sim.drive(&mut crew);
    let workers = crew.finish();
    let journal = std::mem::take(&mut *sim.journal.lock());
    let (tables, shards) = sim.directory.close();
    Ok(Remains { result: sim.ending.result(&workers), workers, tables, shards, journal })
}
