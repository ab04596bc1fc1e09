//! What benchmarks share: cases in processes of their own, bounds, and a process's use of memory,
//! threads and files. The readings come from Linux.

use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, fs};

use trainyard::{Error, Result};

pub const KIB: f64 = 1024.0;
pub const MIB: f64 = 1024.0 * KIB;

/// Tells a child process which case is its own.
const CASE_VARIABLE: &str = "TRAINYARD_BENCH_CASE";

/// A name, and the function that takes its measurements.
pub type Case = (&'static str, fn(&mut Bounds) -> Result<()>);

/// Prints figures beside their bounds, and remembers a miss.
#[derive(Default)]
pub struct Bounds {
    missed: bool,
}

impl Bounds {
    pub fn at_most(&mut self, what: &str, figure: f64, bound: f64, unit: &str) {
        self.note(figure <= bound, what, &format!("{figure:>7.1} {unit:<5} (at most {bound})"));
    }

    #[allow(dead_code, reason = "few benchmarks have such a bound")]
    pub fn at_least(&mut self, what: &str, figure: f64, bound: f64, unit: &str) {
        self.note(figure >= bound, what, &format!("{figure:>7.2} {unit:<5} (at least {bound})"));
    }

    fn note(&mut self, is_met: bool, what: &str, figures: &str) {
        self.missed |= !is_met;
        println!("{:<4} {what:<72} {figures}", if is_met { "ok" } else { "MISS" });
    }

    pub fn exit_code(&self) -> ExitCode {
        if self.missed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}

/// Runs each case in a child process, so that none inherits another's peak memory, heap or threads.
/// Words on the command line choose the cases whose names contain them. Fails if any bound is
/// missed.
pub fn run_cases(cases: &[Case]) -> Result<ExitCode> {
    let mut passed = true;
    if let Ok(own) = env::var(CASE_VARIABLE) {
        let (_, measure) = cases
            .iter()
            .find(|(name, _)| *name == own)
            .ok_or_else(|| Error::other(format!("no case is named {own:?}")))?;
        let mut bounds = Bounds::default();
        measure(&mut bounds)?;
        return Ok(bounds.exit_code());
    } else if env::args().any(|argument| argument == "--bench") {
        let words: Vec<_> =
            env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
        for (name, _) in cases {
            if words.is_empty() || words.iter().any(|word| name.contains(word)) {
                let status = Command::new(env::current_exe()?).env(CASE_VARIABLE, name).status()?;
                if !status.success() {
                    eprintln!("{name} failed ({status})");
                    passed = false;
                }
            }
        }
    } else {
        // `cargo test --all-targets` comes here, with a build whose figures would mean nothing.
        println!("nothing is measured outside `cargo bench`");
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The wall time of `work`, in seconds.
pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

/// The most bytes that this process has had resident.
pub fn peak_memory() -> Result<f64> {
    Ok(status_field("VmHWM:")? * KIB)
}

/// The bytes that this process has resident now.
pub fn resident_memory() -> Result<f64> {
    Ok(status_field("VmRSS:")? * KIB)
}

/// The bytes allocated and not yet freed. This shows a leak too small to move resident memory.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn heap_in_use() -> Result<f64> {
    // SAFETY: `mallinfo2` takes no arguments, and locks each arena while it reads it.
    let heap = unsafe { libc::mallinfo2() };
    Ok((heap.uordblks + heap.hblkhd) as f64)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn heap_in_use() -> Result<f64> {
    Err(Error::other("measuring the heap needs Linux with glibc"))
}

/// The processor time of all of this process's threads, in steps of 10 ms.
pub fn processor_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks: Result<f64, _> = after_name.skip(11).take(2).map(str::parse::<f64>).sum();
    Ok(ticks.map_err(Error::other)? / 100.0)
}

pub fn threads() -> Result<f64> {
    status_field("Threads:")
}

pub fn open_files() -> Result<f64> {
    Ok(fs::read_dir("/proc/self/fd")?.count() as f64)
}

fn status_field(name: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    field.ok_or_else(|| Error::other(format!("/proc/self/status has no number after {name}")))
}
