//! What `compare` and `train` both take: data, settings, a simulated cluster and files to write.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use trainyard::report::Report;

use crate::cli::comparison::Summary;
use crate::cli::input::{self, DataArgs, Encoder};
use crate::cli::output;
use crate::cli::training::args::TrainingArgs;
use crate::cli::training::job::Job;
use crate::cli::training::scenario::{Scenario, check_stragglers};

/// Each worker may hold a copy of the model and of its update, so their weights together are
/// limited.
const MAX_WEIGHTS: usize = 1 << 29;
/// The most steps of all workers together that a timeline may hold.
const MAX_TIMELINE_STEPS: usize = 2_000_000;

/// The flags that both commands share.
#[derive(clap::Args)]
pub struct CommonArgs {
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    training: TrainingArgs,
    #[command(flatten)]
    pub scenario: Scenario,
    /// Print JSON in place of the table
    #[arg(long, help_heading = "Output")]
    json: bool,
    /// Write a page with the verdict, the table, loss curves and timelines
    #[arg(long, value_name = "FILE.html", help_heading = "Output")]
    report: Option<PathBuf>,
    /// Write a Perfetto trace of the run; in a comparison, of the quickest run that the verdict names
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub trace: Option<PathBuf>,
}

impl CommonArgs {
    /// Refuses files that cannot be written, before any long work.
    pub fn check_outputs(&self, model: Option<&PathBuf>) -> Result<()> {
        let outputs = self.report.iter().chain(&self.trace).chain(model);
        let inputs = self.data.data.iter().chain(&self.data.test);
        output::check(outputs, inputs.chain(self.scenario.network.file()))
    }

    /// Whether an output shows what each worker did when.
    pub fn has_timeline(&self) -> bool {
        self.report.is_some() || self.trace.is_some()
    }

    /// Reads the data, for at most `workers` workers in this process.
    pub fn prepare(&self, workers: usize, is_resumable: bool) -> Result<(Job<'_>, Encoder)> {
        check_stragglers(&self.scenario.straggler, workers, "worker")?;
        let (data, encoder) = input::load(&self.data)?;
        let job = Job::new(data, self.training, &self.scenario, is_resumable)?;
        let Job { steps, shape, .. } = job;
        let weights = shape.0 * shape.1;
        ensure!(
            weights.saturating_mul(workers) <= MAX_WEIGHTS,
            "{workers} copies of a model of {weights} weights are over the limit of \
                 {MAX_WEIGHTS} weights in one process; lower --workers"
        );
        ensure!(
            !self.has_timeline() || workers.saturating_mul(steps) <= MAX_TIMELINE_STEPS,
            "{workers} workers times {steps} steps are over the limit of {MAX_TIMELINE_STEPS} for \
                 --report and --trace; lower --workers or --steps"
        );
        Ok((job, encoder))
    }

    /// Writes the report, if one was asked for.
    pub fn write_report(&self, report: impl FnOnce() -> Result<Report>) -> Result<()> {
        let Some(path) = &self.report else { return Ok(()) };
        output::replace(path, report()?.to_html().as_bytes())
    }

    /// What belongs on standard output. What JSON has no place for goes to standard error.
    pub fn answer(&self, summary: &Summary, json: &impl Serialize) -> Result<String> {
        if self.json && self.data.data.is_some() {
            output::remark(&summary.job.data.understood);
        }
        for warning in summary.warnings() {
            output::remark(warning);
        }
        Ok(if self.json { serde_json::to_string_pretty(json)? } else { summary.to_string() })
    }
}
