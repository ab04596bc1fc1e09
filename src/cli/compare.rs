//! `trainyard compare`: strategies and cluster sizes on the same job, side by side in the
//! simulator.

use anyhow::Result;
use itertools::Itertools;

use crate::cli::common_args::CommonArgs;
use crate::cli::comparison::{RunFigures, Summary};
use crate::cli::training::scenario::{DEFAULT_WORKERS, MAX_WORKERS};
use crate::cli::training::strategy::Strategy;
use crate::cli::{output, training, units};

/// A few crashes decide the time of a run, so with crashes each run is repeated this often.
const REPEATS_WITH_CRASHES: usize = 8;
const MAX_REPEATS: usize = 1000;

const EXAMPLES: &str = "\
Examples:
  trainyard compare
  trainyard compare churn.csv --label churned --workers 2,4,8,16 --report report.html
  trainyard compare --model-size 1.3GB --step-time 8s --bandwidth 10Gbit --crash-every 10m
  trainyard compare --model-size 2GB --network dgx-h100 --workers 32 --sites 4";

/// The arguments of `trainyard compare`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct CompareArgs {
    /// The number of workers, or several for a sweep, such as 2,4,8,16
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_values_t = [DEFAULT_WORKERS])]
    #[arg(value_parser = units::count::<MAX_WORKERS>)]
    workers: Vec<usize>,
    /// The strategies to compare [default: all]
    #[arg(long, value_name = "NAME,...", value_enum, value_delimiter = ',', ignore_case = true)]
    strategy: Vec<Strategy>,
    /// Make each run this many times, with other noise and crashes, and compare the means
    /// [default: 8 with --crash-every, else 1]
    #[arg(long, value_name = "N", value_parser = units::count::<MAX_REPEATS>)]
    repeats: Option<usize>,
    #[command(flatten)]
    common: CommonArgs,
}

/// Compares, and returns what belongs on standard output.
pub fn run(args: &CompareArgs) -> Result<String> {
    let common = &args.common;
    let sizes = args.workers.iter().copied().sorted().dedup().collect_vec();
    let is_wanted = |strategy: &_| args.strategy.is_empty() || args.strategy.contains(strategy);
    let strategies: Vec<_> = Strategy::ALL.into_iter().filter(is_wanted).collect();

    common.check_outputs(None)?;
    // A size that does not suit the network is refused before any long work.
    for &workers in &sizes {
        common.scenario.network.network(workers, "--workers")?;
    }
    let (job, _) = &common.prepare(sizes[sizes.len() - 1], false)?;
    let usual_repeats = if common.scenario.has_crashes() { REPEATS_WITH_CRASHES } else { 1 };
    let repeats = args.repeats.unwrap_or(usual_repeats);
    let mut outcomes = Vec::new();
    for &workers in &sizes {
        for &strategy in &strategies {
            let mut runs = Vec::new();
            for repeat in 0..repeats as u64 {
                // The stride keeps the repeats of one --seed apart from those of the next.
                let cluster = job.cluster(workers)?.seed(job.args.seed.wrapping_add(repeat << 32));
                let run = training::run(strategy, job, &cluster)?;
                runs.push(RunFigures::measure(strategy, job, &run)?);
            }
            outcomes.push(RunFigures::over_seeds(runs));
        }
    }
    let mut assumed = common.scenario.describe(&sizes, job.step_time);
    if repeats > 1 {
        assumed.push(format!("times, bytes and restarts are means over {repeats} repeats"));
    }
    let summary = Summary::new(job, assumed, true, outcomes)?;

    // The simulator repeats a run exactly, so only the runs that are shown need keep a timeline,
    // and one at a time.
    let best = summary.best();
    let cluster = job.cluster(best.workers)?.keep_timeline(true);
    if let Some(file) = &common.trace {
        output::replace_with(file, |draft| {
            training::run(best.strategy, job, &cluster.clone().trace_to(draft))
        })?;
    }
    common.write_report(|| {
        let mut report = summary.report("Which strategy, on how many machines?");
        for &strategy in &strategies {
            let run = training::run(strategy, job, &cluster)?;
            report = report.run(strategy.title(best.workers), &run);
        }
        Ok(report)
    })?;
    common.answer(&summary, &summary.outcomes)
}
