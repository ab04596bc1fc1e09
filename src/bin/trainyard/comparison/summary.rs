//! What `compare` and `train` found, as text for the terminal and as a report.

use std::fmt;

use anyhow::{Result, bail};
use itertools::Itertools;
use trainyard::report::Report;

use super::outcome::{self, RunFigures};
use super::verdict;
use crate::text::{TextTable, topics};
use crate::training::job::Job;
use crate::training::strategy::Strategy;
use crate::units::{show_bytes, show_percent, show_seconds};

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
        let Some(best) = verdict::decide(&mut outcomes) else {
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
            return verdict::sentence(&self.outcomes, self.best());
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
            (done, steps) => format!(
                "{title} resumed after step {done} and reached {accuracy}; \
                 the other {} steps took {time}.",
                steps - done
            ),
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
