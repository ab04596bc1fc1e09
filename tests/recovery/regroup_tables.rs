//! Tables and stored checkpoints while workers are lost and rejoin.

use crate::common::assert_error;
use crate::regroup::cluster;
use crate::{Tally, secs, unless_lost};
use trainyard::ErrorKind::{Checkpoint, WorkerLost};
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Consistency, Crash, Network, Outage, Result, Table, Worker};

/// Each worker counts in a row of its own.
async fn counts(w: &Worker, consistency: Consistency) -> Result<Table<u32>> {
    w.table("counts", (3, 1)).shards(2).consistency(consistency).open().await
}

#[test]
fn an_add_that_had_left_is_in_its_round_and_later_rounds_do_not_wait() -> Result<()> {
    let cluster = cluster(3).crash(Crash::after_call(2, 3).for_good());
    let run = cluster.run(async |w| {
        let (table, mut seen) = (counts(&w, Consistency::Bsp).await?, Vec::new());
        for _ in 0..3 {
            // That of rank 2 is the last to arrive.
            w.sleep(secs(w.rank() as u64)).await;
            table.add_rows(&[w.id()], array![[1]]).await?;
            seen.push(table.get().await?.sum());
        }
        Ok(seen)
    })?;
    assert_eq!(run.outputs(), [[3, 6, 8]; 2]);
    Ok(())
}

#[test]
fn rounds_do_not_wait_for_an_add_that_is_stuck_in_a_cut_and_it_is_not_lost() -> Result<()> {
    let cut =
        cluster(3).network(Network::ideal()).outage(Outage::cut_off([2], secs(15)..secs(1000)));
    let run = cut.failure_timeout(secs(10)).run(async |w| {
        let table = counts(&w, Consistency::Bsp).await?;
        for _ in 0..4 {
            w.spend(secs(10)).await;
            table.add_rows(&[w.id()], array![[1]]).await?;
        }
        Ok(())
    })?;
    assert_eq!(
        (run.elapsed(), run.table("counts")?),
        (secs(45), array![[4u32], [4], [2]].into_shared())
    );
    Ok(())
}

#[test]
fn a_worker_rejoins_at_the_slowest_clock_also_of_a_table_made_without_it() -> Result<()> {
    for consistency in [Consistency::Bsp, Consistency::Ssp(0)] {
        let lives = Tally::default();
        let cluster = cluster(3)
            .network(Network::ideal())
            .restart_delay(secs(15))
            .crash(Crash::at_call(0, 0));
        let run = cluster.run(async |w| {
            if lives.count(&w) > 0 {
                let table = counts(&w, consistency).await?;
                assert_eq!(table.get().await?.sum(), 100 + 2);
                assert_error(table.add(Array2::ones((3, 1))).await, WorkerLost, &["regroup"]);
            }
            let mut seen = Vec::new();
            while w.now() < secs(40) {
                w.regroup().await?;
                let table = w.table("counts", (3, 1)).shards(2).init(array![[100u32], [0], [0]]);
                let table = table.consistency(consistency).open().await?;
                w.spend(secs(10)).await;
                table.add_rows(&[w.id()], array![[1]]).await?;
                seen.push(table.get().await?.sum() - 100);
            }
            Ok(seen)
        })?;
        assert_eq!(run.outputs(), [vec![7, 10], vec![2, 4, 7, 10], vec![2, 4, 7, 10]]);
    }
    Ok(())
}

#[test]
fn a_smaller_world_stores_its_members_alone() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let lossy = cluster(3).checkpoint_dir(dir.path()).crash(Crash::at_call(1, 3).for_good());
    lossy.run(async |w| {
        let table = counts(&w, Consistency::Bsp).await?;
        w.load_checkpoint::<(), ()>().await?;
        table.add_rows(&[w.id()], array![[5]]).await?;
        assert_eq!(unless_lost(w.barrier().await)?, None);
        w.regroup().await?.checkpoint(&(), &w.id()).await
    })?;
    let resume = async |w: Worker| {
        let table = counts(&w, Consistency::Bsp).await?;
        let ((), ids) = w.load_checkpoint_all::<(), usize>().await?.unwrap();
        table.add_rows(&[w.id()], array![[1]]).await?;
        Ok((ids, table.get().await?.sum()))
    };
    let all = Cluster::threads(3).checkpoint_dir(dir.path());
    assert_error(all.run(resume), Checkpoint, &["written by 2 workers", "allow_resize"]);
    assert_eq!(all.allow_resize(true).run(resume)?.outputs()[2], (vec![0, 2], 18));

    // A worker that is lost before the load keeps nobody from the stored tables.
    let early = cluster(3)
        .checkpoint_dir(dir.path())
        .allow_resize(true)
        .crash(Crash::at_call(2, 1).for_good());
    assert_eq!(early.run(resume)?.outputs(), vec![(vec![0, 2], 17); 2]);
    Ok(())
}
