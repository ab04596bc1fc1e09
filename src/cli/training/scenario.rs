//! The simulated cluster: its flags, its defaults and its description.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use itertools::Itertools;
use trainyard::{Cluster, Noise, Recovery, Sim};

use super::network::NetworkArgs;
use crate::cli::units;

pub const DEFAULT_WORKERS: usize = 8;
pub const MAX_WORKERS: usize = 100_000;

/// The rank and the slowdown of the straggler that a cluster has by default.
const STRAGGLER: (usize, f64) = (3, 2.0);

/// What the simulator assumes of the machines and their network.
#[derive(Args)]
#[command(next_help_heading = "Simulated cluster")]
pub struct Scenario {
    #[command(flatten)]
    pub network: NetworkArgs,
    /// A worker (from 0) and how many times slower it is, or `none`; may be repeated [default: 3:2]
    #[arg(long, value_name = "RANK:FACTOR", value_parser = straggler, value_delimiter = ',')]
    pub straggler: Vec<Straggler>,
    /// How step times vary: a log-normal sigma, `exponential` or `none`
    #[arg(long, value_name = "SIGMA", value_parser = variation, default_value = "0.3")]
    noise: Variation,
    /// The mean time between crashes in the whole cluster, such as 10m [default: no crashes]
    #[arg(long, value_name = "TIME", value_parser = crash_gap, allow_hyphen_values = true)]
    crash_every: Option<Duration>,
    /// How long a crashed worker is down
    #[arg(long, value_name = "TIME", value_parser = units::time, allow_hyphen_values = true)]
    #[arg(requires = "crash_every", default_value = "1s")]
    restart_delay: Duration,
    /// What follows a crash [default: restart]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    recovery: Option<AfterCrash>,
    /// The time that one worker alone needs for a whole batch; N workers need 1/N of it each
    /// [default: 50us a row]
    #[arg(long, value_name = "TIME", value_parser = units::time, allow_hyphen_values = true)]
    pub step_time: Option<Duration>,
    /// Count traffic as if the model had this size, such as 1.3GB [default: its real size]
    #[arg(long, value_name = "SIZE", value_parser = units::size, allow_hyphen_values = true)]
    pub model_size: Option<f64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum AfterCrash {
    /// The whole job starts again from the last checkpoint, as under mpirun or torchrun
    Restart,
    /// That worker alone redoes its steps since the last checkpoint
    Replay,
}

/// A rank and its slowdown, or nothing for `--straggler none`.
pub type Straggler = Option<(usize, f64)>;

/// How times vary, with the name of the distribution, or nothing for `--noise none`.
pub type Variation = Option<(Noise, String)>;

impl Scenario {
    /// The first of these flags that the command line has.
    pub fn first_flag(command_line: &ArgMatches) -> Option<String> {
        let (_, given) = command_line.subcommand()?;
        let own = Self::augment_args(clap::Command::default());
        let mut ids = own.get_arguments().map(|flag| flag.get_id().as_str());
        let id = ids.find(|id| given.value_source(id) == Some(ValueSource::CommandLine))?;
        Some(id.replace('_', "-"))
    }

    pub fn has_crashes(&self) -> bool {
        self.crash_every.is_some()
    }

    /// The rank of the quickest of the first `workers`, as far as the flags say. The lowest wins a tie.
    pub fn quickest_worker(&self, workers: usize) -> usize {
        let mut slowdowns = vec![1.0; workers];
        for (rank, slowdown) in slow_ones(&self.straggler, workers) {
            slowdowns[rank] = slowdown;
        }
        slowdowns.into_iter().position_min_by(f64::total_cmp).unwrap_or(0)
    }

    /// The cluster for a model that really has `model_bytes`.
    pub fn cluster(&self, workers: usize, model_bytes: f64) -> Result<Cluster<Sim>> {
        let mut cluster = Cluster::simulated(workers)
            // A run that diverges is reported by its loss, beside the runs that do not.
            .check_finite(false)
            .network(self.network.network(workers, "--workers")?)
            .restart_delay(self.restart_delay)
            .payload_scale(self.model_size.map_or(1.0, |size| size / model_bytes));
        for (rank, slowdown) in self.stragglers(workers) {
            cluster = cluster.straggler(rank, slowdown);
        }
        if let Some(gap) = self.crash_every {
            let recovery = if self.replays() { Recovery::Replay } else { Recovery::Restart };
            cluster = cluster.random_crashes(gap).recovery(recovery);
        }
        if let Some((noise, _)) = &self.noise {
            cluster = cluster.noise(noise.clone());
        }
        Ok(cluster)
    }

