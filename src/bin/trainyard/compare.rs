//! `trainyard compare`: strategies and cluster sizes on the same job, side by side in the
//! simulator.

use trainyard::Result;

use crate::common_args::CommonArgs;
use crate::comparison::outcome::Outcome;
use crate::comparison::summary::Summary;
use crate::training::run;
use crate::training::scenario::{DEFAULT_WORKERS, MAX_WORKERS};
use crate::training::strategy::Strategy;
use crate::units;

const EXAMPLES: &str = "\
Examples:
  trainyard compare
  trainyard compare churn.csv --label churned --workers 2,4,8,16 --report report.html
  trainyard compare --model-size 1.3GB --step-time 8s --bandwidth 10Gbit --crash-every 10m
  trainyard compare --model-size 2GB --network dgx-h100 --workers 32 --sites 4";

/// The arguments of `trainyard compare`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    /// The number of workers, or several for a sweep, such as 2,4,8,16
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_values_t = [DEFAULT_WORKERS])]
    #[arg(value_parser = units::count::<MAX_WORKERS>)]
    workers: Vec<usize>,
    /// The strategies to compare [default: all]
    #[arg(long, value_name = "NAME,...", value_enum, value_delimiter = ',', ignore_case = true)]
    strategy: Vec<Strategy>,
    #[command(flatten)]
    common: CommonArgs,
}

/// Compares, and returns what belongs on standard output.
pub fn run(args: &Args) -> Result<String> {
    let common = &args.common;
    let mut sizes = args.workers.clone();
    sizes.sort_unstable();
    sizes.dedup();
    let is_wanted = |strategy: &_| args.strategy.is_empty() || args.strategy.contains(strategy);
    let strategies: Vec<_> = Strategy::ALL.into_iter().filter(is_wanted).collect();

    common.check_outputs(None)?;
    // A size that does not suit the network is refused before any long work.
    sizes.iter().try_for_each(|&workers| common.scenario.network.network(workers).map(drop))?;
    let prepared = common.prepare(sizes[sizes.len() - 1], false)?;
    let job = &prepared.job;
    let mut outcomes = Vec::new();
    for &workers in &sizes {
        let cluster = common.scenario.cluster(workers, job)?;
        for &strategy in &strategies {
            let run = run::run(strategy, job, &cluster)?;
            outcomes.push(Outcome::measure(strategy, job, &run)?);
        }
    }
    let assumed = common.scenario.describe(&sizes, job);
    let summary = Summary::new(job, &prepared.understood, assumed, true, outcomes)?;

    // The simulator repeats a run exactly, so only the runs that are shown need keep a timeline,
    // and one at a time.
    let best = summary.best();
    let cluster = common.scenario.cluster(best.workers, job)?.keep_timeline(true);
    if let Some(file) = &common.trace {
        run::run_traced(best.strategy, job, cluster.clone(), file)?;
    }
    common.write_report(|| {
        let report = summary.report("Which strategy, on how many machines?");
        strategies.iter().try_fold(report, |report, &strategy| {
            let name = strategy.title(best.workers);
            Ok(report.run(name, &run::run(strategy, job, &cluster)?))
        })
    })?;
    common.answer(&prepared, &summary, summary.outcomes())
}
