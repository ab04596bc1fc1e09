//! `trainyard plan`. `cargo bench --bench plan` checks its speed and memory against their bounds, and
//! `cargo bench --bench plan -- FILE.csv...` gives its error on measured steps.
//!
//! `docs/plan.md` says where those measurements come from, and names their columns.

#[allow(dead_code, reason = "each benchmark uses its own part of this module")]
mod common;

use std::collections::HashMap;
use std::process::{Command, ExitCode};

use serde::Deserialize;
use trainyard::{Error, Result};

use crate::common::{Bounds, MIB};

const SEVENTY_BILLION: &str = "--layers 80 --hidden 8192 --kv-heads 8 --ffn 43008 --sequence 4096";

type Row = HashMap<String, String>;

#[derive(Deserialize)]
struct Layout {
    parameters: u64,
    step_seconds: f64,
    fits: bool,
}

fn main() -> Result<ExitCode> {
    let files: Vec<_> = std::env::args().filter(|word| word.ends_with(".csv")).collect();
    if !files.is_empty() {
        for file in &files {
            errors(file)?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    common::run_cases(&[
        ("search", |bounds| cost(bounds, "search, 512 GPUs", "--gpus 512 --batch 1024", 10.0)),
        ("sharded", |bounds| {
            let layout = "--tensor 1 --pipeline 1 --sharding full --recompute full";
            one_layout(bounds, "fully sharded", layout)
        }),
        ("pipelined", |bounds| {
            let layout = "--tensor 8 --pipeline 16 --interleave 5 --sharding optimizer";
            one_layout(bounds, "pipelined", &format!("{layout} --recompute selective"))
        }),
        ("both", |bounds| {
            let layout = "--tensor 8 --pipeline 16 --interleave 2 --sharding full --recompute full";
            one_layout(bounds, "sharded and pipelined", layout)
        }),
    ])
}

fn one_layout(bounds: &mut Bounds, what: &str, layout: &str) -> Result<()> {
    let flags = format!("--gpus 16384 --batch 16384 --micro-batch 1 {layout}");
    cost(bounds, &format!("{what}, 16,384 GPUs"), &flags, 30.0)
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
    bounds.at_most(&format!("{what}: peak memory"), peak, 2048.0, "MiB");
    Ok(())
}

fn errors(file: &str) -> Result<()> {
    let rows = csv::Reader::from_path(file).and_then(|mut csv| csv.deserialize().collect());
    let rows: Vec<Row> = rows.map_err(Error::other)?;
    let mut errors = Vec::new();
    let mut fitting = 0;
    for row in &rows {
        let layout = plan(&flags(row)?)?;
        if row.get("parameters").is_some_and(|count| *count != layout.parameters.to_string()) {
            return Err(Error::other(format!("{} parameters for {row:?}", layout.parameters)));
        }
        let measured: f64 = cell(row, "seconds")?.parse().map_err(Error::other)?;
        errors.push((layout.step_seconds / measured - 1.0).abs());
        fitting += usize::from(layout.fits);
    }
    println!("{file}: {fitting} of {} runs are said to fit", rows.len());
    for (which, first, stride) in [("all rows", 0, 1), ("odd rows", 0, 2), ("even rows", 1, 2)] {
        let mut errors: Vec<_> = errors.iter().copied().skip(first).step_by(stride).collect();
        errors.sort_by(f64::total_cmp);
        let [median, ninth, worst] = [0.5, 0.9, 1.0].map(|at| 100.0 * quantile(&errors, at));
        println!(
            "  {which:<9}  median {median:.1}%, 90th percentile {ninth:.1}%, worst {worst:.1}%"
        );
    }
    Ok(())
}

/// A file with the column `tp` has Megatron's runs, and one without it has MPT's.
fn flags(row: &Row) -> Result<String> {
    let mut columns = vec![("layers", "layers"), ("hidden", "hidden"), ("gpus", "gpus")];
    columns.extend([("batch", "batch"), ("micro-batch", "microbatch")]);
    let fixed = if row.contains_key("tp") {
        columns.extend([("tensor", "tp"), ("pipeline", "pp"), ("interleave", "interleave")]);
        columns.push(("recompute", "recompute"));
        let heads = match cell(row, "model")? {
            "22B" => "--heads 64",
            "1T" => "--heads 160",
            "530B" => "--heads 128",
            _ => "",
        };
        format!("--gpu a100 --sequence 2048 --vocabulary 51200 --flash no --sharding none {heads}")
    } else {
        columns.extend([("gpu", "gpu"), ("sequence", "sequence")]);
        let recompute = if cell(row, "checkpointing")? == "True" { "full" } else { "none" };
        format!(
            "--vocabulary 50368 --tensor 1 --pipeline 1 --sharding full --recompute {recompute}"
        )
    };
    let add = |flags, (flag, column)| Ok(format!("{flags} --{flag} {}", cell(row, column)?));
    columns.into_iter().try_fold(fixed, add)
}

fn cell<'a>(row: &'a Row, column: &str) -> Result<&'a str> {
    row.get(column).map(String::as_str).ok_or_else(|| Error::other(format!("no column {column}")))
}

fn quantile(sorted: &[f64], at: f64) -> f64 {
    let place = at * sorted.len().saturating_sub(1) as f64;
    let value = |index: f64| sorted.get(index as usize).copied().unwrap_or(f64::NAN);
    value(place.floor()) + place.fract() * (value(place.ceil()) - value(place.floor()))
}

/// The first layout of the answer.
fn plan(flags: &str) -> Result<Layout> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_trainyard"));
    let output = command.args(["plan", "--json"]).args(flags.split_whitespace()).output()?;
    let layouts: Vec<Layout> = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let failure = || Error::other(format!("{flags}: {}", String::from_utf8_lossy(&output.stderr)));
    layouts.into_iter().next().ok_or_else(failure)
}
