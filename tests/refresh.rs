//! `refresh` against `get`, and its count against a set of the rows that were named.

mod common;

use common::{assert_refused, bits, ms, passes};
use std::collections::BTreeSet;
use trainyard::ndarray::{Array1, Array2, Axis, ShapeBuilder, array};
use trainyard::{Cluster, Consistency, Crash, Recovery, Result, Table, Worker};

const SHAPE: (usize, usize) = (30, 3);
const CONSISTENCIES: [Consistency; 3] = [Consistency::Async, Consistency::Bsp, Consistency::Ssp(1)];

/// The rows that a rank names in a step, or `None` for all.
fn named(step: usize, rank: usize) -> Option<Vec<usize>> {
    let draw = |index| bits(10 * step + rank, index) as usize;
    (draw(0) % 16 > 0).then(|| (0..draw(1) % 4).map(|index| draw(2 + index) % SHAPE.0).collect())
}

async fn add(table: &Table<u32>, step: usize, rank: usize) -> Result<()> {
    match named(step, rank) {
        Some(rows) => table.add_rows_async(&rows, Array2::ones((rows.len(), SHAPE.1))).await,
        None if step.is_multiple_of(2) => table.add(Array2::ones(SHAPE)).await,
        None => table.add_replicated(Array1::ones(SHAPE.1), Axis(0)).await,
    }
}

#[test]
fn it_gives_what_get_does_and_moves_only_the_rows_that_were_named() -> Result<()> {
    passes(&[1, 3], async |w| {
        for (consistency, shards) in CONSISTENCIES.into_iter().flat_map(|one| [(one, 1), (one, 4)])
        {
            let table =
                w.table(&format!("{consistency:?} {shards}"), SHAPE).consistency(consistency);
            let (table, mut copy) =
                (table.shards(shards).open().await?, Array2::from_elem(SHAPE.f(), 9));
            let mut stale = BTreeSet::from_iter(0..SHAPE.0);
            for step in 0..20 {
                add(&table, step, w.rank()).await?;
                w.barrier().await?;
                stale.extend(
                    (0..w.world_size())
                        .flat_map(|rank| named(step, rank).unwrap_or((0..SHAPE.0).collect())),
                );
                // Each worker has a pace of its own.
                if step % (1 + w.rank()) == 0 {
                    assert_eq!(table.refresh(&mut copy).await?, std::mem::take(&mut stale).len());
                    assert_eq!(copy, table.get().await?);
                }
                w.barrier().await?;
            }
            assert_refused(
                table.refresh(&mut Array2::zeros((1, 3))).await,
                &["the copy has shape [1, 3]"],
            );
        }
        let empty = w.table::<u8>("no columns", (4, 0)).open().await?;
        assert_eq!(empty.refresh(&mut Array2::zeros((4, 0))).await?, 4);
        Ok(())
    })
}

/// Its copy is in no checkpoint. It returns the sum of all that the refreshes gave, and of their counts.
async fn trainer(w: Worker, consistency: Consistency) -> Result<(u32, usize)> {
    let table = w.table("t", SHAPE).consistency(consistency).shards(2).open().await?;
    let mut copy = Array2::zeros(SHAPE);
    let ((), (mut seen, mut moved)) = w.load_checkpoint().await?.unwrap_or(((), (0, 0)));
    for step in w.version() as usize..4 {
        add(&table, step, w.rank()).await?;
        w.barrier().await?;
        moved += table.refresh(&mut copy).await?;
        assert_eq!(copy, table.get().await?);
        seen += copy.sum();
        w.checkpoint(&(), &(seen, moved)).await?;
    }
    Ok((seen, moved))
}

#[test]
fn a_replay_gives_the_same_copy_and_count_and_a_restart_the_same_copy() -> Result<()> {
    for consistency in CONSISTENCIES {
        Cluster::simulated(2)
            .recovery(Recovery::Replay)
            .crash_everywhere(async |w| trainer(w, consistency).await)?;
        let restarting = Cluster::simulated(2).recovery(Recovery::Restart);
        restarting.crash_everywhere(async |w| Ok(trainer(w, consistency).await?.0))?;
    }
    Ok(())
}

#[test]
fn a_replay_rebuilds_the_copy_from_the_set_up_and_from_several_refreshes_of_a_round() -> Result<()>
{
    let cluster = Cluster::simulated(2).recovery(Recovery::Replay);
    let explored = cluster.crash_everywhere(async |w| {
        let table = w.table("t", SHAPE).shards(2).consistency(Consistency::Bsp).open().await?;
        let mut copy = Array2::zeros(SHAPE);
        let mut step = async |number: usize| {
            add(&table, number, w.rank()).await?;
            table.refresh(&mut copy).await?;
            assert_eq!(copy, table.get().await?);
            Result::<()>::Ok(())
        };
        step(0).await?;
        step(1).await?;
        w.load_checkpoint::<(), ()>().await?;
        for round in w.version() as usize..3 {
            step(2 * round + 2).await?;
            step(2 * round + 3).await?;
            w.checkpoint(&(), &()).await?;
        }
        Ok(())
    });
    explored.map(drop)
}

#[test]
fn all_rows_move_to_a_worker_that_rejoins_and_after_a_load_that_restores_the_table() -> Result<()> {
    let cluster = Cluster::simulated(2).recovery(Recovery::Regroup).crash(Crash::at_call(1, 2));
    let run = cluster.run(async |w| {
        let (table, mut copy) =
            (w.table("t", (2, 1)).init(array![[3u8], [4]]).open().await?, Array2::zeros((2, 1)));
        let moved = table.refresh(&mut copy).await?;
        w.sleep(ms(2000 * (1 - w.rank() as u64))).await;
        w.regroup().await.map(|_| (moved, copy.sum()))
    })?;
    assert_eq!(run.outputs(), [(2, 7); 2]);

    let dir = tempfile::tempdir()?;
    for expected in [(0, 0), (2, 1)] {
        let run = Cluster::threads(1).checkpoint_dir(dir.path()).run(async |w| {
            let (table, mut copy) =
                (w.table::<u8>("t", (2, 1)).open().await?, Array2::zeros((2, 1)));
            table.refresh(&mut copy).await?;
            w.load_checkpoint::<(), ()>().await?;
            let moved = table.refresh(&mut copy).await?;
            table.add_rows(&[1], array![[1]]).await?;
            w.checkpoint(&(), &()).await.map(|()| (moved, copy.sum()))
        })?;
        assert_eq!(run.outputs(), [expected]);
    }
    Ok(())
}

#[test]
fn only_the_changed_rows_and_their_numbers_count_as_traffic() -> Result<()> {
    let run = Cluster::simulated(1).run(async |w| {
        let (table, mut copy) =
            (w.table::<u32>("t", SHAPE).shards(3).open().await?, Array2::zeros(SHAPE));
        table.refresh(&mut copy).await?;
        table.add_rows(&[0, 29, 0], Array2::ones((3, 3))).await?;
        table.refresh(&mut copy).await
    })?;
    assert_eq!((run.outputs()[0], run.workers()[0].bytes_received), (2, 30 * 12 + 2 * (12 + 8)));
    Ok(())
}
