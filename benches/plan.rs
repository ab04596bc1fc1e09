//! The speed and the memory of `trainyard plan`, against their bounds: `cargo bench --bench plan`.

#[allow(dead_code, reason = "each benchmark uses its own part of this module")]
mod common;

use std::process::{Command, ExitCode};

use serde_json::Value;
use trainyard::{Error, Result};

use crate::common::{Bounds, MIB};

const SEVENTY_BILLION: &str = "--layers 80 --hidden 8192 --kv-heads 8 --ffn 43008 --sequence 4096";

fn main() -> Result<ExitCode> {
    common::run_cases(&[
        ("search", |bounds| cost(bounds, "search, 512 GPUs", "--gpus 512 --batch 1024", 1.0)),
        ("large", |bounds| cost(bounds, "search, 16,384 GPUs", "--gpus 16384 --batch 16384", 1.0)),
        ("pipelined", |bounds| {
            let flags = "--gpus 16384 --batch 16384 --micro-batch 1 --tensor 8 --pipeline 16 \
                --interleave 2 --sharding full --recompute full";
            cost(bounds, "one sharded and pipelined layout, 16,384 GPUs", flags, 0.3)
        }),
    ])
}

/// The program has one thread, so its CPU time is its time on an idle machine.
fn cost(bounds: &mut Bounds, what: &str, flags: &str, most_seconds: f64) -> Result<()> {
    plan(&format!("{SEVENTY_BILLION} --gpu h100 {flags}"))?;
    // SAFETY: `rusage` is plain numbers, for which zero is valid, and `getrusage` only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let seconds =
        [usage.ru_utime, usage.ru_stime].map(|t| t.tv_sec as f64 + t.tv_usec as f64 / 1e6);
    bounds.at_most(&format!("{what}: CPU time"), seconds.iter().sum(), most_seconds, "s");
    let peak = usage.ru_maxrss as f64 * common::KIB / MIB;
    bounds.at_most(&format!("{what}: peak memory"), peak, 32.0, "MiB");
    Ok(())
}

fn plan(flags: &str) -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_trainyard"));
    let output = command.args(["plan", "--json"]).args(flags.split_whitespace()).output()?;
    let layouts: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap_or_default();
    if layouts.is_empty() {
        return Err(Error::other(format!("{flags}: {}", String::from_utf8_lossy(&output.stderr))));
    }
    Ok(())
}
