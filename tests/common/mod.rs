//! Runs one test on every engine, and makes the data that tests share.
#![allow(dead_code, reason = "each test file uses its own part of this module")]

use futures::future::{Either, select};
use std::{fmt::Debug, fs::File, io::Write, time::Duration};
use trainyard::{Cluster, Crash, Dynamic, ErrorKind, Number, Op, Recovery, Result, Worker};

/// Plans crashes that are replayed, which only [`local_engines`] accept.
pub fn with_crashes(
    cluster: Cluster<Dynamic>,
    crashes: impl IntoIterator<Item = Crash>,
) -> Cluster<Dynamic> {
    crashes.into_iter().fold(cluster.recovery(Recovery::Replay), Cluster::crash)
}

/// Every engine at each worker count, for tests whose workers could be separate processes.
/// Under `mpirun` it is the MPI engine alone, if the number of processes is among the counts.
/// A test that has several counts above 2 must also pass on 8 processes.
pub fn engines(worker_counts: &[usize]) -> Vec<Cluster<Dynamic>> {
    #[cfg(feature = "mpi")]
    if is_under_mpirun() {
        let cluster = Cluster::mpi().expect("MPI starts");
        let suits_many = worker_counts.iter().filter(|&&count| count > 2).count() > 1;
        let test_runs = worker_counts.contains(&cluster.world_size())
            || (suits_many && cluster.world_size() == 8);
        record_launch(test_runs);
        let cluster = cluster.allow_unstored_checkpoints(true).into_dynamic();
        return Vec::from_iter(test_runs.then_some(cluster));
    }
    local_engines(worker_counts)
}

/// The engines whose workers live in this process, for tests that share memory between workers
/// or read `Run::outputs` or `Run::table`.
pub fn local_engines(worker_counts: &[usize]) -> Vec<Cluster<Dynamic>> {
    let both = |&p| [Cluster::simulated(p).into_dynamic(), Cluster::threads(p).into_dynamic()];
    assert!(!worker_counts.is_empty(), "with no worker count, the test would run on no engine");
    worker_counts.iter().flat_map(both).collect()
}

/// One launch has one number of processes, which does not suit every test. `.ci/mpi` makes several
/// launches, and fails a test that ran in none of them, by this record. Where no record is kept,
/// a test that does not run fails at once.
fn record_launch(test_runs: bool) {
    let Some(path) = std::env::var_os("TRAINYARD_TEST_RECORD") else {
        return assert!(test_runs, "this test does not run on this number of processes");
    };
    let (program, thread) = (env!("CARGO_CRATE_NAME"), std::thread::current());
    let test = thread.name().expect("the harness names its threads");
    let line = format!("{} {program}::{test}\n", if test_runs { "ran" } else { "skipped" });
    let mut record = File::options().append(true).open(path).expect("the record exists");
    record.write_all(line.as_bytes()).expect("the record can be written");
}

pub fn is_under_mpirun() -> bool {
    ["OMPI_COMM_WORLD_SIZE", "PMI_RANK"].iter().any(|name| std::env::var_os(name).is_some())
}

/// Runs a trainer that makes its own assertions on each of [`engines`].
pub fn passes(counts: &[usize], trainer: impl AsyncFn(Worker) -> Result<()> + Sync) -> Result<()> {
    engines(counts).iter().try_for_each(|cluster| cluster.run(&trainer).map(drop))
}

/// Asserts that on each of [`engines`] the run fails with `kind` and mentions all of `words`.
#[track_caller]
pub fn fails(
    counts: &[usize],
    kind: ErrorKind,
    words: &[&str],
    trainer: impl AsyncFn(Worker) -> Result<()> + Sync,
) {
    for cluster in engines(counts) {
        println!("running on {cluster:?}");
        assert_error(cluster.run(&trainer), kind, words);
    }
}

/// Asserts that `result` is an error of `kind` that mentions all of `words`; returns its message.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> String {
    let error = result.expect_err("this should have failed");
    let message = error.to_string();
    println!("{message}");
    assert_eq!(error.kind(), kind, "{message}");
    for word in words {
        assert!(message.contains(word), "{word:?} is missing from: {message}");
    }
    message
}

/// Asserts that a call was refused for a bad argument.
#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    assert_error(result, ErrorKind::InvalidInput, words);
}

/// Asserts that a call stays unfinished for far longer than an answer would take.
pub async fn assert_waits(w: &Worker, call: &mut (impl Future + Unpin)) {
    let winner = select(call, w.sleep(ms(20))).await;
    assert!(matches!(winner, Either::Right(_)), "the call should still be waiting");
}

/// The place `lines` below the line that asks, as a diagnosis prints it.
#[allow(unused_macros)]
macro_rules! below {
    ($lines:expr) => {
        format!("{}:{}", file!(), line!() + $lines)
    };
}
#[allow(unused_imports)]
pub(crate) use below;

/// The message with `HERE` for each place in `file`.
pub fn without_lines(message: &str, file: &str) -> String {
    let place = format!("{file}:");
    let mut pieces = message.split(&place);
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |text, piece| text + "HERE" + piece.trim_start_matches(char::is_numeric))
}

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Scrambled bits that depend only on the arguments.
pub fn bits(stream: usize, index: usize) -> u64 {
    let x = (((stream as u64) << 32) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x ^ (x >> 32)
}

/// Numbers of either sign and mixed size, so that a sum in another order gives other bits.
pub fn real(stream: usize, index: usize) -> f64 {
    let x = bits(stream, index);
    x as i64 as f64 / i64::MAX as f64 * (1 << (x % 7)) as f64 / 7.0
}

/// Each kind of reduction with a length for it. One is long enough for MPI's path for large buffers.
pub const REDUCTIONS: [(&str, usize); 4] =
    [("allreduce", 2), ("allreduce", 70_000), ("reduce_scatter", 2), ("reduce", 2)];

/// Sums the workers' `cells` by the reduction of this name.
pub async fn sum_by<E: Number>(w: &Worker, reduction: &str, mut cells: Vec<E>) -> Result<()> {
    match reduction {
        "allreduce" => w.allreduce(&mut cells, Op::Sum).await,
        "reduce" => w.reduce(&mut cells, Op::Sum, 1).await,
        _ => w.reduce_scatter(cells, Op::Sum).await.map(drop),
    }
}
