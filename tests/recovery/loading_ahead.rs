//! Trainers that load their batches ahead, and so carry a load or its result over a checkpoint.

use crate::common::{local_engines, ms};
use futures::{StreamExt, stream};
use std::{collections::VecDeque, time::Duration};
use trainyard::{Cluster, Crash, Delay, Op, Recovery, Result, Worker};

const ROUNDS: u64 = 4;
/// Two workers each add the number of every round.
const TOTAL: u64 = ROUNDS * (ROUNDS - 1);
/// A load ends before the next call does, within its round, or some rounds later.
const LOAD_TIMES: [Duration; 3] = [Duration::from_micros(1), Duration::from_micros(70), ms(3)];

fn load(w: &Worker, time: Duration, batch: u64) -> Delay<u64> {
    w.compute(time, move || batch)
}

async fn resume(w: &Worker) -> Result<u64> {
    Ok(w.load_checkpoint().await?.map_or(0, |(total, ())| total))
}

/// It has the next batch in hand at each checkpoint.
async fn double_buffered(w: Worker, time: Duration) -> Result<u64> {
    let mut total = resume(&w).await?;
    let mut batch = load(&w, time, w.version()).await;
    for round in w.version()..ROUNDS {
        let coming = load(&w, time, round + 1);
        total += w.allreduce_owned(batch, Op::Sum).await?;
        batch = coming.await;
        w.checkpoint(&total, &()).await?;
    }
    Ok(total)
}

async fn streamed(w: Worker, time: Duration, ahead: usize) -> Result<u64> {
    let mut total = resume(&w).await?;
    let loads = stream::iter(w.version()..ROUNDS).map(|round| load(&w, time, round));
    let mut batches = loads.buffered(ahead);
    while let Some(batch) = batches.next().await {
        total += w.allreduce_owned(batch, Op::Sum).await?;
        w.checkpoint(&total, &()).await?;
    }
    Ok(total)
}

/// Its loads are never polled before their turn.
async fn queued(w: Worker, time: Duration, ahead: u64) -> Result<u64> {
    let mut total = resume(&w).await?;
    let first = w.version();
    let mut loads = VecDeque::from_iter((first..first + ahead).map(|round| load(&w, time, round)));
    for round in first..ROUNDS {
        loads.push_back(load(&w, time, round + ahead));
        let batch = loads.pop_front().unwrap().await;
        total += w.allreduce_owned(batch, Op::Sum).await?;
        w.checkpoint(&total, &()).await?;
    }
    Ok(total)
}

fn survives(trainer: impl AsyncFn(Worker) -> Result<u64> + Sync) -> Result<()> {
    Cluster::simulated(2).recovery(Recovery::Replay).crash_everywhere(&trainer)?;
    for cluster in local_engines(&[2]) {
        // The second crash comes during the replay of the first.
        let cluster = cluster
            .recovery(Recovery::Replay)
            .crash(Crash::at_call(0, 4))
            .crash(Crash::at_version(0, 1, 1, 1));
        assert_eq!(cluster.run(&trainer)?.outputs(), [TOTAL; 2]);
    }
    Ok(())
}

#[test]
fn a_double_buffer_survives_every_crash() -> Result<()> {
    LOAD_TIMES.into_iter().try_for_each(|time| survives(async |w| double_buffered(w, time).await))
}

#[test]
fn a_buffered_stream_and_a_queue_of_loads_survive_every_crash() -> Result<()> {
    for (time, ahead) in LOAD_TIMES.into_iter().flat_map(|time| (1..=3).map(move |n| (time, n))) {
        println!("{ahead} ahead, {time:?} each");
        survives(async |w| streamed(w, time, ahead as usize).await)?;
        survives(async |w| queued(w, time, ahead).await)?;
    }
    Ok(())
}
