//! `Recovery::Restart`: the whole job starts again from its last checkpoint.

use crate::common::{assert_error, assert_refused, local_engines, ms, real};
use crate::{Tally, restarts, rounds, secs};
use trainyard::ErrorKind::{Diverged, Mismatch, TimeLimit, WorkerLost};
use trainyard::ndarray::{Array2, array};
use trainyard::{
    Cluster, Consistency, Crash, Error, Link, Network, Op, Recovery, Result, Sim, SpanKind,
    Updater, Worker,
};

fn cluster(workers: usize) -> Cluster<Sim> {
    Cluster::simulated(workers).recovery(Recovery::Restart).network(Network::ideal())
}

/// Each round takes ten seconds.
async fn steps(w: &Worker, total: u64) -> Result<()> {
    for round in rounds(w, total).await? {
        w.spend(secs(10)).await;
        w.checkpoint(&(round + 1), &()).await?;
    }
    Ok(())
}

#[test]
#[ignore = "it takes a quarter of a minute; CI runs it"]
fn the_time_lost_follows_dalys_formula_whether_a_step_computes_or_reduces() -> Result<()> {
    let (cost, delay, mean) = (2.0, 10.0, 100.0);
    for (interval, count) in [(10, 12_000), (40, 3000), (160, 600)] {
        for reduces in [false, true] {
            let cluster = cluster(2).network(Network::new(secs(0), 1e6)).restart_delay(secs(10));
            let run = cluster.random_crashes(secs(100)).seed(interval).run(async |w| {
                for round in rounds(&w, count).await? {
                    match reduces {
                        true => {
                            w.scaled(1e6 * interval as f64).allreduce(&mut 0u8, Op::Sum).await?
                        }
                        false => w.spend(secs(interval)).await,
                    }
                    w.spend(secs(2)).await;
                    w.checkpoint(&(round + 1), &()).await?;
                }
                Ok(())
            })?;
            let interval = interval as f64;
            let expected = (mean + delay) * f64::exp_m1((interval + cost) / mean) - interval;
            let found = run.elapsed().as_secs_f64() / count as f64 - interval;
            println!("every {interval} s: {found:.2} s lost, and by the formula {expected:.2} s");
            assert!((found / expected - 1.0).abs() < 0.1);
        }
    }
    Ok(())
}

/// It carries an optimiser's state, an unfinished round and a message over each checkpoint, and
/// its result depends on where it was resumed. It dies for real after round `dies_after`.
async fn untidy(w: Worker, dies_after: Option<u64>) -> Result<(u64, Array2<f64>)> {
    let table = w.table::<f64>("t", (5, 2)).shards(3).consistency(Consistency::Bsp);
    let table = table.updater(Updater::adam(0.1)).open().await?;
    table.add(Array2::from_elem((5, 2), 9.0)).await?;
    let (next, previous) = ((w.rank() + 1) % 3, (w.rank() + 2) % 3);
    w.send(next, 0, 1.0).await?;
    let mut own = w.load_checkpoint::<(), f64>().await?.map_or(0.5, |((), own)| own);
    for (launched, round) in (w.version()..5).enumerate() {
        own += w.recv::<f64>(previous, 0).await? * real(w.rank(), launched);
        if round > 0 || w.rank() == 0 {
            table.add_rows_async(&[4, round as usize % 2], array![[own, 1.0], [2.0, -own]]).await?;
        }
        w.send(next, 0, own).await?;
        w.checkpoint(&(), &own).await?;
        if Some(round) == dies_after {
            return Err(Error::other("killed"));
        }
    }
    table.finish().await?;
    Ok((own.to_bits(), table.get().await?.to_owned()))
}

