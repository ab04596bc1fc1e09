//! Trainers with a bug that can be switched on: the right tool finds it, and otherwise passes them.

mod common;

use common::{assert_error, ms, without_lines};
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use trainyard::ErrorKind::{self, *};
use trainyard::half::f16;
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Consistency, Network, Noise, Op, Recovery, Result, Sim, Worker};

#[derive(Clone, Copy)]
enum Tool {
    Run,
    CheckFinite,
    SynchronousSends,
    TimeLimit,
    Explore,
    CrashEverywhere,
    ReplayEverywhere,
    CheckDeterminism,
}

fn cluster() -> Cluster<Sim> {
    Cluster::simulated(4)
}

/// Returns the tool's message for the trainer with its bug. The mended trainer must pass, and a
/// bug meant for a special tool must be one that a plain run misses.
#[track_caller]
fn caught(
    (tool, kind): (Tool, ErrorKind),
    words: &[&str],
    trainer: impl AsyncFn(Worker, bool) -> Result<f32> + Sync,
) -> String {
    let test = |tool, bug| {
        let trainer = async |w| trainer(w, bug).await;
        match tool {
            Tool::Run => cluster().run(trainer).map(drop),
            Tool::CheckFinite => cluster().check_finite(true).run(trainer).map(drop),
            Tool::SynchronousSends => cluster().synchronous_sends(true).run(trainer).map(drop),
            Tool::TimeLimit => cluster().time_limit(ms(1000)).run(trainer).map(drop),
            Tool::CrashEverywhere => cluster().crash_everywhere(trainer).map(drop),
            Tool::ReplayEverywhere => {
                cluster().recovery(Recovery::Replay).crash_everywhere(trainer).map(drop)
            }
            Tool::CheckDeterminism => cluster().check_determinism(trainer),
            Tool::Explore => {
                let usual = cluster().run(trainer)?;
                let found = cluster().explore(100, trainer, |run| {
                    assert_eq!(run.outputs(), usual.outputs());
                    Ok(())
                });
                found.map(drop)
            }
        }
    };
    test(tool, false).expect("the mended trainer should pass");
    if !matches!(tool, Tool::Run) {
        test(Tool::Run, true).expect("a plain run should miss this bug");
    }
    let message = without_lines(&assert_error(test(tool, true), kind, words), file!());
    if matches!(tool, Tool::Explore) {
        let (_, faults) = message.split_once("needs only this:\n").expect("the schedule is shrunk");
        assert!(faults.lines().take_while(|line| line.starts_with("  ")).count() <= 2);
    }
    message
}

async fn sum(w: &Worker, mut value: f32) -> Result<f32> {
    w.allreduce(&mut value, Op::Sum).await?;
    Ok(value)
}

#[test]
fn a_missing_barrier() {
    let message = caught((Tool::Explore, Panic), &[], async |w, bug| {
        let total = w.table::<f32>("total", (1, 1)).open().await?;
        total.add(array![[1.0]]).await?;
        if !bug {
            w.barrier().await?;
        }
        Ok(total.get().await?.sum())
    });
    assert_eq!(
        message,
        "\
the check failed: assertion `left == right` failed
  left: [4.0, 3.0, 3.0, 3.0]
 right: [4.0, 4.0, 4.0, 4.0]
This happened under the schedule of seed 0, of which it needs only this:
  rank 0's add at HERE arrives 100 µs late
To run that schedule alone, set
TRAINYARD_SEED=0"
    );
}

#[test]
fn a_race_that_needs_one_worker_to_be_a_thousand_times_late() -> Result<()> {
    // The message takes 25 µs, and rank 0 allows it a thousand times that.
    let trainer = async |w: Worker, bug| match w.rank() {
        0 if bug => Ok(w.recv_any_until(0, ms(25)).await?.map_or(0.0, |(_, loss)| loss)),
        0 => w.recv(3, 0).await,
        3 => w.send(0, 0, 0.5f32).await.map(|()| 0.0),
        _ => Ok(0.0),
    };
    let jittery = cluster().network(Network::ethernet_10g().jitter(Noise::log_normal(1.0)));
    for seed in 0..100 {
        let run = jittery.clone().seed(seed).run(async |w| trainer(w, true).await)?;
        assert_eq!(run.outputs()[0], 0.5);
    }
    caught(
        (Tool::Explore, Panic),
        &["rank 3's send at", "arrives 30 ms late", "TRAINYARD_SEED="],
        trainer,
    );
    Ok(())
}

