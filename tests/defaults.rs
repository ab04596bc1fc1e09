//! With no setting changed, what would go wrong on a cluster fails, and what is right passes.

mod common;

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs};

use common::{assert_error, below, bits, engines, fails, ms, passes};
use trainyard::ErrorKind::*;
use trainyard::half::f16;
use trainyard::kernels::Sum;
use trainyard::ndarray::{Array2, Axis, array};
use trainyard::{Cluster, Consistency, Network, Op, Result, Updater, Value, Worker};

#[test]
fn crash_everywhere_fails_a_trainer_whose_seed_is_not_saved() {
    let starts = AtomicU64::new(0);
    let trainer = async |w: Worker| {
        let mut seed = if w.rank() == 0 { starts.fetch_add(1, Relaxed) } else { 0 };
        w.broadcast(&mut seed, 0).await?;
        let first = w.load_checkpoint::<u64, ()>().await?.map_or(seed, |state| state.0);
        while w.version() < 2 {
            w.checkpoint(&first, &()).await?;
        }
        Ok(seed == first)
    };
    let found = Cluster::simulated(2).parallel_runs(1).crash_everywhere(trainer);
    assert_error(found, Diverged, &["the job restarts"]);
}

#[test]
fn crash_everywhere_passes_a_trainer_that_broadcasts_what_it_has_loaded() -> Result<()> {
    let explored = Cluster::simulated(2).crash_everywhere(async |w| {
        let mut total = 0u64;
        if let Some((saved, ())) = w.load_checkpoint().await? {
            total = saved;
            w.broadcast(&mut total, 0).await?;
        }
        while w.version() < 2 {
            total += w.allreduce_owned(1u64, Op::Sum).await?;
            w.checkpoint(&total, &()).await?;
        }
        Ok(total)
    })?;
    assert_eq!(explored.runs, 2 * (2 * 5 + 1));
    Ok(())
}

/// A snapshot would refuse the table, since no later run could find its world.
#[test]
fn a_run_without_crashes_needs_no_load_and_takes_no_snapshots() -> Result<()> {
    passes(&[2], async |w| w.checkpoint(&1, &()).await)?;
    passes(&[2], async |w| {
        w.load_checkpoint::<(), ()>().await?;
        w.split(0).await?.table::<f32>("late", (1, 1)).open().await?;
        w.checkpoint(&(), &()).await
    })
}

#[test]
fn two_reductions_in_opposite_order_are_a_mismatch_before_the_second_ends() {
    let [first, second] = [below!(5), below!(6)];
    let words = ["opposite order", "`named`", &first, &second];
    fails(&[2, 3, 4], Mismatch, &words, async |w| {
        for turn in [0, 1] {
            match (turn == 0) == (w.rank() == 0) {
                true => w.allreduce(&mut 0.5f32, Op::Sum).await?,
                false => w.allreduce(&mut 100f32, Op::Sum).await?,
            }
        }
        panic!("no rank may see the second result")
    });
}

#[test]
fn two_variables_that_two_branches_reduce_in_opposite_order_are_a_mismatch() -> Result<()> {
    let trainer = async |w: Worker, is_swapped: bool| {
        let (mut loss, mut count) = (0.5f32, 100f32);
        if w.rank() == 0 {
            w.allreduce(&mut loss, Op::Sum).await?;
            w.allreduce(&mut count, Op::Sum).await
        } else if is_swapped {
            w.allreduce(&mut count, Op::Sum).await?;
            w.allreduce(&mut loss, Op::Sum).await
        } else if w.rank() == 1 {
            w.allreduce(&mut loss, Op::Sum).await?;
            w.allreduce(&mut count, Op::Sum).await
        } else {
            w.allreduce(&mut 0f32, Op::Sum).await?;
            w.allreduce_owned(0f32, Op::Sum).await.map(drop)
        }
    };
    fails(&[2, 3], Mismatch, &["opposite order", "`named`"], async |w| trainer(w, true).await);
    passes(&[2, 3], async |w| trainer(w, false).await)
}

/// Each rank makes a collective of this kind from each of its `lines`.
async fn call_from(w: &Worker, kind: &str, lines: &[u32]) -> Result<()> {
    for &line in lines {
        let w = w.called_at("train.rs", line);
        match kind {
            "allreduce" => w.allreduce(&mut vec![1u8; 100_000], Op::Sum).await?,
            "reduce" => w.reduce(&mut 1u8, Op::Sum, 0).await?,
            "reduce_scatter" => drop(w.reduce_scatter(vec![1u8; 4], Op::Sum).await?),
            "broadcast" => w.broadcast(&mut vec![1u8; line as usize], 0).await?,
            "allgather" => drop(w.allgather(1u8).await?),
            "gather" => drop(w.gather(1u8, 1).await?),
            _ => drop(w.alltoall(vec![1u8; w.world_size()]).await?),
        }
    }
    Ok(())
}

