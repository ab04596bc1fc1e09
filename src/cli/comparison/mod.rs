//! What `compare` found in its finished runs: the verdict, as text for the terminal and as a report.
//! `train` shows its one run in the same way.

mod outcome;
mod time_to_loss;

use std::fmt;

use anyhow::{Result, bail};
use itertools::Itertools;
use trainyard::report::Report;

pub use self::outcome::RunFigures;
use crate::cli::text::{TextTable, topics};
use crate::cli::training::job::Job;
use crate::cli::training::strategy::Strategy;
use crate::cli::units::{show_bytes, show_count, show_percent, show_seconds};

/// The outcomes of one or more runs of a job, and what they assume.
pub struct Summary<'a> {
    pub job: &'a Job<'a>,
    cluster: Vec<String>,
    is_simulated: bool,
    pub outcomes: Vec<RunFigures>,
    best: usize,
}

impl<'a> Summary<'a> {
    /// Fails if every run diverged.
    pub fn new(
        job: &'a Job<'a>,
        cluster: Vec<String>,
        is_simulated: bool,
        mut outcomes: Vec<RunFigures>,
    ) -> Result<Self> {
        outcome::set_common_target(&mut outcomes, job);
        let Some(best) = decide(&mut outcomes) else {
            bail!(outcomes.iter().filter_map(|run| run.divergence(job)).join("\n"));
        };
        Ok(Self { job, cluster, is_simulated, outcomes, best })
    }

    /// The quickest of the runs that the verdict names.
    pub fn best(&self) -> &RunFigures {
        &self.outcomes[self.best]
    }

    /// A line on each run that diverged.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.outcomes.iter().filter_map(|outcome| outcome.divergence(self.job))
    }

    /// A page with all but the runs' curves and timelines.
    pub fn report(&self, title: &str) -> Report {
        let mut report = self.table().add_to(Report::new(title).verdict(self.verdict()));
        for warning in self.warnings() {
            report = report.note(warning);
        }
        report = report.note(self.assumptions());
        for strategy in self.strategies() {
            report = report.note(format!("{strategy}: {}", strategy.describe(&self.job.args)));
            let runs: Vec<_> =
                self.outcomes.iter().filter(|run| run.strategy == strategy).collect();
            if let [smallest, _, ..] = runs[..] {
                let gains = runs.iter().map(|run| (run.workers, smallest.seconds / run.seconds));
                report = report.speed_up(strategy.to_string(), gains);
            }
        }
        report
    }

    fn verdict(&self) -> String {
        let [run] = &self.outcomes[..] else {
            return sentence(&self.outcomes, self.best());
        };
        let title = run.title();
        let time = show_seconds(run.seconds);
        let accuracy = format!("{:.1}% test accuracy", 100.0 * run.test_accuracy);
        match (run.resumed_steps, self.job.steps) {
            (0, _) => format!("{title} reached {accuracy} in {time}."),
            (done, steps) if done == steps => format!(
                "Nothing was left to train: the checkpoint of {title} holds all {steps} steps, \
                 and has {accuracy}."
            ),
            (done, steps) => {
                let rest = format!("the other {} steps took {time}", steps - done);
                format!("{title} resumed after step {done} and reached {accuracy}; {rest}.")
            }
        }
    }

    fn strategies(&self) -> impl Iterator<Item = Strategy> {
        self.outcomes.iter().map(|run| run.strategy).unique()
    }

    fn assumptions(&self) -> String {
        let most_workers = self.outcomes.iter().map(|run| run.workers).max().unwrap_or(0);
        let mut training = self.job.describe(most_workers);
        if let done @ 1.. = self.best().resumed_steps {
            training.push(format!(
                "resumed after step {done}; times and bytes leave out the steps before"
            ));
        }
        topics([
            ("Data", self.job.data.understood.clone()),
            ("Training", training.join("\n")),
            ("Cluster", self.cluster.join("\n")),
        ])
    }

    /// Columns that would say the same in every row, or nothing, are left out.
    fn table(&self) -> TextTable<'_, RunFigures> {
        let mut table = TextTable::new(&self.outcomes);
        table.add("strategy", |run| run.strategy);
        if self.outcomes.iter().any(|run| run.workers != self.best().workers) {
            table.add("workers", |run| run.workers);
        }
        table.add("test accuracy", |run| show_percent(run.test_accuracy, 1));
        if self.outcomes.len() == 1 {
            table.add("test log-loss", |run| format!("{:.4}", run.test_log_loss));
        }
        let time = if self.is_simulated { "simulated time" } else { "time" };
        table.add(time, |run| show_seconds(run.seconds));
        // A resumed run may have passed the target before it began.
        if self.best().resumed_steps == 0 {
            let header = format!("time to loss {:.3}", self.best().target_loss);
            table.add(&header, |run| match run.time_to_target {
                Some(time) => show_seconds(time.seconds),
                None if run.diverged => "diverged".into(),
                None => "never".into(),
            });
        }
        if self.outcomes.len() > 1 {
            table.add("margin", |run| match run.time_to_target.filter(|time| time.seconds > 0.0) {
                Some(time) => format!("±{}", show_percent(time.margin / time.seconds, 0)),
                None => String::new(),
            });
        }
        table.add("waiting", |run| show_percent(run.waiting_share, 0));
        table.add("bytes sent", |run| show_bytes(run.bytes_sent as f64));
        if self.outcomes.iter().any(|run| run.restarts > 0) {
            table.add("restarts", |run| run.restarts);
        }
        table
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}\n\n{}\n", self.assumptions(), self.table())?;
        for strategy in self.strategies() {
            writeln!(f, "{:<10} {}", format!("{strategy}:"), strategy.describe(&self.job.args))?;
        }
        write!(f, "\n{}", self.verdict())
    }
}