#[test]
fn floats_summed_in_their_order_of_arrival() {
    caught((Tool::Explore, Panic), &["send at", "late", "TRAINYARD_SEED="], async |w, bug| {
        w.send(0, 0, [1e8f32, 1.0, -1e8, 1.0][w.rank()]).await?;
        let mut total = 0.0;
        for from in (0..4).filter(|_| w.rank() == 0) {
            total += if bug { w.recv_any::<f32>(0).await?.1 } else { w.recv(from, 0).await? };
        }
        Ok(total)
    });
}

#[test]
fn a_collective_that_each_worker_enters_by_its_own_clock() {
    caught((Tool::Explore, Mismatch), &["allreduce", "TRAINYARD_SEED="], async |w, bug| {
        for step in 1..=6 {
            w.spend(ms(10)).await;
            if if bug { w.now() > ms(35) } else { step > 3 } {
                sum(&w, 1.0).await?;
            }
        }
        w.barrier().await.map(|()| 0.0)
    });
}

#[test]
fn a_rank_that_skips_a_collective() {
    let message = caught((Tool::Run, Mismatch), &[], async |w, bug| {
        let loss = if bug && w.rank() == 2 { 0.0 } else { sum(&w, 1.0).await? };
        w.barrier().await.map(|()| loss)
    });
    assert_eq!(
        message,
        "\
workers disagree on collective #0
  ranks 0-1, 3  call allreduce (Sum, f32) at HERE
  rank 2        calls barrier at HERE
Collectives are matched by their order: look for one that only some ranks make."
    );
}

#[test]
fn uneven_batch_counts() {
    let words = ["ranks 0-1  wait in allreduce #2", "ranks 2-3  have returned", "loop count"];
    caught((Tool::Run, Deadlock), &words, async |w, bug| {
        let batches = if bug { w.share(10).len() } else { 10usize.div_ceil(w.world_size()) };
        for _ in 0..batches {
            sum(&w, 1.0).await?;
        }
        Ok(0.0)
    });
}

#[test]
fn a_worker_out_of_batches_that_holds_up_a_bsp_table() {
    caught((Tool::Run, Deadlock), &["\"weights\"", "barrier", "finish"], async |w, bug| {
        let weights = w.table("weights", (1, 1)).consistency(Consistency::Bsp).open().await?;
        for _ in w.share(10) {
            weights.add(array![[1f32]]).await?;
        }
        if !bug {
            weights.finish().await?;
        }
        w.barrier().await.map(|()| 0.0)
    });
}

#[test]
fn a_ring_in_which_everyone_receives_first() {
    caught((Tool::Run, Deadlock), &["recv", file!()], async |w, bug| {
        let from_left = w.recv((w.rank() + 3) % 4, 0);
        let pass_on = || w.send((w.rank() + 1) % 4, 0, 1f32);
        if !bug {
            return pass_on().await.and(from_left.await);
        }
        let value = from_left.await?;
        pass_on().await.map(|()| value)
    });
}

#[test]
fn replicas_that_start_from_different_weights() {
    caught((Tool::Run, Diverged), &["\"weights\"", file!()], async |w, bug| {
        let mut weights = vec![0.5, w.rank() as f32];
        if !bug {
            w.broadcast(&mut weights, 0).await?;
        }
        w.ensure_same("weights", &weights).await.map(|()| weights[1])
    });
}

