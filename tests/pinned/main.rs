//! Result bits are promised. Simulated times, statistics and the draws of a seed are not, but must
//! not change by accident. `released.txt` has a line for each case.

#[path = "../common/mod.rs"]
mod common;
mod medley;
mod seeds;
mod trainers;

use std::fmt::Debug;
use trainyard::{Result, Run};

/// FNV-1a of the text, which unlike the standard hasher is the same in every version of Rust.
/// `Debug` prints a float with enough digits to tell it from every other.
fn digest(value: impl Debug) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{value:?}").bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

/// One line for all that these runs let a user observe, apart from the lines of the source.
fn fingerprint<T: Debug>(runs: &[Run<T>]) -> Result<String> {
    let stats = || runs.iter().flat_map(Run::workers);
    let each_worker = stats().map(|s| (s.computing, s.waiting, s.bytes_sent, s.bytes_received));
    let spans = runs.iter().flat_map(Run::timeline).map(|s| (s.start, s.end, s.rank, &s.name));
    let mut points = Vec::new();
    for run in runs {
        for name in run.series_names() {
            points.extend(run.series(name)?.iter().map(|p| (p.step, p.time, p.rank, p.value)));
        }
    }
    Ok(format!(
        "{} ns, {} bytes, {} restarts, workers {:016x}, timeline {:016x}, series {:016x}, outputs {:016x}",
        runs.iter().map(|run| run.elapsed().as_nanos()).sum::<u128>(),
        stats().map(|stats| stats.bytes_sent).sum::<u64>(),
        stats().map(|stats| stats.restarts).sum::<u32>(),
        digest(Vec::from_iter(each_worker)),
        digest(Vec::from_iter(spans)),
        digest(points),
        digest(Vec::from_iter(runs.iter().map(Run::outputs))),
    ))
}

#[track_caller]
fn assert_released(case: &str, found: &str) {
    let of_case = |line: &'static str| line.strip_prefix(case)?.strip_prefix(": ");
    let released = include_str!("released.txt").lines().find_map(of_case);
    assert_eq!(Some(found), released, "\nfound {case}: {found}\n");
}
