//! How often to checkpoint, when crashes come at random and each restarts the whole job.

use std::time::Duration;

use serde::Serialize;

/// Crashes that come at random, each of which restarts the whole job.
#[derive(Clone, Copy, Debug)]
pub struct Crashes {
    /// The mean time that the job runs before it crashes.
    pub every: Duration,
    /// How long training stops for a checkpoint.
    pub checkpoint: Duration,
    /// How long the job is down after a crash.
    pub restart: Duration,
}

/// The best interval between checkpoints.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Checkpointing {
    /// The interval in steps.
    #[serde(rename = "checkpoint_every_steps")]
    pub steps: u64,
    /// The time that those steps take.
    #[serde(rename = "checkpoint_every_seconds")]
    pub seconds: f64,
    /// The share of all time that goes into steps which are not lost.
    pub kept_share: f64,
}

impl Crashes {
    /// The best interval that is a whole number of steps.
    pub(super) fn best(&self, step_seconds: f64) -> Checkpointing {
        // `kept_share` is greatest where x = 1 - exp(-x - c), with times in units of `every`. The
        // bits of x are found one by one.
        let c = self.checkpoint.as_secs_f64() / self.every.as_secs_f64();
        let mut x = 0.0;
        for bit in 1..=60 {
            let longer = x + 0.5_f64.powi(bit);
            if longer < -(-longer - c).exp_m1() {
                x = longer;
            }
        }
        let fewer = (x * self.every.as_secs_f64() / step_seconds).floor().max(1.0);
        let [fewer, more] = [fewer, fewer + 1.0].map(|steps| {
            let seconds = steps * step_seconds;
            Checkpointing { steps: steps as u64, seconds, kept_share: self.kept_share(seconds) }
        });
        if more.kept_share > fewer.kept_share { more } else { fewer }
    }

    /// After Daly (2006). An interval and its checkpoint meet exp(length / every) - 1 crashes on
    /// average, and each crash stands for `every` of running and one restart.
    fn kept_share(&self, interval: f64) -> f64 {
        let every = self.every.as_secs_f64();
        let crashes = ((interval + self.checkpoint.as_secs_f64()) / every).exp_m1();
        (interval / (crashes * (every + self.restart.as_secs_f64()))).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cluster, Recovery};

    #[test]
    fn the_share_kept_is_that_of_a_simulated_job_and_no_interval_keeps_more() {
        let [every, checkpoint, restart] = [200, 5, 30].map(Duration::from_secs);
        let crashes = Crashes { every, checkpoint, restart };
        let best = crashes.best(2.0);
        for steps in 1..200 {
            assert!(crashes.kept_share(2.0 * f64::from(steps)) <= best.kept_share, "{steps}");
        }

        const INTERVALS: u32 = 5000;
        let cluster = Cluster::simulated(1).recovery(Recovery::Restart);
        let cluster = cluster.random_crashes(Duration::from_secs(200));
        let run = cluster.restart_delay(Duration::from_secs(30)).run(async |w| {
            let done = w.load_checkpoint::<u32, ()>().await?.map_or(0, |(done, ())| done);
            for interval in done..INTERVALS {
                w.spend(Duration::from_secs_f64(best.seconds + 5.0)).await;
                w.checkpoint(&(interval + 1), &()).await?;
            }
            Ok(())
        });
        let kept = f64::from(INTERVALS) * best.seconds / run.unwrap().elapsed().as_secs_f64();
        assert!((kept - best.kept_share).abs() < 0.02, "{kept} and {}", best.kept_share);
    }
}
