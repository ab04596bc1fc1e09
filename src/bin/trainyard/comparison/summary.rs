//! What `compare` and `train` found, as text for the terminal and as a report.

use std::fmt;

use trainyard::report::Report;
use trainyard::{Error, Result};

use super::outcome::{self, Outcome};
use super::verdict;
use crate::training::job::Job;
use crate::training::strategy::Strategy;
use crate::units::{show_bytes, show_seconds};

/// The outcomes of one or more runs of a job, and what they assume.
pub struct Summary<'a> {
    job: &'a Job,
    /// What was understood of the data, in lines.
    data: &'a str,
    cluster: Vec<String>,
    is_simulated: bool,
    outcomes: Vec<Outcome>,
    best: usize,
}

impl<'a> Summary<'a> {
    /// Fails if every run diverged.
    pub fn new(
        job: &'a Job,
        data: &'a str,
        cluster: Vec<String>,
        is_simulated: bool,
        mut outcomes: Vec<Outcome>,
    ) -> Result<Self> {
        outcome::set_common_target(&mut outcomes, job);
        let Some(best) = verdict::decide(&mut outcomes) else {
            let causes: Vec<_> = outcomes.iter().filter_map(|run| run.divergence(job)).collect();
            return Err(Error::other(causes.join("\n")));
        };
        Ok(Self { job, data, cluster, is_simulated, outcomes, best })
    }

    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The quickest of the runs that the verdict names.
    pub fn best(&self) -> &Outcome {
        &self.outcomes[self.best]
    }

    /// A line on each run that diverged.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.outcomes.iter().filter_map(|outcome| outcome.divergence(self.job))
    }

    /// A page with all but the runs' curves and timelines.
    pub fn report(&self, title: &str) -> Report {
        let (headers, rows) = self.table();
        let mut report = Report::new(title).verdict(self.verdict()).table(headers, rows);
        for warning in self.warnings() {
            report = report.note(warning);
        }
        report = report.note(self.assumptions());
        for strategy in self.strategies() {
            report = report.note(format!("{strategy}: {}", strategy.describe(&self.job.settings)));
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
        let (title, time) = (run.title(), show_seconds(run.seconds));
        let accuracy = format!("{:.1}% test accuracy", 100.0 * run.test_accuracy);
        match (run.resumed_steps, self.job.settings.steps) {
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
        let was_run =
            |strategy: &Strategy| self.outcomes.iter().any(|run| run.strategy == *strategy);
        Strategy::ALL.into_iter().filter(was_run)
    }

    fn assumptions(&self) -> String {
        let most_workers = self.outcomes.iter().map(|run| run.workers).max().unwrap_or(0);
        let topic = |name, lines: &[String]| format!("{name:<10}{}", lines.join("\n          "));
        let mut training = self.job.describe(most_workers);
        if let done @ 1.. = self.best().resumed_steps {
            training.push(format!(
                "resumed after step {done}; times and bytes leave out the steps before"
            ));
        }
        let training = topic("Training", &training);
        let data = topic("Data", &self.data.lines().map(str::to_owned).collect::<Vec<_>>());
        format!("{data}\n{training}\n{}", topic("Cluster", &self.cluster))
    }

    /// Headers and rows. Columns that would say the same in every row, or nothing, are left out.
    fn table(&self) -> (Vec<String>, Vec<Vec<String>>) {
        let (mut headers, mut rows) = (Vec::new(), vec![Vec::new(); self.outcomes.len()]);
        let mut column = |header: &str, cell: fn(&Outcome) -> String| {
            headers.push(header.to_owned());
            rows.iter_mut().zip(&self.outcomes).for_each(|(row, run)| row.push(cell(run)));
        };
        column("strategy", |run| run.strategy.to_string());
        if self.outcomes.iter().any(|run| run.workers != self.best().workers) {
            column("workers", |run| run.workers.to_string());
        }
        column("test accuracy", |run| format!("{:.1}%", 100.0 * run.test_accuracy));
        if self.outcomes.len() == 1 {
            column("test log-loss", |run| format!("{:.4}", run.test_log_loss));
        }
        let time = if self.is_simulated { "simulated time" } else { "time" };
        column(time, |run| show_seconds(run.seconds));
        // A resumed run may have passed the target before it began.
        if self.best().resumed_steps == 0 {
            column(&format!("time to loss {:.3}", self.best().target_loss), |run| {
                match run.time_to_target {
                    Some(time) => show_seconds(time.seconds),
                    None if run.diverged => "diverged".into(),
                    None => "never".into(),
                }
            });
        }
        if self.outcomes.len() > 1 {
            column("margin", |run| {
                let time = run.time_to_target.filter(|time| time.seconds > 0.0);
                time.map_or_else(String::new, |time| {
                    format!("±{:.0}%", 100.0 * time.margin / time.seconds)
                })
            });
        }
        column("waiting", |run| format!("{:.0}%", 100.0 * run.waiting_share));
        column("bytes sent", |run| show_bytes(run.bytes_sent as f64));
        if self.outcomes.iter().any(|run| run.restarts > 0) {
            column("restarts", |run| run.restarts.to_string());
        }
        (headers, rows)
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.assumptions())?;
        let (headers, rows) = self.table();
        let lines = || [&headers].into_iter().chain(&rows);
        let width =
            |column: usize| lines().map(|line| line[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..headers.len()).map(width).collect();
        for line in lines() {
            write!(f, "\n{:<1$}", line[0], widths[0])?;
            for (cell, width) in line.iter().zip(&widths).skip(1) {
                write!(f, "  {cell:>width$}")?;
            }
        }
        writeln!(f, "\n")?;
        for strategy in self.strategies() {
            writeln!(
                f,
                "{:<10} {}",
                format!("{strategy}:"),
                strategy.describe(&self.job.settings)
            )?;
        }
        write!(f, "\n{}", self.verdict())
    }
}
