//! `trainyard plan`: the flags and the printing of [`trainyard::plan`].

mod answer;
mod args;
mod assumptions;
mod gpu;

use std::fmt::{Debug, Display};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use trainyard::plan::{self, Machines};
use trainyard::report::Report;

use self::answer::PlanAnswer;
use crate::cli::output;
use crate::cli::progress::ProgressLine;

pub use self::args::PlanArgs;

/// Plans, and returns what belongs on standard output.
pub fn run(mut args: PlanArgs) -> Result<String> {
    let job = args.workload()?;
    let clusters = args.clusters()?;
    let outputs = args.report.iter().chain(&args.trace);
    output::check(outputs, args.config().iter().chain(args.network.file()))?;

    let bar = ProgressLine::new("searching".into(), 1000);
    let progress = move |share| bar.reach((1000.0 * share) as u64);
    let plan = plan::search(&job, &clusters, args.fixed(), progress).map_err(reword)?;
    let answer = PlanAnswer { args: &args, job, plan };

    if args.report.is_some() || args.trace.is_some() {
        let report = draw(&answer, &clusters)?;
        if let Some(path) = &args.report {
            output::replace(path, report.to_html().as_bytes())?;
        }
    }
    if !args.json {
        return Ok(answer.to_string());
    }
    // What JSON has no place for goes to standard error.
    output::remark([vec![answer.assumptions()], answer.advice()].concat().join("\n"));
    Ok(serde_json::to_string_pretty(&answer.plan.predictions)?)
}

/// Runs the first layout again with a timeline, writes its trace if one is wanted, and returns the
/// report.
fn draw(answer: &PlanAnswer, clusters: &[Machines]) -> Result<Report> {
    let PlanAnswer { args, job, plan } = answer;
    let mut report = answer.report();
    let Some(best) = plan.predictions.first() else {
        let advice = answer.advice().join("\n");
        ensure!(args.trace.is_none(), "there is no layout to trace. {advice}");
        return Ok(report);
    };
    let machines = clusters.iter().find(|machines| machines.gpus == best.layout.gpus);
    let machines = machines.expect("a layout is for one of the clusters");
    let timeline = |trace: Option<&Path>| best.timeline(job, machines, trace).map_err(reword);
    let (run, shown) = match &args.trace {
        Some(file) => output::replace_with(file, |draft| timeline(Some(draft)))?,
        None => timeline(None)?,
    };

    let mut title = "A step of layout A".to_owned();
    if job.measured.is_some() {
        title += ", at the predicted level";
    }
    if shown < best.layout.micro_batches {
        title += &format!(", cut to {shown} of its {} micro-batches", best.layout.micro_batches);
        if args.trace.is_some() {
            output::remark(format_args!("The trace: {title}."));
        }
    }
    let each = plan.predictions.iter().filter(|row| row.fits);
    let each = each.sorted_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds));
    let each = each.unique_by(|row| row.layout.gpus);
    let each = each.sorted_by_key(|row| row.layout.gpus).collect_vec();
    if let [first, _, ..] = each[..] {
        let gains = each.iter().map(|row| (row.layout.gpus, first.step_seconds / row.step_seconds));
        let name = format!("the quickest layout, against that on {} GPUs", first.layout.gpus);
        report = report.speed_up(name, gains);
    }
    Ok(report.run(title, &run))
}

/// Turns each setting in backticks, such as `micro_batch`, into its flag.
fn with_flags(text: impl Display) -> String {
    let spell = |(index, part): (usize, &str)| match index % 2 {
        0 => part.to_owned(),
        _ => format!("--{}", part.replace('_', "-")),
    };
    text.to_string().split('`').enumerate().map(spell).collect()
}

/// An error that has a cause, such as a file that cannot be written, names no setting.
fn reword(error: trainyard::Error) -> anyhow::Error {
    let has_cause = std::error::Error::source(&error).is_some();
    if has_cause { error.into() } else { anyhow!(with_flags(error)) }
}

/// A kind of sharding or of recomputing, as the command line spells it.
fn name(kind: impl Debug) -> String {
    format!("{kind:?}").to_lowercase()
}
