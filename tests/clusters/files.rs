//! `Network::save` and `Network::load`.

use std::fs;
use std::time::Duration;

use trainyard::calibration::Pattern::*;
use trainyard::{ErrorKind, Link, Network, Noise, Result};

use crate::assert_close;
use crate::common::assert_error;
use crate::probe::seconds;

const VERSION_1: &str = include_str!("../fixtures/network-v1/network.json");

fn load(text: impl AsRef<[u8]>) -> Result<Network> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, text)?;
    Network::load(&file)
}

#[test]
fn a_file_of_version_1_keeps_its_meaning() -> Result<()> {
    for text in [VERSION_1.to_owned(), format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))] {
        let network = load(text)?;
        for (pattern, shape, bytes, micros) in [
            (Allgather, (1, 2), 1000.0, 20.0),
            (Allgather, (1, 2), 2000.0, 25.0),
            // Past a table's end, its last time grows as the formula's does.
            (Allgather, (1, 2), 1e9, 30.0 * (3.0 * 6.0 + 10_000.0) / (6.0 + 2.0 * 0.03)),
            (Message, (2, 1), 1000.0, 40.0),
            // The protocol for small messages, inside and between nodes, then that for bulk.
            (ReduceScatter, (1, 2), 1000.0, 5.0 + 1.0 + 2.0 * 0.01),
            (Broadcast, (2, 4), 1000.0, 5.0 + 16.0 + 3.0 * 0.5),
            (Allreduce, (1, 4), 1e9, 3.0 * (5.0 + 6.0) + (1.18 * 1.25 + 0.5) * 10_000.0),
            (Broadcast, (4, 4), 1e9, 3.0 * (5.0 + 16.0) + 25_000.0 + 8e6),
        ] {
            println!("{pattern} of {bytes} on {shape:?}");
            assert_close(seconds(&network, pattern, shape, bytes)?, micros / 1e6);
        }
    }
    Ok(())
}

#[test]
fn what_is_saved_loads_as_it_was() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("network.json");
    let uplink = Link::new(Duration::from_nanos(123_456_789), 1e9 / 7.0).ports(3);
    for network in [
        Network::ideal(),
        Network::ethernet_10g().jitter(Noise::exponential()).sites(3, uplink),
        Network::dgx_a100().jitter(Noise::log_normal(0.1)),
        Network::dgx_h100(),
        load(VERSION_1)?,
    ] {
        network.save(&file)?;
        assert_eq!(format!("{:?}", Network::load(&file)?), format!("{network:?}"));
    }
    let saved = fs::read(&file)?;
    assert_error(
        Network::new(Duration::ZERO, 0.0).save(&file),
        ErrorKind::InvalidInput,
        &["above 0"],
    );
    assert_eq!(fs::read(&file)?, saved);
    assert_error(Network::ideal().save(folder.path()), ErrorKind::Io, &["cannot be written"]);
    assert_error(
        Network::load(folder.path().join("none")),
        ErrorKind::Io,
        &["none", "cannot be read"],
    );
    Ok(())
}

#[test]
fn a_mistake_is_named_by_its_field_and_its_line() {
    for (right, wrong, field, line) in [
        ("\"version\": 1", "\"version\": 2, \"racks\": 3", "version is 2", 2),
        ("\"workers_per_node\": 4", "\"workers_per_node\": -4", "nodes.workers_per_node", 4),
        ("\"latency_us\": 1,", "\"latency_us\": -1,", "nodes.inside.latency_us", 5),
        ("1e11", "\"100GB\"", "nodes.inside.bytes_per_second", 5),
        ("1e11", "1e11, \"ports\": 2", "nodes.inside.ports", 5),
        (", \"bytes_per_second\": 1e9", "", "missing field `bytes_per_second`", 6),
        ("1e9", "0", "nodes.between.bytes_per_second", 6),
        ("\"ports\": 2", "\"port\": 2", "nodes.between.port", 6),
        ("\"nccl\"", "\"gloo\"", "nodes.tuning.library", 8),
        ("0.5", "0,5", "nodes.tuning", 10),
        (
            "\"small_slowdown_inside\": 2",
            "\"small_slowdown_inside\": 0",
            "small_slowdown_inside",
            11,
        ),
        ("\"nodes\": 2", "\"nodes\": 3", "nodes.measured[0].pattern", 16),
        ("\"nodes\": 2", "\"nodes\": 1", "nodes.measured[0].nodes", 16),
        ("{ \"1000\": 40 }", "{}", "nodes.measured[0].us_by_bytes", 16),
        ("\"3000\": 30", "\"3000\": -30", "nodes.measured[1].us_by_bytes.3000", 17),
        ("\"workers_per_site\": 8", "\"workers_per_site\": 6", "sites.workers_per_site", 21),
        ("\"sigma\": 0", "\"sigma\": -1", "jitter", 24),
    ] {
        assert_eq!(VERSION_1.matches(right).count(), 1, "{right}");
        let result = load(VERSION_1.replace(right, wrong));
        assert_error(result, ErrorKind::InvalidInput, &[field, &format!("line {line}")]);
    }
    assert_error(load("{\"version\": 1}"), ErrorKind::InvalidInput, &["flat or nodes"]);
    assert_error(load(b"\xff\xfe{\0"), ErrorKind::InvalidInput, &["UTF-8"]);
    assert_error(load(vec![b' '; 17 << 20]), ErrorKind::Limit, &["16 MiB"]);
    for end in 0..VERSION_1.trim_end().len() {
        assert_eq!(load(&VERSION_1[..end]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