#[test]
fn every_kind_of_collective_and_every_pair_of_ranks_is_held_to_one_order() {
    let kinds =
        ["allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "gather", "alltoall"];
    for kind in kinds {
        fails(&[3], Mismatch, &["ranks 0 and 2", kind], async |w| {
            call_from(&w, kind, [&[1, 2], &[1, 2], &[2, 1]][w.rank()]).await
        });
    }
    let cases: [(&str, [&[u32]; 3]); 3] = [
        ("ranks 1 and 2", [&[7, 8], &[1, 2], &[2, 1]]),
        ("train.rs:2, then reduce at train.rs:3, then", [&[1, 2, 3], &[1, 2, 3], &[2, 3, 1]]),
        ("ranks 0 and 1", [&[5, 1, 9, 2], &[6, 2, 9, 1], &[5, 1, 9, 2]]),
    ];
    for (words, lines) in cases {
        fails(&[3], Mismatch, &[words], async |w| call_from(&w, "reduce", lines[w.rank()]).await);
    }
}

/// Whether the pairs of lines of two ranks form a circle, by the transitive closure.
fn has_circle(own: &[u32], theirs: &[u32]) -> bool {
    let mut leads = [[false; 4]; 4];
    for (&from, &to) in own.iter().zip(theirs).filter(|(from, to)| from != to) {
        leads[from as usize][to as usize] = true;
    }
    for (via, from, to) in (0..64).map(|n| (n / 16, n / 4 % 4, n % 4)) {
        leads[from][to] |= leads[from][via] && leads[via][to];
    }
    (0..4).any(|line| leads[line][line])
}

#[test]
fn random_lines_are_a_mismatch_just_where_some_pair_of_ranks_has_a_circle() {
    let mut failures = 0;
    for case in 0..300 {
        let lines_of = |rank| [0, 1, 2].map(|call| (bits(case, 3 * rank + call) % 4) as u32);
        let pairs = (0..4).flat_map(|a| (0..a).map(move |b| (a, b)));
        let expected = pairs.into_iter().any(|(a, b)| has_circle(&lines_of(a), &lines_of(b)));
        let trainer = async |w: Worker| call_from(&w, "reduce", &lines_of(w.rank())).await;
        assert_eq!(Cluster::simulated(4).run(trainer).is_err(), expected, "case {case}");
        failures += usize::from(expected);
    }
    assert!((50..250).contains(&failures), "{failures}");
}

#[test]
fn a_long_circle_of_lines_is_a_mismatch_with_a_short_diagnosis() {
    fails(&[2, 8], Mismatch, &["opposite order", "then 297 more"], async |w| {
        let mut lines = Vec::from_iter(1..=300);
        lines.rotate_left(usize::from(w.rank() == 1));
        call_from(&w, "reduce", &lines).await
    });
}

#[test]
fn branches_of_one_collective_are_legal() -> Result<()> {
    passes(&[2, 3, 4], async |w| {
        // The ranks run out of data one after another.
        let lines = Vec::from_iter((0..50).map(|step| if step < 9 * w.rank() { 1 } else { 2 }));
        call_from(&w, "reduce", &lines).await?;
        for root in 0..w.world_size() {
            let at_own_branch = w.called_at("train.rs", 10 + u32::from(w.rank() == root));
            at_own_branch.reduce(&mut 1u8, Op::Sum, root).await?;
            at_own_branch.broadcast(&mut 1u8, root).await?;
            at_own_branch.named("in turn").allreduce(&mut 1u8, Op::Sum).await?;
        }
        // Each world has another leader.
        for members in [[0, 1], [1, 0]].iter().filter(|_| w.rank() < 2) {
            let pair = w.group(members).await?;
            call_from(&pair, "reduce", &[20 + pair.rank() as u32]).await?;
        }
        Ok(())
    })
}

#[test]
fn a_scale_of_minus_zero_agrees_with_zero() -> Result<()> {
    passes(&[2], async |w| w.scaled([0.0, -0.0][w.rank()]).allreduce(&mut 1u8, Op::Sum).await)
}

/// Adds 1 on each worker in each round, to the table of this name.
async fn count_in(w: &Worker, name: &str, rounds: u64) -> Result<f32> {
    let table = w.table::<f32>(name, (1, 1)).open().await?;
    w.load_checkpoint::<(), ()>().await?;
    while w.version() < rounds {
        table.add(array![[1.0]]).await?;
        w.checkpoint(&(), &()).await?;
    }
    Ok(table.get().await?[[0, 0]])
}

#[test]
fn a_renamed_table_is_an_error_before_anything_is_written() -> Result<()> {
    for cluster in common::local_engines(&[2]) {
        let folder = tempfile::tempdir()?;
        let cluster = cluster.checkpoint_dir(folder.path());
        cluster.run(async |w| count_in(&w, "w", 5).await)?;
        // With no round left, the run would return the zeros as its result.
        for rounds in [6, 5] {
            let renamed = cluster.run(async |w| count_in(&w, "weights", rounds).await);
            assert_error(renamed, Checkpoint, &["\"weights\"", "\"w\"", "allow_new_tables"]);
        }
        assert!(!folder.path().join("checkpoint-00000006.safetensors").exists());
        assert_eq!(cluster.run(async |w| count_in(&w, "w", 6).await)?.outputs(), [12.0; 2]);
        let meant = cluster.clone().allow_new_tables(true);
        assert_eq!(meant.run(async |w| count_in(&w, "weights", 7).await)?.outputs(), [2.0; 2]);
        assert_eq!(cluster.run(async |w| count_in(&w, "w", 7).await)?.outputs(), [12.0; 2]);
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_checkpoint_keeps_the_permissions_of_the_one_before_it() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir()?;
    let cluster = Cluster::simulated(2).checkpoint_dir(folder.path());
    let file = |version| folder.path().join(format!("checkpoint-{version:08}.safetensors"));
    cluster.run(async |w| count_in(&w, "w", 1).await)?;
    for (version, mode) in [(1, 0o600), (4, 0o664), (7, 0o400)] {
        fs::set_permissions(file(version), fs::Permissions::from_mode(mode))?;
        cluster.run(async |w| count_in(&w, "w", version + 3).await)?;
        assert_eq!(fs::metadata(file(version + 3))?.permissions().mode() & 0o777, mode);
    }
    Ok(())
}

/// The bytes that rank 0 sends and receives under a `payload_scale` of 1,000.
fn scaled_bytes(trainer: impl AsyncFn(Worker) -> Result<()> + Sync) -> (u64, u64) {
    let run = Cluster::simulated(2).payload_scale(1000.0).run(trainer).unwrap();
    (run.workers()[0].bytes_sent, run.workers()[0].bytes_received)
}

#[test]
fn payload_scale_multiplies_the_time_of_an_array_of_any_length() -> Result<()> {
    let cluster = Cluster::simulated(2).network(Network::new(ms(0), 1e9)).payload_scale(1e6);
    for floats in [1, 16, 17] {
        let run = cluster.run(async |w| w.allreduce_owned(vec![0f32; floats], Op::Sum).await)?;
        assert_eq!(run.elapsed(), ms(4 * floats as u64));
    }
    Ok(())
}

#[test]
fn payload_scale_spares_scalars_and_values_of_any_size() {
    assert_eq!(scaled_bytes(async |w| w.allreduce(&mut 1f32, Op::Sum).await), (4, 4));
    // MessagePack puts two bytes before such a string.
    let text = || "x".repeat(198);
    assert_eq!(scaled_bytes(async |w| w.broadcast_value(&mut text(), 0).await), (200, 0));
    assert_eq!(scaled_bytes(async |w| w.allgather(Value(text())).await.map(drop)), (200, 400));
    assert_eq!(scaled_bytes(async |w| w.alltoall(vec![1u8; 2]).await.map(drop)), (2, 2));
    let vectors = async |w: Worker| w.alltoall(vec![vec![1u8]; 2]).await.map(drop);
    assert_eq!(scaled_bytes(vectors), (2000, 2000));
    let mixed = async |w: Worker| {
        w.send(1 - w.rank(), 0, (1u64, vec![1u8; 3], Some(Value(text())))).await?;
        w.recv::<(u64, Vec<u8>, Option<Value<String>>)>(1 - w.rank(), 0).await.map(drop)
    };
    assert_eq!(scaled_bytes(mixed), (3208, 3208));
    let table = async |w: Worker| {
        let table = w.table::<f64>("t", (1, 1)).open().await?;
        table.add(array![[1.0]]).await?;
        table.aggregate(Sum).await.map(drop)
    };
    assert_eq!(scaled_bytes(table), (8000, 8));
}

#[test]
fn a_simulated_reduction_that_overflows_is_not_finite() {
    for (kind, len) in common::REDUCTIONS {
        let run = Cluster::simulated(2).run(async |w| {
            let mut cells = vec![f16::ZERO; len];
            // The first is an infinity that is meant, and does not excuse the second.
            cells[0] = f16::NEG_INFINITY;
            cells[len - 1] = f16::MAX;
            common::sum_by(&w, kind, cells).await
        });
        assert_error(
            run,
            NotFinite,
            &[kind, &format!("element {}", len - 1), "check_finite(false)"],
        );
    }
}

#[test]
fn a_simulated_table_refuses_a_nan_and_an_update_that_overflows() {
    let add = |updater: Updater, consistency, value: f32| {
        Cluster::simulated(2).run(async |w| {
            let start = array![[0.0, 0.0], [f32::NEG_INFINITY, 0.0]];
            let table = w.table("t", (2, 2)).init(start).shards(2).consistency(consistency);
            let table = table.updater(updater.clone()).open().await?;
            table.add_rows(&[1], array![[f32::INFINITY, value]]).await
        })
    };
    for consistency in [Consistency::Async, Consistency::Bsp] {
        let nan = add(Updater::add(), consistency, f32::NAN);
        assert_error(nan, NotFinite, &["add_rows on table", "element [0, 1] is NaN"]);
        let sum = add(Updater::add(), consistency, f32::MAX);
        assert_error(sum, NotFinite, &["element [1, 1] inf"]);
        let square = add(Updater::adagrad(0.1), consistency, 1e30);
        assert_error(square, NotFinite, &["updater's state of element [1, 1]"]);
    }
}

#[test]
fn infinities_that_are_meant_pass() -> Result<()> {
    passes(&[2], async |w| {
        let own = [0.3, f32::INFINITY][w.rank()];
        assert_eq!(w.allreduce_owned(own, Op::Min).await?, 0.3);
        assert_eq!(w.allreduce_owned(own, Op::Sum).await?, f32::INFINITY);
        assert!(w.allreduce_owned(own * 0.0, Op::Sum).await?.is_nan());
        let mask = w.table::<f32>("mask", (4, 3)).shards(2).open().await?;
        mask.add_replicated(array![0.0, f32::NEG_INFINITY, 0.0], Axis(0)).await?;
        mask.add_replicated(array![0.0, 0.0, 0.0, f32::NEG_INFINITY], Axis(1)).await?;
        mask.add(Array2::ones((4, 3))).await
    })
}

#[test]
fn check_finite_false_lets_an_overflow_and_a_nan_pass() -> Result<()> {
    for cluster in engines(&[2]) {
        cluster.check_finite(false).run(async |w| {
            assert_eq!(w.allreduce_owned(f32::MAX, Op::Sum).await?, f32::INFINITY);
            w.table("t", (1, 2)).open().await?.add(array![[f32::NAN, f32::MAX]]).await
        })?;
    }
    Ok(())
}

#[test]
fn check_determinism_compares_what_is_returned_and_recorded() -> Result<()> {
    let (cluster, count) = (Cluster::simulated(2), AtomicU64::new(0));
    let returns = cluster.check_determinism(async |_| Ok(count.fetch_add(1, Relaxed)));
    assert_error(returns, Diverged, &["the output of rank 0"]);
    let records = cluster.check_determinism(async |w| {
        w.record("loss", 3, count.fetch_add(1, Relaxed) as f64);
        Ok(())
    });
    assert_error(records, Diverged, &["for step 3 of \"loss\""]);
    cluster.check_determinism(async |w| {
        w.record("loss", 3, f64::NAN);
        Ok(f32::NAN)
    })
}

/// What this test writes to standard error in a process of its own, where it runs `program`.
fn standard_error_of(program: impl Fn() -> Result<()>) -> Option<String> {
    if env::var_os("DEFAULTS_CHILD").is_some() {
        program().unwrap();
        return None;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name()?]).env("DEFAULTS_CHILD", "1");
    let output = child.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    Some(String::from_utf8(output.stderr).unwrap())
}

#[test]
fn without_a_subscriber_warnings_go_to_standard_error_and_a_search_gives_one() {
    // A child of a process under `mpirun` would try to join the job.
    if common::is_under_mpirun() {
        return;
    }
    let unreceived = |tag| async move |w: Worker| w.send(0, tag, 1u8).await;
    let Some(text) = standard_error_of(|| {
        Cluster::threads(1).run(unreceived(1))?;
        Cluster::simulated(1).explore(20, unreceived(2), |_| Ok(()))?;
        let subscriber = tracing_subscriber::fmt().with_writer(std::io::sink).finish();
        tracing::subscriber::with_default(subscriber, || Cluster::threads(1).run(unreceived(3)))?;
        let folder = tempfile::tempdir()?;
        let cluster = Cluster::simulated(1).checkpoint_dir(folder.path());
        cluster.run(async |w| count_in(&w, "w", 2).await)?;
        fs::write(folder.path().join("checkpoint-00000002.safetensors"), "cut")?;
        cluster.run(async |w| count_in(&w, "w", 2).await).map(drop)
    }) else {
        return;
    };
    let expected = ["with tag 1,", "with tag 2,", "resuming from"];
    assert_eq!(text.lines().count(), expected.len(), "{text}");
    for (line, words) in text.lines().zip(expected) {
        assert!(line.starts_with("trainyard: warning: ") && line.contains(words), "{text}");
    }
}