    /// The assumptions for clusters of these sizes, which are in rising order, a line each.
    pub fn describe(&self, workers: &[usize], step_time: Duration) -> Vec<String> {
        let plural = if workers == [1] { "" } else { "s" };
        let mut lines = vec![format!("{} simulated worker{plural}", workers.iter().join(", "))];
        for (rank, slowdown) in self.stragglers(workers[workers.len() - 1]) {
            let elsewhere = match (rank < workers[0], self.straggler.is_empty()) {
                (true, _) => "",
                (false, true) => " (in smaller clusters the last worker, unless it is alone)",
                (false, false) => " (in the clusters that have it)",
            };
            lines.push(format!("worker {rank} is {slowdown} times slower{elsewhere}"));
        }
        let noise = self.noise.as_ref().map(|(_, name)| format!(", varying at random ({name})"));
        let noise = noise.unwrap_or_default();
        lines.push(format!("a whole batch is {step_time:?} of one worker's time{noise}"));
        lines.extend(self.network.describe());
        if let Some(size) = self.model_size {
            lines.push(format!("traffic counts as if the model had {}", units::show_bytes(size)));
        }
        if let Some(gap) = self.crash_every {
            let (who, what) = match self.replays() {
                true => ("the worker", "replays alone (--recovery replay)"),
                false => ("the whole job", "restarts (--recovery restart)"),
            };
            let follows = format!("{who} is down for {:?} and {what}", self.restart_delay);
            lines.push(format!("a crash every {gap:?} on average, after which {follows}"));
        } else if self.recovery.is_some() {
            lines.push("no crashes, so --recovery makes no difference; see --crash-every".into());
        }
        lines
    }

    fn replays(&self) -> bool {
        matches!(self.recovery, Some(AfterCrash::Replay))
    }

    fn stragglers(&self, workers: usize) -> Vec<(usize, f64)> {
        if self.straggler.is_empty() && workers > 1 {
            return vec![(STRAGGLER.0.min(workers - 1), STRAGGLER.1)];
        }
        slow_ones(&self.straggler, workers)
    }
}

/// The ranks and slowdowns of the stragglers that a cluster of this size has.
pub fn slow_ones(stragglers: &[Straggler], size: usize) -> Vec<(usize, f64)> {
    stragglers.iter().flatten().copied().filter(|&(rank, _)| rank < size).collect()
}

/// Refuses stragglers that are named twice, or that the largest cluster does not have. `noun` is
/// what a rank is called.
pub fn check_stragglers(stragglers: &[Straggler], largest: usize, noun: &str) -> Result<()> {
    let ranks = || stragglers.iter().flatten().map(|&(rank, _)| rank);
    if let Some(rank) = ranks().find(|&rank| rank >= largest) {
        bail!("--straggler names {noun} {rank}, but the {noun}s are numbered 0 to {}", largest - 1);
    } else if let Some(rank) = ranks().duplicates().next() {
        bail!("--straggler names {noun} {rank} twice");
    }
    Ok(())
}

pub fn straggler(text: &str) -> Result<Straggler, String> {
    const HELP: &str = "write a worker's number and its slowdown, such as 3:2.5, or `none`";
    if text.eq_ignore_ascii_case("none") {
        return Ok(None);
    }
    let (rank, slowdown) = text.split_once(':').ok_or(HELP)?;
    let rank: u32 = rank.trim().parse().map_err(|_| HELP)?;
    Ok(Some((rank as usize, units::number(slowdown.trim_end_matches('x'), 0.001, 1e6)?)))
}

pub fn variation(text: &str) -> Result<Variation, String> {
    match (text.to_lowercase().as_str(), units::number(text, 0.0, 5.0)) {
        ("none", _) | (_, Ok(0.0)) => Ok(None),
        ("exponential", _) => Ok(Some((Noise::exponential(), "exponential".into()))),
        (_, Ok(sigma)) => {
            Ok(Some((Noise::log_normal(sigma), format!("log-normal, sigma {sigma}"))))
        }
        (_, Err(why)) => Err(format!("{why}, `exponential` or `none`")),
    }
}

pub fn crash_gap(text: &str) -> Result<Duration, String> {
    let gap = Some(units::time(text)?).filter(|&gap| gap >= Duration::from_millis(1));
    gap.ok_or_else(|| "it must be at least 1ms; leave the flag out for no crashes".into())
}
