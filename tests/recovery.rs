//! Crashes, restarts and replay, and what a trainer that cannot be replayed is told.

mod common;

use ErrorKind::{Checkpoint, InvalidInput, Mismatch, TimeLimit};
use common::{assert_error, local_engines, ms, real, without_lines};
use futures::future::{Either, FutureExt, select};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{cell::Cell, collections::VecDeque, fmt::Debug, time::Duration};
use trainyard::kernels::Sum;
use trainyard::ndarray::{Array2, Axis, array};
use trainyard::{Cluster, Consistency, Crash, ErrorKind, Network, Op, Result, Run};
use trainyard::{Updater, Value, Worker};

/// Counts what really happened on each rank, over all its lives.
#[derive(Default)]
struct Tally([AtomicU64; 10]);

impl Tally {
    /// Returns the count before this one.
    fn count(&self, w: &Worker) -> u64 {
        self.0[w.rank()].fetch_add(1, Relaxed)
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

/// Rabit's recovery test: every result is checked against its closed form, in every life.
async fn rabit(w: Worker, with_local: bool, prepared: &Tally) -> Result<(Vec<f32>, u64)> {
    const N: usize = 10_000;
    let (rank, p) = (w.rank(), w.world_size());
    let own = |version: u64| with_local.then(|| vec![(rank as u64 * version) as f32; 100 + rank]);
    let loaded = w.load_checkpoint::<Vec<f32>, Option<Vec<f32>>>().await?;
    let (mut model, local) = loaded.unwrap_or((vec![0.0; N], own(0)));
    assert_eq!(local, own(w.version()));
    for round in w.version() as usize..3 {
        let cell = |rank: usize, i: usize| (i % 101 * (rank + 1) % (11 + round)) as f32;
        let mine = |model: &[f32]| (0..N).map(|i| cell(rank, i) + model[i]).collect::<Vec<_>>();
        let column = |i| (0..p).map(move |rank| cell(rank, i));
        let maxima: Vec<f32> = (0..101).map(|i| column(i).fold(0.0, f32::max)).collect();
        let sums: Vec<f32> = (0..101).map(|i| column(i).sum()).collect();

        let mut data = vec![0.0; N];
        let prepare = |data: &mut Vec<f32>| {
            prepared.count(&w);
            *data = mine(&model);
        };
        w.allreduce_with(&mut data, Op::Max, prepare).await?;
        assert!((0..N).all(|i| data[i] == maxima[i % 101] + model[i]));
        for root in [0, 3, 6, 9] {
            let mut bytes = vec![(root + round) as u8; if rank == root { N } else { 0 }];
            w.broadcast(&mut bytes, root).await?;
            assert!(bytes == [(root + round) as u8; N]);
        }
        let mut data = mine(&model);
        w.allreduce(&mut data, Op::Sum).await?;
        assert!((0..N).all(|i| data[i] == sums[i % 101] + p as f32 * model[i]));
        model = data;
        w.checkpoint(&model, &own(round as u64 + 1)).await?;
    }
    Ok((model, w.version()))
}

fn rabit_survives(crashes: &[(usize, u64, u64, u32)], expected: [u32; 10]) -> Result<()> {
    for with_local in [false, true] {
        for cluster in local_engines(&[10]) {
            let crashes = crashes.iter().map(|&(r, v, c, life)| Crash::at_version(r, v, c, life));
            let prepared = Tally::default();
            let run =
                cluster.crashes(crashes).run(async |w| rabit(w, with_local, &prepared).await)?;
            assert_eq!(restarts(&run), expected);
            assert_eq!(prepared.of(10), [3; 10], "a replay skips `prepare`");
            assert!(run.outputs().iter().all(|(m, v)| *v == 3 && *m == run.outputs()[0].0));
        }
    }
    Ok(())
}

#[test]
fn rabits_scenario_survives_its_six_crashes() -> Result<()> {
    let crashes =
        [(0, 0, 1, 0), (1, 1, 1, 0), (4, 1, 1, 0), (9, 1, 1, 0), (1, 1, 1, 1), (8, 1, 2, 0)];
    rabit_survives(&crashes, [1, 2, 0, 0, 1, 0, 0, 0, 1, 1])
}

#[test]
fn rabits_scenario_survives_all_ten_crashing_at_once() -> Result<()> {
    rabit_survives(&(0..10).map(|rank| (rank, 1, 1, 0)).collect::<Vec<_>>(), [1; 10])
}

/// Two rounds with every kind of call. Returns the bits of all it saw, and counts its calls.
async fn every_call(w: Worker, calls: &Cell<u64>) -> Result<Vec<u64>> {
    macro_rules! call {
        ($call:expr) => {{
            calls.set(calls.get() + 1);
            $call.await?
        }};
    }
    let (rank, p) = (w.rank(), w.world_size());
    let (next, previous) = ((rank + 1) % p, (rank + p - 1) % p);
    let mut scale = real(rank, 0);
    call!(w.broadcast(&mut scale, 1));
    let half = call!(w.split(rank % 2));
    let builder = w.table("weights", (3, 2)).init(Array2::from_elem((3, 2), scale)).shards(2);
    let t = call!(builder.consistency(Consistency::Bsp).updater(Updater::adam(0.1)).open());
    call!(w.send(next, 9, scale));
    let (start, mut seen) = call!(w.load_checkpoint()).unwrap_or((0usize, vec![scale]));
    for round in start..2 {
        let x = real(rank, round) + seen.iter().sum::<f64>().sin();
        let (mut a, mut b, mut c, mut d) = ([x, scale], vec![0.0], vec![x; rank], (x, rank));
        call!(w.barrier());
        call!(w.allreduce(&mut a, Op::Sum));
        call!(w.allreduce_with(&mut b, Op::Max, |b| b[0] = x));
        call!(w.broadcast(&mut c, 2));
        call!(w.broadcast_value(&mut d, 1));
        call!(w.ensure_same("a", &a));
        seen.extend([&a[..], &b, &c, &[d.0]].concat());
        seen.extend(call!(half.allreduce_owned(array![x, 1.0], Op::Mean)));
        seen.extend(call!(w.allgather(Value(x))).iter().map(|part| part.0));
        seen.extend(call!(w.reduce_scatter(vec![x; 4], Op::Sum)));
        seen.extend(call!(w.alltoall(vec![x; p])));
        for tag in 0..3 {
            call!(w.send(next, tag, x + f64::from(tag)));
        }
        seen.push(call!(w.recv(previous, 0)));
        seen.push(call!(w.recv_any(1)).1);
        seen.extend(call!(w.recv_any_until::<f64>(2, Duration::MAX)).map(|(_, x)| x));
        assert_eq!(call!(w.recv_any_until::<f64>(3, Duration::ZERO)), None);
        // This one is on its way across the checkpoint.
        seen.push(call!(w.recv(previous, 9)));
        call!(w.send(next, 9, x));

        w.spend(ms(1)).await;
        let delta = w.compute(ms(1), move || Array2::from_elem((3, 2), x)).await;
        call!(t.add(&delta));
        call!(t.add_rows(&[2, 2], array![[x, 1.0], [2.0, x]]));
        call!(t.with_learning_rate(0.5).add_async(delta));
        call!(t.add_rows_async(&[0], array![[x, -x]]));
        call!(t.add_replicated(array![x, 3.0], Axis(0)));
        call!(t.flush());
        let mut copy = Array2::zeros((3, 2));
        call!(t.get_into(&mut copy));
        assert_eq!(call!(t.get()), copy);
        assert_eq!(call!(t.peek()), copy);
        seen.extend(copy);
        seen.extend(call!(t.get_rows(&[2, 0])));
        seen.push(call!(t.aggregate(Sum)));
        seen.extend(call!(t.aggregate_axis(Axis(0), Sum)));
        seen.extend(call!(t.select_per_row(&[1, 0, 1])));
        let opening = half.table(&format!("late {round}"), (1, 1)).consistency(Consistency::Bsp);
        let late = call!(opening.open());
        call!(late.add_async(array![[x]]));
        seen.extend(call!(late.get()));
        call!(w.checkpoint(&(round + 1), &seen));
    }
    seen.push(call!(w.recv(previous, 9)));
    call!(t.finish());
    seen.extend(call!(t.get()));
    Ok(seen.into_iter().map(f64::to_bits).collect())
}

#[test]
fn a_crash_at_any_call_of_any_kind_changes_no_bit() -> Result<()> {
    let trainer = async |w: Worker| every_call(w, &Cell::new(0)).await;
    let reference = Cluster::simulated(3).run(trainer)?;
    let counting = async |w: Worker| {
        let calls = Cell::new(0);
        every_call(w, &calls).await.map(|_| calls.get())
    };
    let calls = Cluster::simulated(3).run(counting)?.outputs()[0];
    // Each rank takes each crash in turn, while the other two take the neighbouring ones.
    let crash = |rank: usize, point: u64| match (point / 2, point % 2) {
        (call, _) if call == calls => Crash::at_return(rank),
        (call, 0) => Crash::at_call(rank, call),
        (call, _) => Crash::after_call(rank, call),
    };
    let points = 2 * calls + 1;
    for point in 0..points {
        for cluster in local_engines(&[3]) {
            let crashes = (0..3).map(|rank| crash(rank, (point + rank as u64) % points));
            let run = cluster.crashes(crashes).run(trainer)?;
            assert_eq!(restarts(&run), [1; 3]);
            assert_eq!(run.outputs(), reference.outputs());
            assert_eq!(run.table::<f64>("weights")?, reference.table::<f64>("weights")?);
        }
    }
    let past_the_end = Cluster::simulated(3).crash(Crash::at_call(0, calls)).run(trainer);
    assert_error(past_the_end, InvalidInput, &["never fired"]);
    Ok(())
}

#[test]
fn random_crashes_change_no_bit_and_follow_the_seed() -> Result<()> {
    let trainer = async |w: Worker| every_call(w, &Cell::new(0)).await;
    let reference = Cluster::simulated(3).run(trainer)?;
    let cluster = Cluster::simulated(3).random_crashes(ms(2)).restart_delay(ms(1));
    for seed in 0..8 {
        let [run, again] = [(); 2].map(|()| cluster.clone().seed(seed).run(trainer));
        let (run, again) = (run?, again?);
        assert_eq!(run.outputs(), reference.outputs());
        assert_eq!((run.elapsed(), run.workers()), (again.elapsed(), again.workers()));
    }
    Ok(())
}

#[test]
fn random_crashes_come_at_the_jobs_rate_whatever_its_size() -> Result<()> {
    for p in [2, 16] {
        let cluster = Cluster::simulated(p).random_crashes(ms(500)).restart_delay(ms(1));
        let run = cluster.run(async |w| {
            for round in rounds(&w, 200).await? {
                w.sleep(ms(1000)).await;
                w.checkpoint(&(round + 1), &()).await?;
            }
            Ok(())
        })?;
        let expected = run.elapsed().as_secs_f64() / 0.5;
        let crashes = f64::from(restarts(&run).iter().sum::<u32>());
        assert!((crashes - expected).abs() < 4.0 * expected.sqrt(), "{crashes} for {expected}");
    }
    Ok(())
}

#[test]
fn only_restarts_without_a_new_checkpoint_count_towards_the_guard() -> Result<()> {
    let cluster = Cluster::simulated(1).random_crashes(ms(1)).restart_delay(ms(1));
    let train = |total, cost| {
        cluster.run(async |w| {
            for round in rounds(&w, total).await? {
                w.spend(cost).await;
                w.checkpoint(&(round + 1), &()).await?;
            }
            Ok(())
        })
    };
    assert!(restarts(&train(150, ms(3))?)[0] > 1000);
    assert_error(train(1, ms(1000)), TimeLimit, &["rank 0", "1000", "checkpoint"]);
    Ok(())
}

#[test]
fn each_kind_of_crash_fires_where_it_says_and_adds_and_sends_happen_once() -> Result<()> {
    // Calls: open, load, then four a round. The collectives of a round: barrier, checkpoint.
    // With each crash go the version that the second life loads and the rounds begun in all.
    let cases = [
        (Crash::at_call(1, 0), 0, 3),
        (Crash::at_call(1, 5), 0, 4),
        (Crash::after_call(1, 5), 0, 4),
        (Crash::at_call(1, 6), 1, 4),
        (Crash::after_call(1, 7), 1, 4),
        (Crash::at_version(1, 0, 0, 0), 0, 4),
        (Crash::at_version(1, 2, 1, 0), 2, 4),
        (Crash::at_return(1), 3, 3),
    ];
    for (crash, loaded, begun) in cases {
        for cluster in local_engines(&[2]) {
            let (lives, tally) = (Tally::default(), Tally::default());
            let run = cluster.crashes([crash.clone()]).run(async |w| {
                lives.count(&w);
                let table = w.table::<u64>("t", (1, 1)).open().await?;
                let left = rounds(&w, 3).await?;
                for round in left.clone() {
                    tally.count(&w);
                    w.record("loss", round, round as f64);
                    table.add_async(array![[10u64.pow(round as u32)]]).await?;
                    w.send(0, 0, round).await?;
                    w.barrier().await?;
                    w.checkpoint(&(round + 1), &()).await?;
                }
                let mut mail = Vec::new();
                while let Some(letter) = w.recv_any_until::<u64>(0, w.now() + ms(5)).await? {
                    mail.push(letter);
                }
                mail.sort();
                Ok((left.start, mail))
            })?;
            let mail = vec![(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)];
            assert_eq!(run.outputs(), [(0, mail), (loaded, vec![])]);
            assert_eq!((lives.of(2), tally.of(2)), (vec![1, 2], vec![3, begun]));
            assert_eq!(run.table::<u64>("t")?, array![[222]]);
            assert_eq!(run.series("loss")?.len(), 6, "a replay records nothing again");
        }
    }
    Ok(())
}

#[test]
fn a_timed_crash_strikes_a_worker_that_waits() -> Result<()> {
    for cluster in local_engines(&[2]) {
        let lives = Tally::default();
        let run = cluster.crashes([Crash::at_time(1, ms(20))]).run(async |w| {
            lives.count(&w);
            // Rank 0 holds rank 1 up until that has been restarted, or would long have been.
            while w.rank() == 0 && lives.of(2)[1] < 2 && w.now() < ms(20_000) {
                w.sleep(ms(5)).await;
            }
            w.allreduce_owned(w.rank() + 1, Op::Sum).await
        })?;
        assert_eq!((run.outputs(), restarts(&run)), (&[3, 3][..], vec![0, 1]));
    }
    Ok(())
}

#[test]
fn a_replay_pays_costs_again_but_neither_sleeps_nor_calls() -> Result<()> {
    let trainer = async |w: Worker| {
        w.spend(ms(10)).await;
        w.compute(ms(20), || ()).await;
        w.sleep(ms(400)).await;
        w.barrier().await?;
        w.spend(ms(100)).await;
        Ok(w.now())
    };
    let cluster = Cluster::simulated(2).network(Network::new(ms(5), f64::INFINITY));
    let run = cluster.clone().crash(Crash::at_return(1)).run(trainer)?;
    assert_eq!(run.outputs(), [ms(535), ms(535 + 1000 + 130)]);
    // The crash cancels the remaining 60 ms of the last cost.
    let run = cluster.restart_delay(ms(2)).crash(Crash::at_time(1, ms(475))).run(trainer)?;
    assert_eq!(run.outputs(), [ms(535), ms(475 + 2 + 130)]);
    assert_eq!(run.workers()[1].computing, ms(70 + 130));
    Ok(())
}

#[test]
fn a_replay_restores_the_roots_buffer_and_the_loser_of_a_race_loses_again() -> Result<()> {
    let lives = Tally::default();
    let run = Cluster::simulated(2).crash(Crash::at_return(0)).run(async |w| {
        let life = lives.count(&w);
        let (mut seed, mut name) = (vec![7 + life; 1 + life as usize], life.to_string());
        w.broadcast(&mut seed, 0).await?;
        w.broadcast_value(&mut name, 0).await?;
        // In a replay sleeps take no time and costs do, so only the log can keep this order.
        let winner = select(w.sleep(ms(50)), w.spend(ms(10))).await;
        Ok((seed, name, matches!(winner, Either::Right(_))))
    })?;
    assert_eq!(run.outputs(), vec![(vec![7], "0".to_owned(), true); 2]);
    Ok(())
}

/// Fetches `depth` batches ahead, across checkpoints, and opens its table inside the loop.
async fn prefetching(w: Worker, depth: u64, per_round: u64, one_site: bool) -> Result<()> {
    let left = rounds(&w, 3).await?;
    let fetch = |batch: u64| w.compute(ms(1), move || batch);
    let first = |batch| if one_site { fetch(batch) } else { w.compute(ms(1), move || batch) };
    let mut ahead: VecDeque<_> =
        (left.start * per_round..).take(depth as usize).map(first).collect();
    for round in left {
        for batch in round * per_round..(round + 1) * per_round {
            ahead.push_back(fetch(batch + depth));
            let fetched = ahead.pop_front().expect("one was just pushed").await;
            w.table::<u64>("t", (1, 1)).open().await?.add(array![[1 << fetched]]).await?;
        }
        w.checkpoint(&(round + 1), &()).await?;
    }
    Ok(())
}

#[test]
fn a_prefetch_across_checkpoints_and_a_table_opened_in_the_loop_replay() -> Result<()> {
    for (depth, per_round, one_site) in [(1, 1, false), (1, 1, true), (2, 3, true), (3, 2, true)] {
        let trainer = async |w: Worker| prefetching(w, depth, per_round, one_site).await;
        let expected = array![[2 * ((1u64 << (3 * per_round)) - 1)]];
        for call in 0..4 + 6 * per_round {
            for cluster in local_engines(&[2]) {
                let crashes = [Crash::at_call(0, call), Crash::after_call(1, call)];
                assert_eq!(cluster.crashes(crashes).run(trainer)?.table::<u64>("t")?, expected);
            }
        }
        for seed in 0..25 {
            let cluster = Cluster::simulated(2).seed(seed).random_crashes(ms(2));
            let run = cluster.restart_delay(ms(1)).run(trainer)?;
            assert_eq!(run.table::<u64>("t")?, expected, "seed {seed}");
        }
    }
    Ok(())
}

#[test]
fn crashes_that_cannot_fire_are_refused() {
    let trainer = async |w: Worker| w.barrier().await;
    let cases = [
        (Crash::at_call(1, 1), "at_call(1, 1)"),
        (Crash::after_call(1, 1), "after_call(1, 1)"),
        (Crash::at_time(1, Duration::MAX), "at_time(1, "),
        (Crash::at_version(1, 1, 0, 0), "at_version(1, 1, 0, 0)"),
        (Crash::at_version(1, 0, 0, 1), "at_version(1, 0, 0, 1)"),
        (Crash::at_return(2), "rank 2"),
    ];
    for (crash, words) in cases {
        for cluster in local_engines(&[2]) {
            assert_error(cluster.crashes([crash.clone()]).run(trainer), InvalidInput, &[words]);
        }
    }
    let no_pause = Cluster::simulated(2).random_crashes(Duration::ZERO).run(trainer);
    assert_error(no_pause, InvalidInput, &["random_crashes"]);
    let while_down = [1, 2].map(|time| Crash::at_time(0, ms(time)));
    let cluster = while_down.into_iter().fold(Cluster::simulated(1), Cluster::crash);
    assert_error(
        cluster.run(async |w| w.sleep(ms(9)).map(Ok).await),
        InvalidInput,
        &["never fired"],
    );
}

const SHAPE: &str = "Shape the trainer as set-up (with any split), then load_checkpoint, then a \
                     loop whose rounds end in checkpoint.";

/// Crashes rank 1 of two at its return, and gives the error of the run, the same on each engine.
/// The trainer is told whether it is in its second life.
#[track_caller]
fn replay_fails<T: Send + Debug>(
    kind: ErrorKind,
    words: &[&str],
    trainer: impl AsyncFn(Worker, bool) -> Result<T> + Sync,
) -> String {
    let mut messages = Vec::new();
    for cluster in local_engines(&[2]) {
        let lives = Tally::default();
        let cluster = cluster.crashes([Crash::at_return(1)]);
        let run = cluster.run(async |w| trainer(w.clone(), lives.count(&w) > 0).await);
        messages.push(assert_error(run, kind, words));
    }
    assert_eq!(messages[0], messages[1]);
    without_lines(&messages[0], file!())
}

#[test]
fn a_replay_that_differs_in_anything_but_data_is_a_mismatch() {
    let names = ["barrier", "allreduce", "i64", "[3]", "Max", "rank 1", "tag 8", "\"b\""];
    for (case, name) in names.into_iter().enumerate() {
        replay_fails(Mismatch, &["rank 1", name], async |w, again| {
            let differs = |this: usize| again && this == case;
            let a = w.table::<u8>("a", (1, 1)).open().await?;
            let b = w.table::<u8>("b", (1, 1)).open().await?;
            let op = if differs(4) { Op::Max } else { Op::Sum };
            async fn reduce<E: trainyard::Number>(w: &Worker, x: Vec<E>, op: Op) -> Result<()> {
                w.allreduce_owned(x, op).await.map(drop)
            }
            match () {
                () if differs(0) => w.barrier().await?,
                () if differs(1) => drop(w.allreduce_owned(vec![0u64; 2], op).await?),
                () if differs(2) => reduce(&w, vec![0i64; 2], op).await?,
                () => reduce(&w, vec![0u64; 2 + usize::from(differs(3))], op).await?,
            }
            w.send(differs(5).into(), 7 + u32::from(differs(6)), 0u8).await?;
            if differs(7) { b } else { a }.get().await
        });
    }
}

#[test]
fn a_round_that_goes_on_after_its_checkpoint_is_shown_the_right_shape() {
    let message = replay_fails(Mismatch, &[], async |w, _| {
        for round in rounds(&w, 2).await? {
            w.checkpoint(&(round + 1), &()).await?;
            w.allreduce(&mut 1.0f32, Op::Sum).await?;
        }
        w.barrier().await
    });
    let expected = format!(
        "\
rank 1: the restarted trainer does not repeat its calls
  before the crash  it called allreduce (Sum, f32) at HERE
  after the restart it calls barrier at HERE
{SHAPE}
Everything that decides which calls come next must be in the checkpoint or follow from `version`."
    );
    assert_eq!(message, expected);
}

#[test]
fn a_replay_that_returns_early_or_skips_a_cost_or_part_of_set_up_is_a_mismatch() {
    replay_fails(Mismatch, &["rank 1", "return", "barrier"], async |w, again| {
        if again { Ok(()) } else { w.barrier().await }
    });
    replay_fails(Mismatch, &["rank 1", "spend"], async |w, again| {
        if !again {
            w.spend(ms(1)).await;
        }
        w.barrier().await
    });
    replay_fails(Mismatch, &["rank 1", "barrier", "load_checkpoint"], async |w, again| {
        if !again {
            w.barrier().await?;
        }
        rounds(&w, 0).await
    });
}

#[test]
fn a_split_after_the_load_cannot_be_replayed_once_a_checkpoint_has_passed() {
    replay_fails(Mismatch, &["split", "set-up", "load_checkpoint"], async |w, _| {
        let left = rounds(&w, 1).await?;
        let group = w.split(0).await?;
        for round in left {
            w.checkpoint(&(round + 1), &()).await?;
        }
        group.barrier().await
    });
}

#[test]
fn a_checkpoint_that_no_life_would_load_is_a_mismatch() {
    let message = replay_fails(Mismatch, &[], async |w, _| match w.rank() {
        0 => w.recv(1, 0).await.map(|_: u8| ()),
        _ => w.checkpoint(&1, &()).await,
    });
    let cause = "rank 1: checkpoint at HERE comes before the first load_checkpoint, so a restart \
                 could not use it";
    assert_eq!(message, format!("{cause}\n{SHAPE}"));
}

#[test]
fn state_loaded_as_another_type_is_a_checkpoint_error() {
    replay_fails(Checkpoint, &["load_checkpoint", "u64"], async |w, _| {
        rounds(&w, 0).await?;
        w.checkpoint(&"text", &()).await
    });
}