#[test]
fn a_restarted_run_equals_one_that_died_and_was_resumed_from_disk() -> Result<()> {
    let whole = cluster(3).run(async |w| untidy(w, None).await)?;
    for round in 0..4 {
        let dir = tempfile::tempdir()?;
        let on_disk = Cluster::threads(3).checkpoint_dir(dir.path());
        assert!(on_disk.run(async |w| untidy(w, Some(round)).await).is_err());
        let resumed = on_disk.run(async |w| untidy(w, None).await)?;
        assert_ne!(resumed.outputs(), whole.outputs());
        for (cluster, with_dir) in
            local_engines(&[3, 3]).into_iter().zip([false, false, true, true])
        {
            let dir = tempfile::tempdir()?;
            let cluster = if with_dir { cluster.checkpoint_dir(dir.path()) } else { cluster };
            let cluster =
                cluster.recovery(Recovery::Restart).crash(Crash::at_version(1, round + 1, 0, 0));
            let run = cluster.run(async |w| untidy(w, None).await)?;
            assert_eq!((run.outputs(), restarts(&run)), (resumed.outputs(), vec![1; 3]));
        }
    }
    Ok(())
}

#[test]
fn time_statistics_and_series_span_the_attempts() -> Result<()> {
    let launches = Tally::default();
    let cluster = cluster(2).keep_timeline(true).restart_delay(secs(3)).failure_timeout(secs(4));
    let run = cluster.crash(Crash::at_time(1, secs(15))).run(async |w| {
        let launch = launches.count(&w) as f64;
        w.record("set-up", 0, launch);
        for round in rounds(&w, 3).await? {
            w.record("round", round, launch);
            w.record(&format!("launch {launch}, round {round}"), 0, 0);
            w.spend(secs(10)).await;
            w.checkpoint(&(round + 1), &()).await?;
        }
        Ok(w.now())
    })?;
    assert_eq!((run.elapsed(), run.outputs()), (secs(15 + 4 + 3 + 20), &[secs(42); 2][..]));
    assert!(run.workers().iter().map(|stats| stats.computing).eq([secs(39), secs(35)]));
    let of_rank_0 = |name| {
        let points = run.series(name).unwrap().iter().filter(|point| point.rank == 0);
        Vec::from_iter(points.map(|point| (point.step, point.value, point.time.as_secs())))
    };
    assert_eq!(of_rank_0("round"), [(0, 0.0, 0), (1, 1.0, 22), (2, 1.0, 32)]);
    assert_eq!(of_rank_0("set-up"), [(0, 0.0, 0)]);
    assert!(run.series("launch 0, round 0").is_ok() && run.series("launch 0, round 1").is_err());
    let down = run.timeline().iter().filter(|span| span.kind == SpanKind::Down);
    assert!(
        down.map(|span| (span.rank, span.start, span.end))
            .eq([(1, secs(15), secs(22)), (0, secs(19), secs(22))])
    );
    Ok(())
}

#[test]
fn a_crash_within_a_checkpoint_resumes_from_that_one_or_the_one_before() -> Result<()> {
    // Rank 1 is the last to come, so only its call completes the checkpoint.
    for (rank, elapsed) in [(0, 10 + 1 + 40), (1, 20 + 1 + 20)] {
        let cluster = cluster(2).straggler(1, 2.0).crash(Crash::after_call(rank, 1));
        assert_eq!(cluster.run(async |w| steps(&w, 2).await)?.elapsed(), secs(elapsed));
    }
    Ok(())
}

