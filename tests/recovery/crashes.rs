//! When crashes fire, and which cannot.

use crate::common::{assert_error, local_engines, ms};
use crate::{Tally, restarts, rounds};
use futures::FutureExt;
use std::time::Duration;
use trainyard::ErrorKind::{InvalidInput, TimeLimit};
use trainyard::ndarray::array;
use trainyard::{Cluster, Crash, Op, Recovery, Result, Worker};

#[test]
fn random_crashes_come_at_the_jobs_rate_whatever_its_size() -> Result<()> {
    for p in [2, 16] {
        let cluster = Cluster::simulated(p)
            .recovery(Recovery::Replay)
            .random_crashes(ms(500))
            .restart_delay(ms(1));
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
    let cluster =
        Cluster::simulated(1).recovery(Recovery::Replay).random_crashes(ms(1)).restart_delay(ms(1));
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
            let run = cluster.recovery(Recovery::Replay).crash(crash.clone()).run(async |w| {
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
        let run =
            cluster.recovery(Recovery::Replay).crash(Crash::at_time(1, ms(20))).run(async |w| {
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
            assert_error(
                cluster.recovery(Recovery::Replay).crash(crash.clone()).run(trainer),
                InvalidInput,
                &[words],
            );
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
