//! Gathering collectives, messages, split worlds and checkpoints, in runs without crashes.

mod common;

use ErrorKind::{Deadlock, Diverged, Mismatch};
use common::{assert_error, assert_refused, assert_waits, engines, fails, local_engines};
use common::{ms, passes, real, without_lines};
use futures::future::try_join_all;
use std::{collections::BTreeMap, fmt::Debug, sync::Arc, time::Duration};
use trainyard::half::f16;
use trainyard::kernels::{Partial, Variance};
use trainyard::ndarray::{Array, Array1, Array2, array};
use trainyard::{Cluster, Consistency, ErrorKind, Network, Op, Payload, Result, Value, Worker};

/// Moves `make(from, to)` in each way that a payload can travel.
async fn travels<P: Payload + PartialEq + Debug>(
    w: &Worker,
    make: impl Fn(usize, usize) -> P,
) -> Result<()> {
    let (rank, ranks) = (w.rank(), 0..w.world_size());
    let from_all = |to| ranks.clone().map(|from| make(from, to)).collect::<Vec<_>>();
    assert_eq!(*w.allgather(make(rank, 0)).await?, from_all(0));
    assert_eq!(w.alltoall(ranks.clone().map(|to| make(rank, to)).collect()).await?, from_all(rank));
    for tag in 0..3 {
        try_join_all(ranks.clone().map(|to| w.send(to, tag, make(rank, to)))).await?;
    }
    assert_eq!(try_join_all(ranks.clone().map(|from| w.recv::<P>(from, 0))).await?, from_all(rank));
    for tag in [1, 2] {
        let mut heard = BTreeMap::<usize, P>::new();
        for _ in ranks.clone() {
            heard.extend(match tag {
                1 => Some(w.recv_any(tag).await?),
                _ => w.recv_any_until(tag, Duration::MAX).await?,
            });
        }
        assert_eq!(heard.into_values().collect::<Vec<_>>(), from_all(rank));
    }
    w.barrier().await
}

#[test]
fn every_kind_of_payload_travels_in_every_way_with_any_length() -> Result<()> {
    passes(&[1, 2, 5], async |w| {
        let grid = |a, b| Array::from_shape_fn((a, b + 1, 2), |(i, j, k)| real(i + 9 * k, j));
        travels(&w, |a, b| 10 * a + b).await?;
        travels(&w, |a, b| vec![f16::from_f64(real(a, b)); a * (b + 1)]).await?;
        travels(&w, grid).await?;
        travels(&w, |a, b| grid(a, b).reversed_axes().into_shared()).await?;
        travels(&w, |a, b| grid(b, a).into_dyn()).await?;
        travels(&w, |a, b| Value(BTreeMap::from([("é".repeat(a), Some(b))]))).await?;
        travels(&w, |a, b| (a as i8, (vec![b as u32; a], (grid(a, b), Value(()))))).await
    })
}

#[test]
fn reduce_scatter_gives_each_its_share_of_the_fold_in_rank_order() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        for len in [0, 2, 11, 5000] {
            let whole = (0..len).map(|i| real(w.rank(), i) as f32).collect();
            let sum = |i| (0..w.world_size()).map(|rank| real(rank, i) as f32).sum::<f32>();
            let expected: Vec<f32> = w.share(len).map(sum).collect();
            assert_eq!(w.reduce_scatter(whole, Op::Sum).await?, expected);
        }
        Ok(())
    })
}

#[test]
fn partial_results_merge_after_travelling_as_values() -> Result<()> {
    passes(&[1, 4], async |w| {
        let mine = Array1::from_iter(w.share(3).map(|i| 1e9 + i as f64));
        let mut all = Partial::default();
        for Value(part) in &*w.allgather(Value(Partial::of(&mine, Variance))).await? {
            all.merge(part)?;
        }
        assert_eq!((all.count(), all.finish()?), (3, 1.0));
        Ok(())
    })
}

#[test]
fn allreduce_with_prepares_at_once_unless_it_is_refused() -> Result<()> {
    passes(&[3], async |w| {
        let (mut x, mut prepared) = (vec![0.0; 2], false);
        assert_refused(w.allreduce_with(&mut x, Op::BitOr, |x| x[0] = 9.0).await, &["BitOr"]);
        assert_eq!(x, [0.0; 2]);
        let call = w.allreduce_with(&mut x, Op::Sum, |x| (x[1], prepared) = (2.0, true));
        assert!(prepared);
        call.await?;
        assert_eq!(x, [0.0, 6.0]);
        Ok(())
    })
}