#[test]
fn trainers_that_talk_after_a_load_pass_and_a_replay_says_why_it_fails_them() -> Result<()> {
    for gathers in [false, true] {
        let trainer = async |w: Worker| {
            let (mut weight, ()) =
                w.load_checkpoint().await?.unwrap_or((1.0 + w.rank() as f32, ()));
            match gathers {
                true => weight = w.allgather(weight).await?[0],
                false => w.broadcast(&mut weight, 0).await?,
            }
            for _ in w.version()..3 {
                weight += w.allreduce_owned(weight, Op::Mean).await?;
                w.checkpoint(&weight, &()).await?;
            }
            Ok(weight)
        };
        cluster(2).crash_everywhere(trainer)?;
        assert_error(
            Cluster::simulated(2).recovery(Recovery::Replay).crash_everywhere(trainer),
            Mismatch,
            &["Recovery::Restart"],
        );
        for crash in [
            Crash::at_call(0, 4),
            Crash::after_call(0, 4),
            Crash::at_call(1, 5),
            Crash::at_return(1),
        ] {
            let error = Cluster::simulated(2)
                .recovery(Recovery::Replay)
                .crash(crash)
                .run(trainer)
                .unwrap_err()
                .to_string();
            assert!(
                error.contains("only after a load") && error.contains("Recovery::Restart"),
                "{error}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_shuffle_that_is_drawn_at_launch_is_caught_unless_it_is_in_the_checkpoint() -> Result<()> {
    let trainer = async |w: Worker, is_saved: bool| {
        // The time of the launch stands for a seed from the operating system.
        let mut drawn = w.now().as_secs();
        w.broadcast(&mut drawn, 0).await?;
        let ((saved, mut seen), ()) = w.load_checkpoint().await?.unwrap_or(((drawn, [0; 4]), ()));
        let shift = if is_saved { saved } else { drawn };
        for step in w.version()..4 {
            seen[((step + shift) % 4) as usize] += 1;
            w.checkpoint(&(shift, seen), &()).await?;
        }
        Ok(seen)
    };
    cluster(2).crash_everywhere(async |w| trainer(w, true).await)?;
    let found = cluster(2).crash_everywhere(async |w| trainer(w, false).await);
    assert_error(found, Diverged, &["and the job restarts", "drawn at launch"]);
    Ok(())
}

#[test]
fn survivors_of_a_crash_for_good_keep_their_place_and_their_slowdown() -> Result<()> {
    let nodes = Network::nodes(2, Link::new(secs(0), 1e9), Link::new(secs(1), 1e9));
    let shrinking = cluster(4).network(nodes).straggler(2, 3.0).allow_resize(true);
    let run = shrinking.crash(Crash::at_time(0, secs(50)).for_good()).run(async |w| {
        steps(&w, 2).await?;
        let start = w.now();
        w.spend(secs(1)).await;
        let slowdown = (w.now() - start).as_secs();
        w.barrier().await?;
        let start = w.now();
        w.send((w.rank() + 1) % 3, 0, 0u8).await?;
        w.recv::<u8>((w.rank() + 2) % 3, 0).await?;
        Ok((w.id(), w.world_size(), slowdown, (w.now() - start).as_secs()))
    })?;
    assert_eq!(run.outputs(), [(0, 3, 1, 1), (1, 3, 3, 1), (2, 3, 1, 0)]);
    assert_eq!((restarts(&run), run.output(3)), (vec![1; 3], None));
    let threads = Cluster::threads(3).recovery(Recovery::Restart).allow_resize(true);
    let threads = threads
        .crash(Crash::at_return(1).for_good())
        .crash(Crash::at_version(2, 2, 0, 1).for_good());
    let sizes =
        threads.run(async |w| steps(&w, 2).await.and(w.barrier().await).map(|()| w.world_size()));
    assert_eq!(sizes?.outputs(), [1]);
    Ok(())
}

#[test]
fn a_job_that_cannot_go_on_is_told_why() {
    let (trainer, for_good) =
        (async |w: Worker| steps(&w, 2).await, Crash::at_call(0, 1).for_good());
    assert_refused(
        cluster(2).crash(for_good.clone()).run(trainer),
        &[".for_good() needs allow_resize"],
    );
    assert_refused(
        Cluster::threads(2).recovery(Recovery::Replay).crash(for_good.clone()).run(trainer),
        &["Recovery::Restart or"],
    );
    assert_error(
        cluster(1).allow_resize(true).crash(for_good).run(trainer),
        WorkerLost,
        &["every worker"],
    );
    let hopeless = cluster(2).random_crashes(ms(100)).run(trainer);
    assert_error(hopeless, TimeLimit, &["the job has crashed 1000 times"]);
    let limited =
        cluster(2).time_limit(secs(30)).restart_delay(secs(60)).crash(Crash::at_return(0));
    assert_error(limited.run(trainer), TimeLimit, &["30 s", "are down"]);
}