#[test]
fn optimiser_state_left_out_of_the_checkpoint() {
    let message = caught((Tool::CrashEverywhere, Diverged), &[], async |w, bug| {
        let ((start, mut weight), saved) = w.load_checkpoint().await?.unwrap_or(((0, 8.0), 0.0));
        let mut velocity = if bug { 0.0 } else { saved };
        for step in start..3 {
            velocity = 0.5 * velocity + sum(&w, weight).await?;
            weight -= velocity / 16.0;
            w.checkpoint(&(step + 1, weight), &velocity).await?;
        }
        Ok(weight)
    });
    assert!(message.starts_with("the trainer passes without a crash, but not when rank 0 crashes"));
    assert!(message.contains("is not in the checkpoint (an optimiser's,"));
    assert!(message.ends_with("add .crash(Crash::after_call(0, 2)) to the cluster."));
}

#[test]
fn a_data_cursor_left_out_of_the_checkpoint() {
    let words = ["of table \"seen\"", ".crash(Crash::"];
    caught((Tool::CrashEverywhere, Diverged), &words, async |w, bug| {
        let seen = w.table("seen", (3, 1)).shards(2).open().await?;
        let (start, ()) = w.load_checkpoint().await?.unwrap_or((0, ()));
        for (step, row) in (start..3).zip(if bug { 0 } else { start }..) {
            seen.add_rows(&[row], array![[1u32]]).await?;
            w.checkpoint(&(step + 1), &()).await?;
        }
        Ok(0.0)
    });
}

#[test]
fn a_checkpoint_in_the_middle_of_a_round_that_is_to_be_replayed() {
    let words =
        ["rank 0 crashes", "between a checkpoint and the end of its round", ".crash(Crash::"];
    caught((Tool::ReplayEverywhere, Mismatch), &words, async |w, bug| {
        let (start, ()) = w.load_checkpoint().await?.unwrap_or((0, ()));
        for step in start..2 {
            sum(&w, 1.0).await?;
            if bug {
                w.checkpoint(&(step + 1), &()).await?;
            }
            w.barrier().await?;
            if !bug {
                w.checkpoint(&(step + 1), &()).await?;
            }
        }
        Ok(0.0)
    });
}

#[test]
fn gradients_flattened_in_the_order_of_a_hash_map() {
    let message = caught((Tool::CheckDeterminism, Diverged), &[], async |w, bug| {
        let layers: HashMap<u8, f32> = (0..64).map(|layer| (layer, layer.into())).collect();
        let mut flat: Vec<f32> = match bug {
            true => layers.into_values().collect(),
            false => (0..64).map(|layer| layers[&layer]).collect(),
        };
        w.allreduce(&mut flat, Op::Sum).await.map(|()| flat[0])
    });
    assert_eq!(
        message,
        "\
two runs with the same seed differ, first in data
  rank 0 calls allreduce (Sum, f32[64]) at HERE, at 0 ns, with other values each time
The usual causes are an unseeded random generator, the order of a HashMap or a HashSet, and the wall clock."
    );
}

#[test]
fn an_unseeded_generator_on_one_rank() {
    let words = ["rank 2", "\"weights\"", "unseeded"];
    caught((Tool::CheckDeterminism, Diverged), &words, async |w, bug| {
        let weights = w.table("weights", (1, 1)).open().await?;
        let draw = if bug && w.rank() == 2 { RandomState::new().hash_one(0) } else { 7 };
        weights.add(array![[draw]]).await.map(|()| 0.0)
    });
}

#[test]
fn a_nan_from_the_mean_of_an_empty_batch_on_one_rank() {
    let message = caught((Tool::CheckFinite, NotFinite), &[], async |w, bug| {
        let rows = w.share(3).len() as f32;
        let mut gradient = Array2::from_elem((2, 3), rows);
        gradient[[1, 2]] /= if bug { rows } else { rows.max(1.0) };
        w.allreduce(&mut gradient, Op::Mean).await.map(|()| gradient.sum())
    });
    assert!(
        message.starts_with("rank 3: allreduce (Mean, f32[2, 3]) at HERE: element [1, 2] is NaN\n")
    );
    assert!(message.contains("division by zero"));
}

