//! A run in one process as a series of attempts. There is only one, unless a crash restarts the job.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::storage::Storage;
use super::verdict::RunOutput;
use crate::diagnosis;
use crate::error::Result;
use crate::observe::ShardTrack;
use crate::settings::{Nanos, Settings};
use crate::worker::{MOST_RESTARTS, Relaunch, Survivor, WorkerReport};

/// What an engine needs to make one attempt.
pub(super) struct Attempt {
    /// The run's, with the number of workers that are left.
    pub settings: Arc<Settings>,
    pub storage: Arc<Storage>,
    /// Each worker's rank in the first attempt, by which the settings know it.
    pub places: Vec<usize>,
    /// In rank order, or empty in the first attempt.
    pub survivors: Vec<(Survivor, Relaunch)>,
}

pub(super) fn run(
    settings: &Arc<Settings>,
    attempt: impl FnMut(Attempt) -> RunOutput,
) -> Result<RunOutput> {
    let storage = Arc::new(Storage::open(settings)?);
    let output = repeat(settings.clone(), &storage, attempt);
    storage.close();
    Ok(output)
}

fn repeat(
    mut settings: Arc<Settings>,
    storage: &Arc<Storage>,
    mut attempt: impl FnMut(Attempt) -> RunOutput,
) -> RunOutput {
    let (mut places, mut survivors) = (Vec::from_iter(0..settings.workers), Vec::new());
    let (mut departed, mut shards) = (Vec::new(), Vec::new());
    // The last relaunch, and the crashes before the last one that found a new checkpoint.
    let (mut last, mut crashes_before) = (Relaunch::default(), 0);
    loop {
        let mut output = attempt(Attempt {
            settings: settings.clone(),
            storage: storage.clone(),
            places: places.clone(),
            survivors,
        });
        add_tracks(&mut shards, std::mem::take(&mut output.shards));
        let Some(now) = output.restarts_at else { return RunOutput { departed, shards, ..output } };

        let ready_at = |worker: &WorkerReport| worker.survivor.as_ref()?.ready_at;
        let latest = output.workers.iter().filter_map(ready_at).max();
        let version = storage.written();
        crashes_before = if version == last.version { crashes_before } else { last.crashes };
        let starts_at: Nanos = now.saturating_add(settings.restart_delay).max(latest.unwrap_or(0));
        last = Relaunch { crashes: last.crashes + 1, stopped_at: now, starts_at, version };
        if latest.is_none() || last.crashes - crashes_before == MOST_RESTARTS {
            for worker in &mut output.workers {
                worker.close(now);
            }
            let stalled = || diagnosis::too_many_restarts("job", MOST_RESTARTS, now);
            let error = if latest.is_none() { diagnosis::all_lost(now) } else { stalled() };
            return RunOutput { failure: Some(error), departed, shards, ..output };
        }

        let has_failed =
            |worker: &WorkerReport| worker.survivor.as_ref().is_some_and(|own| own.has_failed);
        if output.workers.iter().any(has_failed) {
            Arc::make_mut(&mut settings).max_restarts -= 1;
        }
        (places, survivors) = (Vec::new(), Vec::new());
        for mut worker in output.workers {
            if ready_at(&worker).is_some() {
                places.push(worker.place);
                survivors.extend(worker.survivor.map(|survivor| (*survivor, last)));
            } else {
                worker.close(now);
                departed.push(worker);
            }
        }
        if places.len() < settings.workers {
            Arc::make_mut(&mut settings).workers = places.len();
        }
    }
}

/// A shard has one track through all attempts.
fn add_tracks(all: &mut Vec<ShardTrack>, new: Vec<ShardTrack>) {
    let known = FxHashMap::from_iter(all.iter().map(|track| track.name.clone()).zip(0usize..));
    for track in new {
        match known.get(&track.name) {
            Some(&index) => all[index].spans.extend(track.spans),
            None => all.push(track),
        }
    }
}
