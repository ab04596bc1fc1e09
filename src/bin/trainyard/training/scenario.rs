//! The simulated cluster: its flags, its defaults and its description.

use std::collections::HashSet;
use std::time::Duration;

use trainyard::{Cluster, Error, Noise, Recovery, Result, Sim};

use super::job::{Job, Simulation};
use super::network::NetworkArgs;
use crate::units;

pub const DEFAULT_WORKERS: usize = 8;
pub const MAX_WORKERS: usize = 100_000;

const STRAGGLER: Straggler = Straggler::Slow { rank: 3, slowdown: 2.0 };
const NOISE: Spread = Spread::LogNormal(0.3);
const RESTART_DELAY: Duration = Duration::from_secs(1);

/// What the simulator assumes of the machines and their network.
#[derive(clap::Args)]
#[command(next_help_heading = "Simulated cluster")]
pub struct Scenario {
    #[command(flatten)]
    pub network: NetworkArgs,
    /// A worker (from 0) and how many times slower it is, or `none`; may be repeated [default: 3:2]
    #[arg(long, value_name = "RANK:FACTOR", value_parser = straggler, value_delimiter = ',')]
    straggler: Vec<Straggler>,
    /// How step times vary: a log-normal sigma, `exponential` or `none` [default: 0.3]
    #[arg(long, value_name = "SIGMA", value_parser = spread)]
    noise: Option<Spread>,
    /// The mean time between crashes in the whole cluster, such as 10m [default: no crashes]
    #[arg(long, value_name = "TIME", value_parser = crash_gap, allow_hyphen_values = true)]
    crash_every: Option<Duration>,
    /// How long a crashed worker is down [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = units::time, allow_hyphen_values = true)]
    #[arg(requires = "crash_every")]
    restart_delay: Option<Duration>,
    /// What follows a crash [default: restart]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    recovery: Option<AfterCrash>,
    /// The time that one worker alone needs for a whole batch; N workers need 1/N of it each
    /// [default: 50us a row]
    #[arg(long, value_name = "TIME", value_parser = units::time, allow_hyphen_values = true)]
    step_time: Option<Duration>,
    /// Count traffic as if the model had this size, such as 1.3GB [default: its real size]
    #[arg(long, value_name = "SIZE", value_parser = units::size, allow_hyphen_values = true)]
    model_size: Option<f64>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum AfterCrash {
    /// The whole job starts again from the last checkpoint, as under mpirun or torchrun
    #[default]
    Restart,
    /// That worker alone redoes its steps since the last checkpoint
    Replay,
}

#[derive(Clone, Copy)]
pub enum Straggler {
    None,
    Slow { rank: usize, slowdown: f64 },
}

#[derive(Clone, Copy)]
pub enum Spread {
    None,
    LogNormal(f64),
    Exponential,
}

impl Scenario {
    /// The first of these flags that the user gave.
    pub fn first_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--straggler", !self.straggler.is_empty()),
            ("--noise", self.noise.is_some()),
            ("--crash-every", self.crash_every.is_some()),
            ("--recovery", self.recovery.is_some()),
            ("--step-time", self.step_time.is_some()),
            ("--model-size", self.model_size.is_some()),
        ];
        let own = flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag));
        self.network.first_flag().or(own)
    }

    pub fn has_crashes(&self) -> bool {
        self.crash_every.is_some()
    }

    pub fn simulation(&self) -> Simulation {
        let slowdowns = slow_ones(&self.straggler).collect();
        Simulation {
            step_time: self.step_time,
            is_scaled: self.model_size.is_some(),
            has_crashes: self.has_crashes(),
            slowdowns,
        }
    }

    /// Refuses stragglers that are named twice, or that the largest cluster does not have.
    pub fn check(&self, most_workers: usize) -> Result<()> {
        let mut named = HashSet::new();
        for (rank, _) in slow_ones(&self.straggler) {
            if rank >= most_workers {
                return Err(Error::other(format!(
                    "--straggler names worker {rank}, but the workers are numbered 0 to {}",
                    most_workers - 1
                )));
            } else if !named.insert(rank) {
                return Err(Error::other(format!("--straggler names worker {rank} twice")));
            }
        }
        Ok(())
    }

    pub fn cluster(&self, workers: usize, job: &Job) -> Result<Cluster<Sim>> {
        let mut cluster = Cluster::simulated(workers)
            .seed(job.settings.seed)
            // A run that diverges is reported by its loss, beside the runs that do not.
            .check_finite(false)
            .network(self.network.network(workers)?)
            .restart_delay(self.restart_delay.unwrap_or(RESTART_DELAY))
            .payload_scale(self.model_size.map_or(1.0, |size| size / job.model_bytes()));
        for (rank, slowdown) in self.stragglers(workers) {
            cluster = cluster.straggler(rank, slowdown);
        }
        if let Some(gap) = self.crash_every {
            cluster =
                cluster.random_crashes(gap).recovery(match self.recovery.unwrap_or_default() {
                    AfterCrash::Replay => Recovery::Replay,
                    AfterCrash::Restart => Recovery::Restart,
                });
        }
        Ok(match self.noise.unwrap_or(NOISE) {
            Spread::None => cluster,
            Spread::LogNormal(sigma) => cluster.noise(Noise::log_normal(sigma)),
            Spread::Exponential => cluster.noise(Noise::exponential()),
        })
    }

    /// The assumptions for clusters of these sizes, which are in rising order, a line each.
    pub fn describe(&self, workers: &[usize], job: &Job) -> Vec<String> {
        let sizes: Vec<_> = workers.iter().map(usize::to_string).collect();
        let plural = if workers == [1] { "" } else { "s" };
        let mut lines = vec![format!("{} simulated worker{plural}", sizes.join(", "))];
        for (rank, slowdown) in self.stragglers(workers[workers.len() - 1]) {
            let elsewhere = match (rank < workers[0], self.straggler.is_empty()) {
                (true, _) => "",
                (false, true) => " (in smaller clusters the last worker, unless it is alone)",
                (false, false) => " (in the clusters that have it)",
            };
            lines.push(format!("worker {rank} is {slowdown} times slower{elsewhere}"));
        }
        let noise = match self.noise.unwrap_or(NOISE) {
            Spread::None => String::new(),
            Spread::LogNormal(sigma) => format!(", varying at random (log-normal, sigma {sigma})"),
            Spread::Exponential => ", varying at random (exponential)".into(),
        };
        lines.push(format!("a whole batch is {:?} of one worker's time{noise}", job.step_time));
        lines.extend(self.network.describe());
        lines.extend(
            self.model_size.map(|size| {
                format!("traffic counts as if the model had {}", units::show_bytes(size))
            }),
        );
        lines.extend(self.crash_every.map(|gap| {
            let delay = self.restart_delay.unwrap_or(RESTART_DELAY);
            let follows = match self.recovery.unwrap_or_default() {
                AfterCrash::Replay => format!(
                    "the worker is down for {delay:?} and replays alone (--recovery replay)"
                ),
                AfterCrash::Restart => {
                    format!("the whole job is down for {delay:?} and restarts (--recovery restart)")
                }
            };
            format!("a crash every {gap:?} on average, after which {follows}")
        }));
        if self.recovery.is_some() && !self.has_crashes() {
            lines.push("no crashes, so --recovery makes no difference; see --crash-every".into());
        }
        lines
    }

    fn stragglers(&self, workers: usize) -> Vec<(usize, f64)> {
        if self.straggler.is_empty() && workers > 1 {
            return slow_ones(&[STRAGGLER]).map(|(rank, by)| (rank.min(workers - 1), by)).collect();
        }
        slow_ones(&self.straggler).filter(|&(rank, _)| rank < workers).collect()
    }
}