#[test]
fn messages_of_one_sender_and_tag_keep_their_order_past_the_window() -> Result<()> {
    passes(&[2], async |w| {
        let other = 1 - w.rank();
        let letter = |i: usize| vec![i; if i.is_multiple_of(100) { 10_000 } else { 1 }];
        try_join_all((0..2200).map(|i| w.send(other, i as u32 % 2, letter(i)))).await?;
        for i in (1..2200).step_by(2).chain((0..2200).step_by(2)) {
            assert_eq!(w.recv::<Vec<usize>>(other, i as u32 % 2).await?, letter(i));
        }
        Ok(())
    })
}

#[test]
fn receives_are_served_in_order_and_a_dropped_one_takes_nothing() -> Result<()> {
    passes(&[2], async |w| {
        let other = 1 - w.rank();
        let mut early = w.recv::<u8>(other, 0);
        assert_waits(&w, &mut early).await;
        drop(early);
        let (answered, first) = (w.recv_any::<u8>(1), w.recv::<u8>(other, 0));
        let second = w.recv_any::<u8>(0);
        w.barrier().await?;
        try_join_all([(0, 1u8), (0, 2), (1, 3), (1, 4)].map(|(tag, x)| w.send(other, tag, x)))
            .await?;
        w.barrier().await?;
        assert_eq!((second.await?, first.await?), ((other, 2), 1));
        // Its message has arrived by now, and must go back to the head of the queue.
        drop(answered);
        assert_eq!([w.recv::<u8>(other, 1).await?, w.recv(other, 1).await?], [3, 4]);
        Ok(())
    })
}

#[test]
fn a_deadline_ends_the_wait_and_leaves_later_messages_alone() -> Result<()> {
    passes(&[2], async |w| {
        let deadline = w.now() + ms(10);
        assert_eq!(w.recv_any_until::<u8>(0, deadline).await?, None);
        assert!(w.now() >= deadline);
        w.barrier().await?;
        w.send(1 - w.rank(), 0, 5u8).await?;
        assert_eq!(w.recv_any_until(0, w.now() + ms(3_600_000)).await?, Some((1 - w.rank(), 5u8)));
        Ok(())
    })
}

