//! A network as a JSON file that people can edit. `docs/network-files.md` describes the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::description::{Interior, Mistake, Network, Uplinks, check_at_least, require};
use super::link::Link;
use super::measured::Measured;
use super::nodes::{Nodes, Tuning};
use crate::error::{Error, ErrorKind, Result};
use crate::noise::{Distribution, Noise};

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a network")]
struct StoredNetwork {
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    flat: Option<StoredLink>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<StoredNodes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sites: Option<StoredSites>,
    #[serde(skip_serializing_if = "Option::is_none")]
    jitter: Option<Distribution>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object that describes the nodes")]
struct StoredNodes {
    workers_per_node: usize,
    inside: StoredLink,
    between: StoredLink,
    #[serde(default)]
    tuning: Tuning,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    measured: Vec<Measured>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object that describes the sites")]
struct StoredSites {
    workers_per_site: usize,
    uplink: StoredLink,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object that describes a link")]
struct StoredLink {
    latency_us: f64,
    /// `null` stands for no limit, since JSON has no infinity. Naming the function keeps serde from
    /// taking a missing field for `null`.
    #[serde(deserialize_with = "Option::deserialize")]
    bytes_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ports: Option<usize>,
}

impl Network {
    /// Reads a file that [`save`](Self::save) or `trainyard calibrate` wrote, or a person.
    ///
    /// # Errors
    /// `Io` if it cannot be read, and `Limit` if it has over 16 MiB. `InvalidInput` for a mistake
    /// in it, with the field and the line.
    pub fn load(file: impl AsRef<Path>) -> Result<Self> {
        let path = file.as_ref();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| io_error(path, "read", cause))?;
        let blame = |kind, why| Error::new(kind, format!("the network {}: {why}", path.display()));
        if bytes.len() as u64 > MAX_BYTES {
            let why = format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20);
            return Err(blame(ErrorKind::Limit, why));
        }
        let text = str::from_utf8(&bytes).map_err(|_| "it is not UTF-8 text".to_owned());
        text.and_then(|text| parse(text.trim_start_matches('\u{feff}')))
            .map_err(|why| blame(ErrorKind::InvalidInput, why))
    }

    /// Writes a versioned JSON file that people can read and edit.
    ///
    /// # Errors
    /// `InvalidInput` for a network that a run would refuse, and `Io` if the file cannot be written.
    pub fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        self.check()?;
        let text = serde_json::to_string_pretty(&StoredNetwork::of(self)).map_err(Error::other)?;
        fs::write(&file, text + "\n").map_err(|cause| io_error(file.as_ref(), "written", cause))
    }
}

fn io_error(path: &Path, done: &str, cause: io::Error) -> Error {
    let message = format!("the network {} cannot be {done}: {cause}", path.display());
    Error::new(ErrorKind::Io, message).caused_by(cause)
}

fn parse(text: &str) -> Result<Network, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let locate = |Mistake { field, why }| format!("line {}: {field} {why}", line_of(text, &field));
    // A later version may have fields that this one does not know, so the version comes first.
    if let Ok(Versioned { version }) = serde_json::from_str(text) {
        let why = format!("is {version}, but this release of trainyard reads version {VERSION}");
        require(version == VERSION, "version", why).map_err(locate)?;
    }
    let mut json = serde_json::Deserializer::from_str(text);
    let stored: StoredNetwork = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        match error.path().to_string().trim_end_matches(['.', '?']) {
            "" => error.inner().to_string(),
            field => format!("{field}: {}", error.inner()),
        }
    })?;
    json.end().map_err(|error| error.to_string())?;
    let mut network = stored.into_network().map_err(locate)?;
    network.find_mistake().map_err(locate)?;
    // They are sorted only now, since a mistake is named by its table's place in the file.
    if let Interior::Nodes(nodes) = &mut network.site {
        nodes.measured.sort_by_key(Measured::key);
    }
    Ok(network)
}

/// The line on which the value of `field` begins, or else that of the nearest value round it.
fn line_of(text: &str, field: &str) -> usize {
    let mut value = text;
    for step in field.split(['.', '[']) {
        let inner = match step.strip_suffix(']').and_then(|index| index.parse::<usize>().ok()) {
            Some(index) => {
                serde_json::from_str::<Vec<&RawValue>>(value).map(|items| items.get(index).copied())
            }
            None => serde_json::from_str::<BTreeMap<String, &RawValue>>(value)
                .map(|fields| fields.get(step).copied()),
        };
        let Ok(Some(inner)) = inner else { break };
        value = inner.get();
    }
    // A raw value is a slice of the text.
    let offset = value.as_ptr().addr() - text.as_ptr().addr();
    1 + text[..offset].matches('\n').count()
}

impl StoredNetwork {
    fn of(network: &Network) -> Self {
        let (flat, nodes) = match network.site.clone() {
            Interior::Flat(link) => (Some(StoredLink::without_ports(&link)), None),
            Interior::Nodes(Nodes { workers_per_node, inside, between, tuning, measured }) => {
                let inside = StoredLink::without_ports(&inside);
                let between = StoredLink::of(&between);
                (None, Some(StoredNodes { workers_per_node, inside, between, tuning, measured }))
            }
        };
        let sites = network.uplinks.first().map(|uplinks| StoredSites {
            workers_per_site: uplinks.workers_per_site,
            uplink: StoredLink::of(&uplinks.link),
        });
        let jitter = network.jitter.as_ref().map(|noise| noise.0);
        StoredNetwork { version: VERSION, flat, nodes, sites, jitter }
    }

    fn into_network(self) -> Result<Network, Mistake> {
        let site = match (self.flat, self.nodes) {
            (Some(link), None) => Interior::Flat(link.into_own_link("flat")?),
            (None, Some(StoredNodes { workers_per_node, inside, between, tuning, measured })) => {
                let inside = inside.into_own_link("nodes.inside")?;
                let between = between.into_link("nodes.between")?;
                Interior::Nodes(Nodes { workers_per_node, inside, between, tuning, measured })
            }
            _ => {
                let why = "or nodes must be given, and not both".to_owned();
                return Err(Mistake { field: "flat".to_owned(), why });
            }
        };
        let mut uplinks = Vec::new();
        if let Some(StoredSites { workers_per_site, uplink }) = self.sites {
            uplinks.push(Uplinks { workers_per_site, link: uplink.into_link("sites.uplink")? });
        }
        Ok(Network { site, uplinks, jitter: self.jitter.map(Noise) })
    }
}

impl StoredLink {
    fn of(link: &Link) -> Self {
        StoredLink { ports: Some(link.ports), ..Self::without_ports(link) }
    }

    fn without_ports(link: &Link) -> Self {
        let bytes_per_second = Some(link.bytes_per_second).filter(|rate| rate.is_finite());
        StoredLink { latency_us: link.nanos() / 1e3, bytes_per_second, ports: None }
    }

    fn into_link(self, field: &str) -> Result<Link, Mistake> {
        check_at_least(&format!("{field}.latency_us"), self.latency_us, 0.0)?;
        let latency = Duration::from_nanos((self.latency_us * 1e3).round() as u64);
        let link = Link::new(latency, self.bytes_per_second.unwrap_or(f64::INFINITY));
        Ok(link.ports(self.ports.unwrap_or(1)))
    }

    /// This is for a link of which every worker has its own.
    fn into_own_link(self, field: &str) -> Result<Link, Mistake> {
        let why = "has no meaning here, where every worker has a link of its own";
        require(self.ports.is_none_or(|ports| ports == 1), &format!("{field}.ports"), why)?;
        self.into_link(field)
    }
}
