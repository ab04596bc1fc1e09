//! A network as a JSON file that people can edit. `docs/network-files.md` describes the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, from_str, value::RawValue};

use super::description::{Interior, Mistake, Network, Uplinks};
use super::link::Wire;
use super::nodes::{Measured, Nodes};
use crate::error::{Error, ErrorKind, Result};
use crate::noise::{Distribution, Noise};

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a network")]
struct StoredNetwork {
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    flat: Option<Wire>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<Nodes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sites: Option<Uplinks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    jitter: Option<Distribution>,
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
        let (flat, nodes) = match self.site.clone() {
            Interior::Flat(link) => (Some(link), None),
            Interior::Nodes(nodes) => (None, Some(nodes)),
        };
        let sites = self.uplinks.first().copied();
        let jitter = self.jitter.as_ref().map(|noise| noise.0);
        let stored = StoredNetwork { version: VERSION, flat, nodes, sites, jitter };
        let text = serde_json::to_string_pretty(&stored).map_err(Error::other)?;
        fs::write(&file, text + "\n").map_err(|cause| io_error(file.as_ref(), "written", cause))
    }
}

fn io_error(path: &Path, done: &str, cause: io::Error) -> Error {
    let message = format!("the network {} cannot be {done}: {cause}", path.display());
    Error::new(ErrorKind::Io, message).caused_by(cause)
}

fn parse(text: &str) -> Result<Network, String> {
    let locate = |field: &str, why: &str| format!("line {}: {field} {why}", line_of(text, field));
    // A later version may have fields that this one does not know, so the version comes first.
    let version = from_str::<Value>(text).ok().and_then(|any| any["version"].as_u64());
    if let Some(version) = version.filter(|&version| version != VERSION) {
        let why = format!("is {version}, but this release of trainyard reads version {VERSION}");
        return Err(locate("version", &why));
    }
    let mut json = serde_json::Deserializer::from_str(text);
    let stored: StoredNetwork = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        match error.path().to_string().trim_end_matches(['.', '?']) {
            "" => error.inner().to_string(),
            field => format!("{field}: {}", error.inner()),
        }
    })?;
    json.end().map_err(|error| error.to_string())?;
    let site = match (stored.flat, stored.nodes) {
        (Some(link), None) => Interior::Flat(link),
        (None, Some(nodes)) => Interior::Nodes(nodes),
        _ => return Err(locate("flat", "or nodes must be given, and not both")),
    };
    let uplinks = Vec::from_iter(stored.sites);
    let mut network = Network { site, uplinks, jitter: stored.jitter.map(Noise) };
    network.find_mistake().map_err(|Mistake { field, why }| locate(&field, &why))?;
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
            Some(index) => from_str::<Vec<&RawValue>>(value).map(|items| items.get(index).copied()),
            None => from_str::<BTreeMap<String, _>>(value).map(|fields| fields.get(step).copied()),
        };
        let Ok(Some(inner)) = inner else { break };
        value = inner.get();
    }
    // A raw value is a slice of the text.
    let offset = value.as_ptr().addr() - text.as_ptr().addr();
    1 + text[..offset].matches('\n').count()
}
