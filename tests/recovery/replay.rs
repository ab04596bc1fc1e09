//! What a restarted trainer gets from the log, and how long that takes.

use crate::common::{local_engines, ms};
use crate::{Tally, restarts, rounds};
use futures::future::{Either, select};
use futures::{pending, poll};
use std::collections::VecDeque;
use trainyard::ndarray::array;
use trainyard::{Cluster, Crash, Network, Recovery, Result, Updater, Worker};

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
    let run = cluster.clone().recovery(Recovery::Replay).crash(Crash::at_return(1)).run(trainer)?;
    assert_eq!(run.outputs(), [ms(535), ms(535 + 1000 + 130)]);
    // The crash cancels the remaining 60 ms of the last cost.
    let run = cluster
        .restart_delay(ms(2))
        .recovery(Recovery::Replay)
        .crash(Crash::at_time(1, ms(475)))
        .run(trainer)?;
    assert_eq!(run.outputs(), [ms(535), ms(475 + 2 + 130)]);
    assert_eq!(run.workers()[1].computing, ms(70 + 130));
    Ok(())
}

#[test]
fn a_replay_restores_the_roots_buffer_and_the_loser_of_a_race_loses_again() -> Result<()> {
    let lives = Tally::default();
    let run = Cluster::simulated(2).recovery(Recovery::Replay).crash(Crash::at_return(0)).run(
        async |w| {
            let life = lives.count(&w);
            let (mut seed, mut name) = (vec![7 + life; 1 + life as usize], life.to_string());
            w.broadcast(&mut seed, 0).await?;
            w.broadcast_value(&mut name, 0).await?;
            // In a replay sleeps take no time and costs do, so only the log can keep this order.
            let winner = select(w.sleep(ms(50)), w.spend(ms(10))).await;
            Ok((seed, name, matches!(winner, Either::Right(_))))
        },
    )?;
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
                assert_eq!(
                    crate::common::with_crashes(cluster, crashes)
                        .run(trainer)?
                        .table::<u64>("t")?,
                    expected
                );
            }
        }
        for seed in 0..25 {
            let cluster =
                Cluster::simulated(2).seed(seed).recovery(Recovery::Replay).random_crashes(ms(2));
            let run = cluster.restart_delay(ms(1)).run(trainer)?;
            assert_eq!(run.table::<u64>("t")?, expected, "seed {seed}");
        }
    }
    Ok(())
}

#[test]
fn sleeps_take_no_time_again_in_set_up_or_in_the_round() -> Result<()> {
    let run = Cluster::simulated(1)
        .restart_delay(ms(7))
        .recovery(Recovery::Replay)
        .crash(Crash::at_return(0))
        .run(async |w| {
            w.sleep(ms(20)).await;
            rounds(&w, 0).await?;
            w.sleep(ms(300)).await;
            Ok(w.now())
        })?;
    assert_eq!(run.outputs(), [ms(20 + 300 + 7)]);
    Ok(())
}

#[test]
fn one_worker_alone_opens_a_table_again_before_and_after_its_crash() -> Result<()> {
    for cluster in local_engines(&[2]) {
        let run = cluster.recovery(Recovery::Replay).crash(Crash::at_return(0)).run(async |w| {
            for _ in 0..if w.rank() == 0 { 3 } else { 1 } {
                w.table::<u8>("t", (1, 1)).open().await?.add(array![[1]]).await?;
            }
            Ok(())
        })?;
        assert_eq!(run.table::<u8>("t")?, array![[4]]);
        assert_eq!(restarts(&run), [1, 0]);
    }
    Ok(())
}

#[test]
fn a_table_opened_again_keeps_its_settings_in_a_replay() -> Result<()> {
    let run = Cluster::simulated(2).recovery(Recovery::Replay).crash(Crash::at_return(0)).run(
        async |w| {
            w.table::<f32>("t", (1, 1)).updater(Updater::sgd(0.5)).open().await?;
            w.table::<f32>("t", (1, 1)).open().await?.add(array![[3.0]]).await
        },
    )?;
    assert_eq!(run.table::<f32>("t")?, array![[-3.0]]);
    assert_eq!(restarts(&run), [1, 0]);
    Ok(())
}

#[test]
fn a_replay_need_not_start_a_sleep_whose_end_the_trainer_never_took() -> Result<()> {
    let lives = Tally::default();
    let run = Cluster::simulated(1).recovery(Recovery::Replay).crash(Crash::at_return(0)).run(
        async |w| {
            if lives.count(&w) == 0 {
                let mut alarm = w.sleep(ms(1));
                assert!(poll!(&mut alarm).is_pending());
                // The alarm wakes the trainer, which does not look at it again.
                pending!();
            }
            drop(w.send(0, 0, 7u8));
            Ok(())
        },
    )?;
    assert_eq!(restarts(&run), [1]);
    Ok(())
}