/// Marks the runs that are recommended, or else those between which the verdict is undecided.
/// Returns the index of the quickest of them, unless all runs diverged.
///
/// The contenders are the runs that are not clearly slower than the quickest of all. Those on the
/// smallest cluster are recommended, but only if no contender can be far slower than the quickest:
/// a wide margin shows that little is known, not that two runs are alike.
fn decide(outcomes: &mut [RunFigures]) -> Option<usize> {
    let timed = |(index, run): (usize, &RunFigures)| Some((index, run.time_to_target?));
    let mut runs: Vec<_> = outcomes.iter().enumerate().filter_map(timed).collect();
    runs.sort_by(|(_, a), (_, b)| a.seconds.total_cmp(&b.seconds));
    let (_, quickest) = *runs.first()?;
    runs.retain(|(_, time)| !time.is_clearly_longer_than(quickest));
    let is_undecided = runs[1..].iter().any(|(_, time)| time.may_be_far_longer_than(quickest));
    if !is_undecided {
        let fewest_workers = runs.iter().map(|&(index, _)| outcomes[index].workers).min()?;
        runs.retain(|&(index, _)| outcomes[index].workers == fewest_workers);
    }
    for &(index, _) in &runs {
        let run = &mut outcomes[index];
        run.undecided = run.has_learnt && is_undecided;
        run.recommended = run.has_learnt && !is_undecided;
    }
    Some(runs[0].0)
}

/// The verdict on several runs. `best` is the one that [`decide`] returned.
fn sentence(outcomes: &[RunFigures], best: &RunFigures) -> String {
    if !outcomes.iter().any(|run| run.has_learnt) {
        return "No winner: no run lowered the training loss. \
                Check the label, or try a lower --learning-rate."
            .into();
    }
    let seconds = |run: &RunFigures| run.time_to_target.map_or(f64::INFINITY, |time| time.seconds);
    let by_time = |a: &&RunFigures, b: &&RunFigures| seconds(a).total_cmp(&seconds(b));
    let goal =
        format!("a training loss of {:.3} in {}", best.target_loss, show_seconds(seconds(best)));
    let open: Vec<_> = outcomes.iter().filter(|run| run.undecided).map(RunFigures::title).collect();
    if let [first @ .., last] = &open[..] {
        return format!(
            "Undecided between {} and {last}: {} reaches {goal}, but the margins are too wide to \
             rank them. More --repeats or --steps, or a larger --batch, may decide it.",
            first.join(", "),
            best.title()
        );
    }
    let others = outcomes.iter().filter(|run| !run.recommended && run.time_to_target.is_some());
    let against = others.min_by(by_time).map_or_else(String::new, |run| {
        format!(", against {} for {}", show_seconds(seconds(run)), run.title())
    });
    let has_larger = outcomes.iter().any(|run| run.workers > best.workers);
    let larger = if has_larger { " More workers bring no clear gain." } else { "" };

    let tied: Vec<_> = outcomes.iter().filter(|run| run.recommended).collect();
    let Some((last, first @ [_, ..])) = tied.split_last() else {
        let end = format!("ends with {} test accuracy", show_percent(best.test_accuracy, 1));
        return format!("Use {}: it reaches {goal}{against}, and {end}.{larger}", best.title());
    };
    let names =
        format!("{} and {}", first.iter().map(|run| run.strategy).join(", "), last.strategy);
    let workers = show_count(best.workers, "worker");
    let longest = show_seconds(tied.iter().copied().map(seconds).fold(0.0, f64::max));
    let reach = format!("They reach {goal} to {longest}{against}");
    format!("Use any of {names} on {workers}: they cannot be told apart. {reach}.{larger}")
}
