//! Cuts, slow links and the watchdog, on a flat network and on one of nodes.

use crate::common::{assert_refused, ms};
use crate::{Tally, restarts, rounds, secs};
use std::time::Duration;
use trainyard::ndarray::array;
use trainyard::{Cluster, Crash, Link, Network, Op, Outage, Recovery, Result, Sim, Worker};

/// Four workers, between any two of which 1,000 bytes take a second.
fn clusters(latency: Duration) -> [Cluster<Sim>; 2] {
    let link = Link::new(latency, 1e3);
    let networks = [Network::new(latency, 1e3), Network::nodes(1, link.clone(), link)];
    networks.map(|network| Cluster::simulated(4).network(network))
}

/// When each of rank 0's messages, of so many thousand bytes, arrives. They are sent at these times.
fn arrivals(cluster: &Cluster<Sim>, messages: &[(u64, usize, usize)]) -> Result<Vec<u128>> {
    let run = cluster.run(async |w| {
        let mut times = Vec::new();
        for (index, &(at, to, size)) in messages.iter().enumerate() {
            if w.rank() == 0 {
                w.sleep(secs(at).saturating_sub(w.now())).await;
                w.send(to, 0, vec![index as u8; 1000 * size]).await?;
            } else if w.rank() == to {
                assert_eq!(w.recv::<Vec<u8>>(0, 0).await?, vec![index as u8; 1000 * size]);
                times.push((index, w.now().as_millis()));
            }
        }
        Ok(times)
    })?;
    let mut times = run.into_outputs().concat();
    times.sort_unstable();
    Ok(times.into_iter().map(|(_, time)| time).collect())
}

#[test]
fn what_crosses_a_cut_stands_still_and_holds_up_no_other_pair() -> Result<()> {
    for cluster in clusters(ms(0)) {
        let cluster = cluster.outage(Outage::cut_off([1], secs(2)..secs(50)));
        assert_eq!(arrivals(&cluster, &[(0, 1, 3), (10, 2, 1)])?, [51_000, 11_000]);
        assert_eq!(
            arrivals(&cluster, &[(0, 1, 3), (10, 1, 0), (10, 2, 1)])?,
            [51_000, 51_000, 11_000]
        );
    }
    for cluster in clusters(ms(5)) {
        let cluster = cluster
            .outage(Outage::cut_off([1], secs(2)..secs(50)))
            .outage(Outage::cut_off([0, 2], secs(40)..secs(70)));
        assert_eq!(
            arrivals(&cluster, &[(10, 1, 4), (10, 2, 1), (45, 2, 1)])?,
            [74_005, 11_005, 46_005]
        );
    }
    Ok(())
}

#[test]
fn a_slow_link_stretches_the_bytes_and_not_the_latency() -> Result<()> {
    for cluster in clusters(ms(5)) {
        let slow = cluster.outage(Outage::slow([1], secs(0)..secs(100), 10.0));
        assert_eq!(
            arrivals(&slow, &[(0, 1, 2), (30, 2, 1), (40, 1, 0)])?,
            [20_005, 31_005, 40_005]
        );
    }
    for cluster in clusters(ms(0)) {
        let reduce = async |w: Worker| w.allreduce(&mut [0u8; 8000], Op::Sum).await;
        let usual = cluster.run(reduce)?.elapsed();
        let slow = cluster.outage(Outage::slow([1], secs(2)..secs(6), 4.0));
        assert_eq!(arrivals(&slow, &[(0, 1, 5)])?, [8000]);
        assert_eq!(slow.run(reduce)?.elapsed(), usual + secs(3));
    }
    Ok(())
}

#[test]
fn each_side_of_a_cut_meets_on_its_own_and_the_servers_are_with_the_others() -> Result<()> {
    for cluster in clusters(ms(0)) {
        let run = cluster.outage(Outage::cut_off([2, 3], secs(1)..secs(60))).run(async |w| {
            let (pair, table) =
                (w.split(w.rank() / 2).await?, w.table::<u8>("t", (0, 0)).open().await?);
            w.sleep(secs(2)).await;
            pair.barrier().await?;
            let (mut times, peek) = (vec![w.now().as_secs()], table.peek());
            peek.await?;
            times.push(w.now().as_secs());
            w.barrier().await.map(|()| [times, vec![w.now().as_secs()]].concat())
        })?;
        assert_eq!(run.outputs(), [[2, 2, 60], [2, 2, 60], [2, 60, 60], [2, 60, 60]]);
    }
    Ok(())
}

#[test]
fn the_watchdog_crashes_those_who_are_cut_off_for_too_long() -> Result<()> {
    for (recovery, counted) in [(Recovery::Replay, [0, 0, 0, 1]), (Recovery::Restart, [1; 4])] {
        for (end, delay, restart) in [(19, 1, None), (100, 1, Some(100)), (30, 60, Some(80))] {
            let [cluster, _] = clusters(ms(0));
            let cluster =
                cluster.recovery(recovery).failure_timeout(secs(5)).restart_delay(secs(delay));
            let lives = Tally::default();
            let run = cluster.outage(Outage::cut_off([3], secs(15)..secs(end))).run(async |w| {
                let started = (lives.count(&w) > 0).then(|| w.now().as_secs());
                let table = w.table::<u32>("t", (1, 1)).open().await?;
                for round in rounds(&w, 4).await? {
                    w.spend(secs(8)).await;
                    table.add(array![[1]]).await?;
                    w.checkpoint(&(round + 1), &()).await?;
                }
                Ok(started)
            })?;
            assert_eq!((run.outputs()[3], run.table::<u32>("t")?.sum()), (restart, 16));
            assert_eq!(restarts(&run), if restart.is_some() { counted } else { [0; 4] });
        }
    }
    Ok(())
}

#[test]
fn a_replay_begins_only_when_the_crash_has_been_noticed() -> Result<()> {
    let cluster = Cluster::simulated(2)
        .failure_timeout(secs(30))
        .recovery(Recovery::Replay)
        .crash(Crash::at_return(1));
    assert_eq!(cluster.run(async |w| Ok(w.now()))?.outputs(), [secs(0), secs(31)]);
    Ok(())
}

#[test]
fn an_outage_that_makes_no_sense_or_that_no_traffic_meets_is_refused() {
    let during = || secs(5)..secs(6);
    let cases = [
        (Outage::cut_off([], during()), "no worker"),
        (Outage::cut_off(0.., during()), "no rank"),
        (Outage::cut_off([1], secs(6)..secs(5)), "end after"),
        (Outage::slow([1], during(), 0.5), "at least 1"),
        (Outage::slow([1], during(), f64::NAN), "at least 1"),
        (Outage::cut_off([1], during()), "no traffic met Outage::cut_off([1], 5s..6s)"),
        (Outage::cut_off([1], secs(1)..secs(60)), "no traffic met"),
        (Outage::slow(0..4, secs(0)..secs(60), 2.0), "no traffic met"),
    ];
    let trainer = async |w: Worker| {
        w.barrier().await?;
        w.sleep(secs(10)).await;
        Ok(())
    };
    for (cluster, (outage, words)) in
        clusters(ms(1)).iter().flat_map(|cluster| cases.iter().map(move |case| (cluster, case)))
    {
        assert_refused(cluster.clone().outage(outage.clone()).run(trainer), &[words]);
    }
    let never = Cluster::simulated(4).outage(Outage::slow(0..4, during(), 2.0));
    assert_refused(never.explore(3, trainer, |_| Ok(())), &["no traffic met"]);
}