pub fn slow_ones(stragglers: &[Straggler]) -> impl Iterator<Item = (usize, f64)> {
    stragglers.iter().filter_map(|straggler| match *straggler {
        Straggler::None => None,
        Straggler::Slow { rank, slowdown } => Some((rank, slowdown)),
    })
}

pub fn straggler(text: &str) -> Result<Straggler, String> {
    const HELP: &str = "write a worker's number and its slowdown, such as 3:2.5, or `none`";
    if text.eq_ignore_ascii_case("none") {
        return Ok(Straggler::None);
    }
    let (rank, slowdown) = text.split_once(':').ok_or(HELP)?;
    Ok(Straggler::Slow {
        rank: rank.trim().parse().map_err(|_| HELP)?,
        slowdown: units::number(slowdown.trim_end_matches('x'), 0.001, 1e6)?,
    })
}

pub fn spread(text: &str) -> Result<Spread, String> {
    match text.to_lowercase().as_str() {
        "none" => Ok(Spread::None),
        "exponential" => Ok(Spread::Exponential),
        _ => match units::number(text, 0.0, 5.0) {
            Ok(0.0) => Ok(Spread::None),
            Ok(sigma) => Ok(Spread::LogNormal(sigma)),
            Err(why) => Err(format!("{why}, `exponential` or `none`")),
        },
    }
}

pub fn crash_gap(text: &str) -> Result<Duration, String> {
    let gap = Some(units::time(text)?).filter(|&gap| gap >= Duration::from_millis(1));
    gap.ok_or_else(|| "it must be at least 1ms; leave the flag out for no crashes".into())
}
