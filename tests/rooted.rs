//! `reduce`, `gather`, `scatter` and `group`, against plain loops and the formulas of their times.

mod common;

use common::{assert_refused, fails, ms, passes, real};
use std::time::Duration;
use trainyard::ErrorKind::{Deadlock, Mismatch};
use trainyard::ndarray::array;
use trainyard::{Cluster, Consistency, Network, Op, Recovery, Result, Value, Worker};

#[test]
fn reduce_gives_the_root_the_fold_in_rank_order_and_leaves_the_others_alone() -> Result<()> {
    passes(&[1, 2, 3], async |w| {
        // The longer one is past the size at which an allreduce under MPI goes another way.
        for (root, len) in (0..w.world_size()).flat_map(|root| [(root, 3), (root, 20_000)]) {
            let own = Vec::from_iter((0..len).map(|index| real(w.rank(), index)));
            let sum =
                |index| (0..w.world_size()).map(|rank| real(rank, index)).reduce(|a, b| a + b);
            let mut buffer = own.clone();
            w.reduce(&mut buffer, Op::Sum, root).await?;
            assert!(
                buffer == if w.rank() == root { (0..len).flat_map(sum).collect() } else { own }
            );
        }
        Ok(())
    })
}

#[test]
fn gather_and_scatter_move_parts_of_any_length() -> Result<()> {
    passes(&[1, 2, 4], async |w| {
        let part = |rank: usize| (vec![rank as u16; 30 * rank], Value(format!("rank {rank}")));
        let unwrapped = |(cells, Value(text))| (cells, text);
        for root in 0..w.world_size() {
            let gathered = w.gather(part(w.rank()), root).await?;
            let expected = (0..w.world_size()).filter(|_| w.rank() == root).map(part);
            assert!(gathered.iter().cloned().map(unwrapped).eq(expected.map(unwrapped)));
            assert_eq!(unwrapped(w.scatter(gathered, root).await?), unwrapped(part(w.rank())));
        }
        Ok(())
    })
}

#[test]
fn bad_arguments_are_refused_and_the_worker_goes_on() -> Result<()> {
    passes(&[3], async |w| {
        let (mut buffer, other) = (vec![1u8], (w.rank() + 1) % 3);
        assert_refused(w.reduce(&mut buffer, Op::Sum, 3).await, &["no rank 3"]);
        assert_refused(w.reduce(&mut buffer, Op::Mean, 0).await, &["Mean"]);
        assert_refused(w.gather(1u8, 3).await, &["no rank 3"]);
        assert_refused(w.scatter(vec![1u8], w.rank()).await, &["each of 3 workers, found 1"]);
        assert_refused(w.scatter(vec![1u8; 3], other).await, &["only the root"]);
        assert_refused(w.group(&[]).await, &["leaves out the caller"]);
        assert_refused(w.group(&[other]).await, &["leaves out the caller"]);
        assert_refused(w.group(&[w.rank(), other, other]).await, &["twice"]);
        assert_refused(w.group(&[w.rank(), 3]).await, &["no rank 3"]);
        assert_eq!(w.allreduce_owned(buffer, Op::Sum).await?, [3]);
        Ok(())
    })
}

#[test]
fn groups_have_the_order_of_their_list_and_one_list_may_make_several() -> Result<()> {
    passes(&[4], async |w| {
        if w.rank() == 1 {
            return Ok(());
        }
        let (first, second) = (w.group(&[3, 0, 2]), w.group(&[3, 0, 2]));
        let (first, second) = (first.await?, second.await?);
        assert_eq!(*first.allgather(w.rank()).await?, [3, 0, 2]);
        let (next, previous) = ((first.rank() + 1) % 3, (first.rank() + 2) % 3);
        first.send(next, 0, 1u8).await?;
        second.send(next, 0, 2u8).await?;
        assert_eq!(second.recv::<u8>(previous, 0).await?, 2);
        assert_eq!(first.recv::<u8>(previous, 0).await?, 1);
        if first.rank() > 0 {
            assert_eq!(*first.group(&[2, 1]).await?.allgather(w.rank()).await?, [2, 0]);
        }
        // In any other order, the 1 is rounded away.
        let own = [1e9f32, 0.0, 1.0, -1e9][w.rank()];
        let table = first.table("sum", (1, 1)).consistency(Consistency::Bsp).open().await?;
        table.add(array![[own]]).await?;
        assert_eq!(
            (table.get().await?[[0, 0]], first.allreduce_owned(own, Op::Sum).await?),
            (1.0, 1.0)
        );
        Ok(())
    })
}

#[test]
fn other_roots_and_other_lists_are_diagnosed() {
    fails(&[2], Mismatch, &["reduce (Sum, root 0, u8)", "root 1"], async |w| {
        w.reduce(&mut 1u8, Op::Sum, w.rank()).await
    });
    fails(&[2], Deadlock, &["group ([0, 1])", "group ([1, 0])", "same order"], async |w| {
        w.group(&[w.rank(), 1 - w.rank()]).await.map(drop)
    });
}

#[test]
fn they_take_the_time_of_a_binomial_tree() -> Result<()> {
    let cluster = Cluster::simulated(8).network(Network::new(ms(1), 1e6));
    let time = |call: u8| {
        let run = cluster.run(async |w| match call {
            0 => w.reduce(&mut [0u8; 100], Op::Max, 2).await,
            1 => w.gather(vec![0u8; 1000], 2).await.map(drop),
            _ => {
                w.scatter(vec![vec![0u8; 1000]; 8 * usize::from(w.rank() == 2)], 2).await.map(drop)
            }
        });
        run.map(|run| run.elapsed())
    };
    assert_eq!(time(0)?, 3 * Duration::from_micros(1100));
    assert_eq!([time(1)?, time(2)?], [ms(3 + 7); 2]);
    Ok(())
}

#[test]
fn they_are_replayed_after_a_crash() -> Result<()> {
    let trainer = async |w: Worker| {
        let reversed = w.group(&[2, 1, 0]).await?;
        let mut total = w.load_checkpoint::<(), u64>().await?.map_or(1, |((), total)| total);
        for round in w.version()..3 {
            let root = round as usize;
            reversed.reduce(&mut total, Op::Sum, root).await?;
            let parts = w.gather(total, root).await?;
            total += reversed.group(&[2, 1, 0]).await?.scatter(parts, root).await?;
            w.checkpoint(&(), &total).await?;
        }
        Ok(total)
    };
    Cluster::simulated(3).recovery(Recovery::Replay).crash_everywhere(trainer).map(drop)
}
