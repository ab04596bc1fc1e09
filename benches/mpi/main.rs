//! The MPI engine beside plain MPI, over shared memory and over TCP. It starts `mpirun` on itself.
//! An argument picks the launches whose name has it, such as `2 processes` or `TCP`.

#[allow(dead_code, reason = "each benchmark uses its own part of this module")]
#[path = "../common/mod.rs"]
mod common;
mod ours;
mod plain;
#[allow(dead_code, reason = "it is shared with another benchmark")]
#[path = "../speed/timing.rs"]
mod timing;

use std::env;
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};

use common::Bounds;
use trainyard::{Error, Result};

const TRANSPORTS: [(&str, &[&str]); 2] = [
    ("shared memory", &[]),
    ("TCP", &["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]),
];
const RUNS: usize = 3;
const PAUSE: Duration = Duration::from_millis(20);
const PAUSES: usize = 41;
const MIB: usize = 1 << 20;

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
enum Case {
    Allreduce(usize),
    /// An allreduce of one number, after all have paused.
    AfterPause,
    /// The same after one has, from when that one comes.
    AfterWaiting,
    Broadcast(usize),
    Allgather(usize),
    Alltoall(usize),
}

fn cases(processes: usize) -> Vec<Case> {
    use Case::*;
    match processes {
        2 => vec![Allreduce(4), AfterPause, AfterWaiting, Allreduce(64 * MIB), Broadcast(16 * MIB)],
        _ => vec![Allreduce(4), Broadcast(16 * MIB), Allgather(4 * MIB), Alltoall(4 * MIB)],
    }
}

/// The least for plain MPI's time over ours, on either transport.
fn least_ratio(case: Case, processes: usize) -> f64 {
    match case {
        Case::Allreduce(4) if processes == 2 => 0.07,
        Case::Allreduce(4) => 0.25,
        Case::Allreduce(_) => 1.1,
        Case::AfterPause => 0.18,
        Case::AfterWaiting => 0.05,
        Case::Broadcast(_) | Case::Allgather(_) => 0.45,
        Case::Alltoall(_) => 0.6,
    }
}

fn main() -> Result<ExitCode> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let mut bounds = Bounds::default();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["ours"] => ours::time_cases()?,
        ["plain"] => plain::time_cases()?,
        ["resources"] => ours::use_of_resources()?,
        ["long"] => ours::long_message()?,
        ["--bench"] => compare("", &mut bounds)?,
        [filter, "--bench"] => compare(filter, &mut bounds)?,
        _ => {}
    }
    Ok(bounds.exit_code())
}

fn compare(filter: &str, bounds: &mut Bounds) -> Result<()> {
    for (processes, (transport, flags)) in [2, 8].iter().flat_map(|&p| TRANSPORTS.map(|t| (p, t))) {
        let name = format!("{processes} processes, {transport}");
        if !name.contains(filter) {
            continue;
        }
        let runs = (0..RUNS)
            .map(|_| Ok([launch(processes, flags, "ours")?, launch(processes, flags, "plain")?]));
        let runs: Vec<_> = runs.collect::<Result<_>>()?;
        println!("{name}");
        for (line, case) in cases(processes).into_iter().enumerate() {
            let [ours, plain] = [0, 1].map(|side| median(runs.iter().map(|run| run[side][line])));
            let [our_time, its_time] = [ours, plain].map(Duration::from_secs_f64);
            let what = format!("{case:?}: plain MPI's {its_time:.2?} over our {our_time:.2?}");
            bounds.at_least(&what, plain / ours, least_ratio(case, processes), "");
        }
        let [memory, idle] = launch(processes, flags, "resources")?[..] else {
            return Err(Error::other("expected two figures"));
        };
        let what = "peak memory of rank 0 over the least of another";
        bounds.at_most(what, 100.0 * memory, 140.0, "%");
        bounds.at_most(
            "the share of a core that the busiest idle process takes",
            100.0 * idle,
            6.0,
            "%",
        );
    }
    if "long message".contains(filter) {
        println!("one message of 2 GiB and 1 MiB: {:.2} s", launch(2, &[], "long")?[0]);
    }
    Ok(())
}

/// Returns the figures that rank 0 prints.
fn launch(processes: usize, flags: &[&str], part: &str) -> Result<Vec<f64>> {
    let mut mpirun = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/mpirun"));
    let output = mpirun
        .arg(processes.to_string())
        .args(flags)
        .arg(env::current_exe()?)
        .arg(part)
        .output()?;
    let figures =
        String::from_utf8_lossy(&output.stdout).lines().map(str::parse).collect::<Result<_, _>>();
    let figures = figures.ok().filter(|_| output.status.success());
    figures.ok_or_else(|| Error::other(String::from_utf8_lossy(&output.stderr).into_owned()))
}

fn median(times: impl IntoIterator<Item = f64>) -> f64 {
    let mut times = Vec::from_iter(times);
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Seconds on a clock that all processes of the machine share.
fn clock() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn floats(bytes: usize) -> Vec<f32> {
    timing::buffer(bytes / size_of::<f32>(), |_| 0.0)
}
