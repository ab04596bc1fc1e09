//! `trainyard compare`: strategies and cluster sizes on the same job, side by side in the
//! simulator.

use trainyard::Result;

use crate::findings::Findings;
use crate::outcome::{self, Outcome};
use crate::request::Request;
use crate::scenario::{DEFAULT_WORKERS, MAX_WORKERS};
use crate::strategy::Strategy;
use crate::units;

const EXAMPLES: &str = "\
Examples:
  trainyard compare
  trainyard compare churn.csv --label churned --workers 2,4,8,16 --report report.html
  trainyard compare --model-size 1.3GB --step-time 8s --bandwidth 10Gbit --crash-every 10m";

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
    request: Request,
}

/// Compares, and returns what belongs on standard output.
pub fn run(args: &Args) -> Result<String> {
    let request = &args.request;
    let mut sizes = args.workers.clone();
    sizes.sort_unstable();
    sizes.dedup();
    let is_wanted = |strategy: &_| args.strategy.is_empty() || args.strategy.contains(strategy);
    let strategies: Vec<_> = Strategy::ALL.into_iter().filter(is_wanted).collect();

    request.check_outputs(None)?;
    let prepared = request.prepare(sizes[sizes.len() - 1], false)?;
    let job = &prepared.job;
    let mut outcomes = Vec::new();
    for &workers in &sizes {
        let cluster = request.scenario.cluster(workers, job);
        for &strategy in &strategies {
            let run = outcome::run(strategy, job, &cluster)?;
            outcomes.push(Outcome::measure(strategy, job, &run)?);
        }
    }
    let assumed = request.scenario.describe(&sizes, job);
    let findings = Findings::new(job, &prepared.understood, assumed, true, outcomes)?;

    // The simulator repeats a run exactly, so only the runs that are shown need keep a timeline,
    // and one at a time.
    let best = findings.best();
    let cluster = request.scenario.cluster(best.workers, job).keep_timeline(true);
    if let Some(file) = &request.trace {
        outcome::trace(best.strategy, job, cluster.clone(), file)?;
    }
    request.write_report(|| {
        let report = findings.report("Which strategy, on how many machines?");
        strategies.iter().try_fold(report, |report, &strategy| {
            let name = outcome::title(strategy, best.workers);
            Ok(report.run(name, &outcome::run(strategy, job, &cluster)?))
        })
    })?;
    request.answer(&prepared, &findings, findings.outcomes())
}
