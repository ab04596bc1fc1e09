//! The command from its flags to its outputs.

use trainyard::report::Report;
use trainyard::{Error, Result};

use super::answer::Answer;
use super::args::Args;
use super::job::{Job, Machines};
use super::layout::Layout;
use super::outcome::{self, Outcome};
use super::search::search;
use super::simulation::Simulation;
use super::traffic::{Probe, Traffic};
use crate::output;
use crate::progress::Progress;

/// Plans, and returns what belongs on standard output.
pub fn run(mut args: Args) -> Result<String> {
    let job = args.job()?;
    let clusters = args.clusters(&job.gpu)?;
    let outputs = args.report.iter().chain(&args.trace);
    output::check(outputs, args.config().iter().chain(args.network.file()))?;

    let (mut searches, mut outcomes) = (Vec::new(), Vec::new());
    for machines in &clusters {
        let mut probe = Probe::new(machines);
        let found = search(&job, machines, args.fixed, &mut probe)?;
        let title = format!("simulating {} GPUs", machines.gpus);
        let progress = Progress::new(title, found.shortlist.len() as u64);
        for (done, &layout) in (1..).zip(&found.shortlist) {
            let seconds = simulation(&job, machines, layout, &mut probe)?.times()?;
            outcomes.push(Outcome::new(&job, layout, seconds, args.tokens, args.crashes()));
            progress.reach(done);
        }
        searches.push(found);
    }
    outcome::rank(&mut outcomes);
    let answer = Answer { job: &job, cluster: args.describe_cluster(), searches, outcomes };

    if args.report.is_some() || args.trace.is_some() {
        let report = draw(&args, &answer, &clusters)?;
        args.report
            .iter()
            .try_for_each(|path| output::replace(path, report.to_html().as_bytes()))?;
    }
    if !args.json {
        return Ok(answer.to_string());
    }
    // What JSON has no place for goes to standard error.
    output::remark(answer.assumptions());
    answer.advice().for_each(output::remark);
    serde_json::to_string_pretty(&answer.outcomes).map_err(Error::other)
}

fn simulation<'a>(
    job: &'a Job,
    machines: &'a Machines,
    layout: Layout,
    probe: &mut Probe,
) -> Result<Simulation<'a>> {
    Simulation::new(job, machines, layout, Traffic::of(job, &layout, probe)?)
}

/// Runs the first layout again with a timeline, writes its trace if one is wanted, and returns the
/// report.
fn draw(args: &Args, answer: &Answer, clusters: &[Machines]) -> Result<Report> {
    let Some(best) = answer.outcomes.first() else {
        let advice = Vec::from_iter(answer.advice().map(String::as_str)).join("\n");
        return match args.trace {
            Some(_) => Err(Error::other(format!("there is no layout to trace. {advice}"))),
            None => Ok(answer.report()),
        };
    };
    let machines = clusters.iter().find(|machines| machines.gpus == best.gpus);
    let machines = machines.expect("a layout is for one of the clusters");
    let simulation = simulation(answer.job, machines, best.layout, &mut Probe::new(machines))?;
    let (run, shown) = match &args.trace {
        Some(file) => output::replace_with(file, |draft| {
            simulation.picture(machines.cluster().trace_to(draft))
        })?,
        None => simulation.picture(machines.cluster())?,
    };

    let mut title = "A step of layout A".to_owned();
    if shown < best.layout.micro_batches {
        title += &format!(", cut to {shown} of its {} micro-batches", best.layout.micro_batches);
        if args.trace.is_some() {
            output::remark(format_args!("The trace: {title}."));
        }
    }
    let mut report = answer.report();
    if clusters.len() > 1 {
        let quickest = |machines: &Machines| {
            answer.outcomes.iter().find(|outcome| outcome.fits && outcome.gpus == machines.gpus)
        };
        let each: Vec<_> = clusters.iter().filter_map(quickest).collect();
        if let [first, _, ..] = each[..] {
            let point = |row: &&Outcome| (row.gpus, first.step_seconds / row.step_seconds);
            let name = format!("the quickest layout, against that on {} GPUs", first.gpus);
            report = report.speed_up(name, each.iter().map(point));
        }
    }
    Ok(report.run(title, &run))
}
