//! Several servers that are busy with large requests at once share the kernels' pool, and give the
//! right results. `STRESS_SEED` picks other workloads.

mod common;

use std::process::Command;
use std::{env, thread};

use common::bits;
use trainyard::ndarray::Array2;
use trainyard::{Cluster, Consistency, Op, Result};

/// The elements of a request that is large enough for the pool: 4 MiB.
const LARGE: usize = 1 << 19;
/// The pool is made once in a process, so each size needs a process of its own.
const POOL_SIZE: &str = "RAYON_NUM_THREADS";

fn seed() -> usize {
    env::var("STRESS_SEED").map_or(0, |seed| seed.parse().expect("the seed is a number"))
}

fn pick(choices: std::ops::Range<usize>, stream: usize, index: usize) -> usize {
    choices.start + bits(seed() * 16 + stream, index) as usize % choices.len()
}

/// Runs the present test again with pools of several sizes, where `workload` is called.
fn with_each_pool_size(workload: impl Fn()) {
    if env::var_os("STRESS_CHILD").is_some() {
        return workload();
    }
    let test = thread::current().name().expect("the harness names its threads").to_owned();
    for threads in ["2", "4", "8"] {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", &test]).env("STRESS_CHILD", "1").env(POOL_SIZE, threads);
        let output = child.output().unwrap();
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(text.contains("1 passed"), "{threads} threads, {}:\n{text}", output.status);
    }
}

fn add_to_tables(stream: usize) -> Result<()> {
    let workers = pick(2..4, stream, 0);
    let shards = pick(2..4, stream, 1);
    let shape = (shards * LARGE / 64, 64);
    let consistency = [Consistency::Async, Consistency::Bsp][pick(0..2, stream, 2)];
    let delta = Array2::<u64>::ones(shape).into_shared();
    let run = Cluster::threads(workers).run(async |w| {
        let table = w.table::<u64>("t", shape).shards(shards).consistency(consistency);
        let table = table.open().await?;
        table.add_async(delta.clone()).await?;
        table.add(delta.clone()).await
    })?;
    let table = run.table::<u64>("t")?;
    assert!(table.as_slice().unwrap() == vec![2 * workers as u64; table.len()]);
    Ok(())
}

fn reduce(stream: usize) -> Result<()> {
    let len = LARGE / 2 + pick(0..1000, stream, 0);
    let run = Cluster::threads(2).run(async |w| {
        let mut buffer = vec![1u64; len];
        for _ in 0..4 {
            w.allreduce(&mut buffer, Op::Sum).await?;
        }
        Ok(buffer == vec![16; len])
    })?;
    assert_eq!(run.outputs(), [true; 2]);
    Ok(())
}

#[test]
fn large_adds_and_allreduces_of_several_runs_at_once_give_their_sums() {
    with_each_pool_size(|| {
        thread::scope(|scope| {
            for stream in 0..5 {
                let workload = if stream < 2 { add_to_tables } else { reduce };
                scope.spawn(move || workload(stream).unwrap());
            }
        });
    });
}

/// Each read has the pool take over a shard, which is left with more mail.
#[test]
fn thousands_of_busy_shards_take_turns_on_the_pool() {
    with_each_pool_size(|| {
        let run = Cluster::threads(2).run(async |w| {
            let table = w.key_table::<u8>("t", 1).shards(5000).open().await?;
            table.add(&[w.rank() as u64], Array2::ones((1, 1))).await?;
            w.barrier().await?;
            let reads = [table.entries(), table.entries()];
            Ok(futures::future::try_join_all(reads).await?.remove(1).0)
        });
        assert_eq!(run.unwrap().outputs(), [[0, 1]; 2]);
    });
}
