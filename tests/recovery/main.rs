//! Crashes, restarts and replay, and what a trainer that cannot be replayed is told.

#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod loading_ahead;
mod outages;
mod regroup;
mod regroup_tables;
mod replay;
mod restart;
mod straying;
mod trainers;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use trainyard::{ErrorKind, Result, Run, Worker};

/// Counts what really happened on each rank, over all its lives.
#[derive(Default)]
struct Tally([AtomicU64; 10]);

impl Tally {
    /// Returns the count before this one.
    fn count(&self, w: &Worker) -> u64 {
        self.0[w.id()].fetch_add(1, Relaxed)
    }

    fn of(&self, workers: usize) -> Vec<u64> {
        self.0[..workers].iter().map(|count| count.load(Relaxed)).collect()
    }
}

fn restarts<T>(run: &Run<T>) -> Vec<u32> {
    run.workers().iter().map(|worker| worker.restarts).collect()
}

/// The rounds that are left, for a trainer whose only state is the number of rounds done.
async fn rounds(w: &Worker, total: u64) -> Result<std::ops::Range<u64>> {
    Ok(w.load_checkpoint::<u64, ()>().await?.map_or(0, |(done, ())| done)..total)
}

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// `None` if the call has failed for a lost worker.
fn unless_lost<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WorkerLost => Ok(None),
        other => other.map(Some),
    }
}