#[test]
fn a_full_send_window_holds_up_only_that_receiver() -> Result<()> {
    let cluster = Cluster::simulated(3).network(Network::new(ms(10), f64::INFINITY));
    for (count, bytes) in [(1024, 1), (4, 16 << 20)] {
        cluster.run(async |w| {
            if w.rank() == 0 {
                let letter = Array1::<u8>::zeros(bytes).into_shared();
                try_join_all((0..count).map(|_| w.send(1, 0, letter.clone()))).await?;
                let held = [(); 2].map(|()| w.send(1, 0, letter.clone()));
                w.send(2, 0, letter).await?;
                assert_eq!(w.now(), ms(0));
                try_join_all(held).await?;
                assert_eq!(w.now(), ms(10), "messages leave the window on arrival, unreceived");
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_window_counts_real_bytes_whatever_the_payload_scale() -> Result<()> {
    let run = Cluster::simulated(1).payload_scale(1e6).run(async |w| {
        try_join_all((0..10).map(|_| w.send(0, 0, vec![0u8; 1000]))).await?;
        Ok(w.now())
    })?;
    assert_eq!((run.outputs()[0], run.workers()[0].bytes_sent), (ms(0), 10_000_000_000));
    Ok(())
}

#[test]
fn messages_never_received_are_a_warning() -> Result<()> {
    let log = tempfile::NamedTempFile::new()?;
    tracing_subscriber::fmt().with_ansi(false).with_writer(Arc::new(log.reopen()?)).init();
    for (earlier, cluster) in local_engines(&[3]).iter().enumerate() {
        cluster.run(async |w| {
            w.send(0, 4242, 1u8).await?;
            w.send(w.rank(), 4343, 1u8).await?;
            w.recv::<u8>(w.rank(), 4343).await
        })?;
        let text = std::fs::read_to_string(log.path())?;
        println!("{text}");
        assert!(text.matches("tag 4242").count() > earlier && text.contains("WARN"));
        assert!(!text.contains("tag 4343"));
    }
    Ok(())
}

#[test]
fn split_worlds_nest_and_have_their_own_collectives_messages_and_tables() -> Result<()> {
    passes(&[1, 7], async |w| {
        let half = w.split(usize::MAX - w.rank() % 2).await?;
        let quarter = half.split(half.rank() % 2).await?;
        let worlds = [(&w, 1), (&half, 2), (&quarter, 4)];
        for (world, stride) in worlds {
            world.send((world.rank() + 1) % world.world_size(), 0, (w.rank(), stride)).await?;
        }
        for (world, stride) in worlds.into_iter().rev() {
            let members: Vec<_> = (w.rank() % stride..w.world_size()).step_by(stride).collect();
            assert_eq!((world.rank(), world.world_size()), (w.rank() / stride, members.len()));
            assert_eq!(*world.allgather(w.rank()).await?, members);
            let previous = (world.rank() + members.len() - 1) % members.len();
            assert_eq!(world.recv_any(0).await?, (previous, (members[previous], stride)));
            let mut last = w.rank();
            world.broadcast(&mut last, members.len() - 1).await?;
            assert_eq!(Some(&last), members.last());
            let table = world.table("t", (1, 1)).init(array![[100 * w.rank()]]);
            let table = table.consistency(Consistency::Bsp).open().await?;
            table.add(array![[w.rank()]]).await?;
            assert_eq!(
                table.get().await?[[0, 0]],
                100 * members[0] + members.iter().sum::<usize>()
            );
        }
        for _ in 0..w.rank() % 2 * 3 {
            half.barrier().await?;
        }
        w.barrier().await
    })
}

#[test]
fn a_run_gives_a_split_worlds_table_only_if_its_name_is_unique() -> Result<()> {
    for cluster in local_engines(&[4]) {
        let run = cluster.run(async |w| {
            let half = w.split(w.rank() / 2).await?;
            half.table::<u8>("both", (1, 1)).open().await?;
            let own = half.table(&format!("half {}", w.rank() / 2), (1, 1)).open().await?;
            own.add(array![[w.rank()]]).await
        })?;
        assert_eq!(run.table::<usize>("half 1")?, array![[5]]);
        assert_refused(run.table::<u8>("both"), &["\"both\"", "worlds"]);
    }
    Ok(())
}

#[test]
fn checkpoints_raise_the_version_and_a_later_load_gives_the_newest() -> Result<()> {
    passes(&[1, 3], async |w| {
        assert_eq!(w.load_checkpoint::<u64, usize>().await?, None);
        for round in 0..3 {
            assert_eq!(w.version(), round);
            w.checkpoint(&round, &w.rank()).await?;
        }
        assert_eq!((w.load_checkpoint().await?, w.version()), (Some((2, w.rank())), 3));
        Ok(())
    })?;
    passes(&[2], async |w| w.checkpoint(&"no load is needed without crashes", &()).await)
}

#[test]
fn with_random_crashes_or_a_directory_the_load_must_come_before_a_checkpoint() -> Result<()> {
    let (cluster, folder) = (Cluster::simulated(1), tempfile::tempdir()?);
    for cluster in
        [cluster.clone().random_crashes(Duration::MAX), cluster.checkpoint_dir(folder.path())]
    {
        let run = cluster.run(async |w| w.checkpoint(&1, &()).await);
        assert_error(run, Mismatch, &["before the first load_checkpoint"]);
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused_and_the_worker_goes_on() -> Result<()> {
    passes(&[4], async |w| {
        let half = w.split(w.rank() % 2).await?;
        assert_refused(w.send(4, 0, 1u8).await, &["send", "rank 4", file!()]);
        assert_refused(half.send(2, 0, 1u8).await, &["send", "rank 2"]);
        assert_refused(w.recv::<u8>(usize::MAX, 0).await, &["recv", &usize::MAX.to_string()]);
        assert_refused(w.alltoall(vec![1u8; 3]).await, &["alltoall", "3", "4"]);
        assert_refused(w.reduce_scatter(vec![1u8], Op::Mean).await, &["reduce_scatter", "Mean"]);
        assert_refused(half.checkpoint(&1, &()).await, &["checkpoint", "split"]);
        assert_refused(half.load_checkpoint::<u8, ()>().await, &["load_checkpoint", "split"]);
        // Serde refuses a cell that is borrowed.
        let locked = std::cell::RefCell::new(0u8);
        let refused = {
            let _borrow = locked.borrow_mut();
            w.checkpoint(&(), &locked)
        };
        assert_refused(refused.await, &["checkpoint", "borrowed"]);
        assert_eq!((*w.allgather(1u8).await?).len() as u64 + w.version(), 4);
        Ok(())
    })
}

#[test]
fn ensure_same_compares_bits_by_logical_index() -> Result<()> {
    passes(&[1, 3], async |w| {
        let nan = if w.rank() == 0 { f32::NAN } else { -f32::NAN };
        let rows = array![[1.0, 2.0], [3.0, nan]];
        let columns = array![[1.0, 3.0], [2.0, nan]].reversed_axes();
        w.ensure_same("model", if w.rank() == 1 { &columns } else { &rows }).await?;
        w.ensure_same("nothing", &[0u8; 0]).await
    })?;
    fails(&[2], Diverged, &["\"bias\"", "-0"], async |w| {
        w.ensure_same("bias", &[0.0, -0.0][w.rank()]).await
    });
    Ok(())
}

#[test]
fn a_divergence_names_the_ranks_and_the_first_element() {
    for cluster in engines(&[4]) {
        let run = cluster.run(async |w| {
            let mut model = Array2::<f32>::ones((2, 3));
            if w.rank() == 2 {
                (model[[1, 0]], model[[1, 2]]) = (1.5, 7.0);
            }
            w.ensure_same("model", &model).await
        });
        let expected = "\
ensure_same (\"model\", f32[2, 3]) at HERE: workers differ, first at element [1, 0]
  ranks 0-1, 3  have 1.0
  rank 2        has 1.5
Look for a starting value that was not broadcast, or an update that only some ranks make.";
        assert_eq!(without_lines(&assert_error(run, Diverged, &[]), file!()), expected);
    }
    fails(&[2], Diverged, &["element [1, 2, 3]"], async |w| {
        let mut cube = Array::<u8, _>::zeros((2, 4, 5));
        cube[[1, 2, 3]] = w.rank() as u8;
        w.ensure_same("cube", &cube).await
    });
    fails(&[3], Diverged, &["checkpoint", "global", "rank 2"], async |w| {
        w.checkpoint(&(w.rank() / 2), &()).await
    });
}

#[test]
fn a_message_of_another_type_names_both_ends() {
    for cluster in engines(&[2]) {
        let run = cluster.run(async |w| match w.rank() {
            0 => w.send(1, 7, vec![1f32; 3]).await,
            _ => w.recv::<Vec<f64>>(0, 7).await.map(drop),
        });
        let expected = "rank 1: recv at HERE: the message with tag 7 that rank 0 sent at HERE is \
                        Vec<f32>, not Vec<f64>";
        assert_eq!(without_lines(&assert_error(run, Mismatch, &[]), file!()), expected);
    }
    fails(&[1], Mismatch, &["recv", "u8"], async |w| {
        w.send(0, 0, array![1u8]).await?;
        w.recv::<Array2<u8>>(0, 0).await.map(drop)
    });
    fails(&[1], Mismatch, &["recv_any", "String"], async |w| {
        w.send(0, 0, Value(1.5)).await?;
        w.recv_any::<Value<String>>(0).await.map(drop)
    });
}

#[test]
fn workers_that_disagree_on_a_gathering_collective_are_a_mismatch() {
    fails(&[2], Mismatch, &["allgather", "u8", "i8"], async |w| match w.rank() {
        0 => w.allgather(vec![1u8]).await.map(drop),
        _ => w.allgather(vec![1i8]).await.map(drop),
    });
    fails(&[2], Mismatch, &["reduce_scatter", "u8[2]", "u8[3]"], async |w| {
        w.reduce_scatter(vec![1u8; 2 + w.rank()], Op::Sum).await.map(drop)
    });
    fails(&[4], Mismatch, &["rank 1", "rank 3", "alltoall", "barrier"], async |w| {
        let half = w.split(w.rank() % 2).await?;
        if w.rank() == 3 {
            half.alltoall(vec![0u8; 2]).await.map(drop)
        } else {
            half.barrier().await
        }
    });
}

#[test]
fn a_checkpoint_must_be_the_only_unfinished_call_from_start_to_end() {
    fails(&[2], Mismatch, &["checkpoint", "recv_any", "unfinished"], async |w| {
        let _before = w.recv_any::<u8>(0);
        w.checkpoint(&1, &()).await
    });
    fails(&[2], Mismatch, &["checkpoint", "send", "unfinished"], async |w| {
        let (checkpoint, during) = (w.checkpoint(&1, &()), w.send(0, 0, 1u8));
        checkpoint.await.and(during.await)
    });
}

#[test]
fn a_receive_with_the_wrong_tag_is_a_deadlock_that_says_what_is_awaited() {
    fails(&[2], Deadlock, &["rank 1", "recv", "tag 8", "returned", file!()], async |w| {
        if w.rank() == 0 { w.send(1, 7, 1u8).await } else { w.recv::<u8>(0, 8).await.map(drop) }
    });
}
