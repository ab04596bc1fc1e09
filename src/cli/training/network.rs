//! The simulated network: its flags, its defaults and its description.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use trainyard::{Link, Network};

use crate::cli::units;

const LATENCY: Duration = Duration::from_micros(25);
const BYTES_PER_SECOND: f64 = 1.25e9;
const MAX_SITES: usize = 100_000;

#[derive(clap::Args)]
#[command(next_help_heading = "Simulated cluster")]
pub struct NetworkArgs {
    /// The time that a message takes, whatever its size [default: 25us]
    #[arg(long, value_name = "TIME", value_parser = units::time, allow_hyphen_values = true)]
    latency: Option<Duration>,
    /// Each machine's link, in bits or bytes a second, such as 1.25GB [default: 10Gbit]
    #[arg(long, value_name = "RATE", value_parser = units::bandwidth, allow_hyphen_values = true)]
    bandwidth: Option<f64>,
    /// dgx-a100, dgx-h100, dgx-b200, gb200-nvl72, or a file such as `trainyard calibrate` writes
    /// [default: a flat network]
    #[arg(long, value_name = "NAME|FILE", conflicts_with_all = ["latency", "bandwidth"])]
    network: Option<PathBuf>,
    /// Divide the workers among this many sites, each with one uplink
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = units::count::<MAX_SITES>)]
    pub sites: usize,
    /// Each site's uplink, which its workers share
    #[arg(long, value_name = "RATE", value_parser = units::bandwidth, allow_hyphen_values = true)]
    #[arg(requires = "sites", default_value = "1Gbit")]
    site_bandwidth: f64,
    /// The latency between two sites
    #[arg(long, value_name = "TIME", value_parser = units::time, allow_hyphen_values = true)]
    #[arg(requires = "sites", default_value = "25ms")]
    site_latency: Duration,
    /// The network of the first site that was asked for. A pipe can be read only once.
    #[arg(skip)]
    site: std::sync::OnceLock<Network>,
}

impl NetworkArgs {
    /// The file that the network is read from, if there is one.
    pub fn file(&self) -> Option<&PathBuf> {
        self.network.as_ref().filter(|name| preset(name, 1).is_none())
    }

    /// Takes this preset, unless the user has described a network.
    pub fn default_to(&mut self, preset: &str) {
        if self.latency.is_none() && self.bandwidth.is_none() {
            self.network.get_or_insert_with(|| preset.into());
        }
    }

    /// The network for a cluster of this size, which the user gave by `flag`.
    pub fn network(&self, workers: usize, flag: &str) -> Result<Network> {
        let Self { sites, site_latency, site_bandwidth, .. } = *self;
        let site = self.site(workers.div_ceil(sites))?;
        if sites == 1 {
            return Ok(site);
        }
        let node = site.workers_per_node().unwrap_or(1);
        let workers_per_site = workers.div_ceil(sites).next_multiple_of(node);
        if workers.div_ceil(workers_per_site) != sites {
            let nodes = if node > 1 { format!(" of whole nodes of {node}") } else { String::new() };
            let workers = units::show_count(workers, "worker");
            let unit = sites.saturating_mul(node);
            bail!("{workers} cannot fill {sites} sites{nodes}; make {flag} a multiple of {unit}");
        }
        Ok(site.sites(workers_per_site, Link::new(site_latency, site_bandwidth)))
    }

    /// The assumptions, a line each.
    pub fn describe(&self) -> Vec<String> {
        let gbit = |bytes_per_second: f64| bytes_per_second * 8.0 / 1e9;
        let (latency, rate) = self.flat();
        let mut lines = vec![match &self.network {
            None => format!("{} Gbit/s links, {latency:?} latency", gbit(rate)),
            Some(name) => match self.site.get().and_then(Network::workers_per_node) {
                Some(size) => format!("the network {}, in nodes of {size}", name.display()),
                None => format!("the network {}", name.display()),
            },
        }];
        if let Self { sites: sites @ 2.., site_latency, site_bandwidth, .. } = *self {
            let rate = gbit(site_bandwidth);
            lines.push(format!("{sites} sites with {rate} Gbit/s uplinks, {site_latency:?} apart"));
        }
        lines
    }

    /// The network of one site with so many workers.
    fn site(&self, workers: usize) -> Result<Network> {
        if let Some(site) = self.site.get().filter(|_| self.file().is_some()) {
            return Ok(site.clone());
        }
        let site = match self.network.as_deref().map(|name| (name, preset(name, workers))) {
            None => Network::new(self.flat().0, self.flat().1),
            Some((_, Some(preset))) => preset,
            Some((file, None)) if file.exists() => Network::load(file)?,
            Some((name, None)) => bail!(
                "--network is {}, which is neither dgx-a100, dgx-h100, dgx-b200, gb200-nvl72 nor a file",
                name.display()
            ),
        };
        self.site.get_or_init(|| site.clone());
        Ok(site)
    }

    fn flat(&self) -> (Duration, f64) {
        (self.latency.unwrap_or(LATENCY), self.bandwidth.unwrap_or(BYTES_PER_SECOND))
    }
}

fn preset(name: &Path, workers: usize) -> Option<Network> {
    Network::named(name.to_str()?, workers)
}