#[test]
fn a_timeout_in_seconds_that_was_meant_in_milliseconds() {
    let words = ["limit of 1 s", "rank 1        waits in recv_any_until"];
    caught((Tool::TimeLimit, TimeLimit), &words, async |w, bug| {
        if w.rank() == 1 {
            w.recv_any_until::<u8>(0, ms(if bug { 50_000 } else { 50 })).await?;
        }
        sum(&w, 1.0).await
    });
}

#[test]
fn a_loop_that_polls_without_a_pause() {
    let message = caught((Tool::Run, TimeLimit), &[], async |w, bug| {
        let ready = w.table::<u8>("ready", (1, 1)).open().await?;
        if w.rank() > 0 {
            ready.add(array![[1]]).await?;
        }
        while w.rank() == 0 && ready.peek().await?.sum() < 3 {
            if !bug {
                w.sleep(ms(1)).await;
            }
        }
        Ok(0.0)
    });
    assert_eq!(
        message,
        "\
rank 0: the worker has made 100,000 calls at the one instant 50 µs, which keeps simulated time from \
moving; its last call was peek at HERE
Put a `sleep` or a `spend` in a loop that polls."
    );
}

#[test]
fn two_buckets_reduced_in_opposite_order() {
    caught((Tool::Run, Mismatch), &["opposite order"], async |w, bug| {
        let mut buckets = [1f32, 100.0];
        let is_swapped = bug && w.rank() == 1;
        if !is_swapped {
            w.allreduce(&mut buckets[0], Op::Mean).await?;
        }
        w.allreduce(&mut buckets[1], Op::Mean).await?;
        if is_swapped {
            w.allreduce(&mut buckets[0], Op::Mean).await?;
        }
        Ok(buckets[0])
    });
}

#[test]
fn named_buckets_that_one_line_reduces_in_opposite_order() {
    let words = ["allreduce \"bias\"", "allreduce \"weights\"", "different orders"];
    caught((Tool::Run, Mismatch), &words, async |w, bug| {
        let mut buckets = [("weights", 1f32), ("bias", 100.0)];
        buckets.rotate_left(usize::from(bug && w.rank() == 1));
        for (name, gradient) in &mut buckets {
            w.named(name).allreduce(gradient, Op::Mean).await?;
        }
        Ok(buckets[0].1)
    });
}

#[test]
fn neighbours_that_both_send_before_they_receive() {
    caught((Tool::SynchronousSends, Deadlock), &["waits in send (to rank 1"], async |w, bug| {
        let early = (!bug).then(|| w.recv(w.rank() ^ 1, 0));
        w.send(w.rank() ^ 1, 0, 1f32).await?;
        early.unwrap_or_else(|| w.recv(w.rank() ^ 1, 0)).await
    });
}

#[test]
fn a_sum_in_half_precision_that_overflows() {
    caught((Tool::Run, NotFinite), &["allreduce (Sum, f16)", "overflowed"], async |w, bug| {
        let op = if bug { Op::Sum } else { Op::Mean };
        let gradient = w.allreduce_owned(f16::from_f32(20_000.0), op).await?;
        w.allreduce_owned(gradient.to_f32(), Op::Mean).await
    });
}

#[test]
fn replicas_that_each_clip_by_their_own_norm() {
    let words = ["first at global[1][0]", "rank 3  has 0.625", "\nThe replicas have drifted"];
    caught((Tool::Run, Diverged), &words, async |w, bug| {
        let own = 1.0 + w.rank() as f32;
        let mean = w.allreduce_owned(own, Op::Mean).await?;
        let weight = mean / if bug { own } else { mean };
        w.checkpoint(&(1, vec![weight]), &()).await.map(|()| weight)
    });
}

#[test]
fn unseeded_first_weights_are_not_blamed_on_a_crash() {
    let words = ["not deterministic: two runs without a crash differ", "unseeded"];
    let message = caught((Tool::CrashEverywhere, Diverged), &words, async |w, bug| {
        let mut first = if bug { RandomState::new().hash_one(0) as f32 } else { 3.0 };
        w.broadcast(&mut first, 0).await?;
        let (weight, ()) = w.load_checkpoint().await?.unwrap_or((first, ()));
        Ok(weight)
    });
    assert!(!message.contains("Crash::"));
}
