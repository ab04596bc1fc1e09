//! The deterministic simulator: all actors on one thread, and all messages through an event queue.

mod costs;
mod network;
mod profile;
mod random;
mod schedule;
mod simulator;

use std::sync::{Arc, Weak};
use std::thread;

pub(crate) use self::profile::Profile;
use self::simulator::Simulator;
use super::directory::mailboxes;
use super::{Remains, crew, join, spawn};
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
    let workers = crew::run(0, mailboxes, settings, sim.clone(), trainer, |crew| sim.drive(crew));
    let journal = std::mem::take(&mut *sim.journal.lock());
    let (tables, shards) = sim.directory.close();
    Ok(Remains { result: sim.ending.result(&workers), workers, tables, shards, journal })
}
