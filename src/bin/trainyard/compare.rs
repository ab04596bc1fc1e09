//! `trainyard compare`: every strategy on the same job and cluster, side by side.

use std::fmt;

use trainyard::Result;

use crate::job::Job;
use crate::outcome::{self, Outcome};
use crate::scenario::Scenario;
use crate::strategy::Strategy;

/// The results of all strategies. `Display` gives the assumptions and a table.
pub struct Comparison<'a> {
    job: &'a Job,
    scenario: Scenario,
    target_loss: f64,
    rows: Vec<Outcome>,
}

impl<'a> Comparison<'a> {
    pub fn run(job: &'a Job, scenario: &Scenario) -> Result<Self> {
        let cluster = scenario.cluster();
        let mut rows: Vec<_> = Strategy::ALL
            .into_iter()
            .map(|strategy| Outcome::measure(strategy, job, &cluster))
            .collect::<Result<_>>()?;
        let target_loss = outcome::set_common_target(&mut rows);
        Ok(Self { job, scenario: scenario.clone(), target_loss, rows })
    }

    pub fn rows(&self) -> &[Outcome] {
        &self.rows
    }

    fn write_assumptions(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Job { data, settings, .. } = self.job;
        writeln!(f, "Data      {}", data.name)?;
        writeln!(
            f,
            "          {} training rows, {} test rows, {} features, {} classes",
            data.train.len(),
            data.test.len(),
            data.train.feature_count(),
            data.classes
        )?;
        writeln!(
            f,
            "Training  softmax classifier, {} steps of {} rows, {:?} of work a row",
            settings.steps, settings.batch, settings.row_time
        )?;
        writeln!(f, "{}", self.scenario)
    }

    fn write_table(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |[strategy, accuracy, time, to_target, waiting, sent]: [&str; 6]| {
            writeln!(
                f,
                "{strategy:<9}  {accuracy:>13}  {time:>14}  {to_target:>18}  {waiting:>7}  {sent:>10}"
            )
        };
        let target = format!("time to loss {:.3}", self.target_loss);
        line(["strategy", "test accuracy", "simulated time", &target, "waiting", "bytes sent"])?;
        for outcome in &self.rows {
            line([
                &outcome.strategy.to_string(),
                &format!("{:.1}%", 100.0 * outcome.test_accuracy),
                &format!("{:.3} s", outcome.seconds),
                &outcome
                    .seconds_to_target
                    .map_or_else(|| "never".into(), |seconds| format!("{seconds:.3} s")),
                &format!("{:.0}%", 100.0 * outcome.waiting_share),
                &format!("{:.2} MB", outcome.bytes_sent as f64 / 1e6),
            ])?;
        }
        Ok(())
    }
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.write_assumptions(f)?;
        writeln!(f)?;
        self.write_table(f)?;
        for strategy in Strategy::ALL {
            write!(
                f,
                "\n{:<10} {}",
                format!("{strategy}:"),
                strategy.describe(&self.job.settings)
            )?;
        }
        Ok(())
    }
}
