//! `calibration::fit`, on times that come from a network whose figures are known.

use std::time::Duration;

use trainyard::calibration::Pattern::*;
use trainyard::calibration::{Library, Measurement, fit};
use trainyard::{ErrorKind, Network, Result};

use crate::assert_close;
use crate::common::{assert_error, ms};
use crate::probe::seconds;

const SIZES: [u64; 6] = [1 << 10, 1 << 16, 1 << 20, 1 << 23, 1 << 26, 1 << 30];

#[test]
fn a_fit_to_some_shapes_predicts_others() -> Result<()> {
    // Every figure differs from the fit's first guess, and so does the number of ports.
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(
        &file,
        r#"{"version": 1, "nodes": {"workers_per_node": 8,
            "inside": {"latency_us": 2, "bytes_per_second": 9e10},
            "between": {"latency_us": 30, "bytes_per_second": 5e9, "ports": 2},
            "tuning": {"launch_us": 20, "small_slowdown_inside": 2, "small_slowdown_between": 2}}}"#,
    )?;
    let truth = Network::load(&file)?;
    let mut measurements = Vec::new();
    for shape in [(1, 2), (1, 8), (2, 1), (2, 8)] {
        for (pattern, bytes) in SIZES.into_iter().flat_map(|n| [(Allreduce, n), (Allgather, n)]) {
            let time = Duration::from_secs_f64(seconds(&truth, pattern, shape, bytes as f64)?);
            measurements.push(Measurement::new(pattern, shape.0, shape.1, bytes, time));
        }
    }
    let fitted = fit(&measurements, Library::Nccl, 8)?;
    assert_eq!(fitted.assumptions, [""; 0]);
    for (pattern, shape) in [(Allreduce, (1, 4)), (Alltoall, (3, 4)), (Allreduce, (5, 8))] {
        for bytes in [3e3, 3e6, 3e9] {
            let [fitted, truth] =
                [&fitted.network, &truth].map(|net| seconds(net, pattern, shape, bytes));
            let error = (fitted? / truth? - 1.0).abs();
            assert!(error < 0.03, "{pattern} of {bytes} on {shape:?}: {error}");
        }
    }
    Ok(())
}

#[test]
fn a_measured_shape_takes_its_median_times_whatever_the_formulas_say() -> Result<()> {
    let times = [(1000, 90), (1000, 8), (1000, 9), (3000, 2), (5000, 40)];
    let measurements =
        times.map(|(bytes, time)| Measurement::new(Allreduce, 2, 3, bytes, ms(time)));
    let fitted = fit(&measurements, Library::Mpi, 4)?;
    for (bytes, expected) in [(1000.0, 0.009), (3000.0, 0.002), (4500.0, 0.0305)] {
        assert_close(seconds(&fitted.network, Allreduce, (2, 3), bytes)?, expected);
    }
    assert!(fitted.tables[0].errors.iter().any(|&error| error > 0.5), "{:?}", fitted.tables);
    let assumed = fitted.assumptions.join("\n");
    for words in ["Nothing was measured inside", "rate is little more", "one port", "one shape"] {
        assert!(assumed.contains(words), "{assumed}");
    }
    Ok(())
}

#[test]
fn between_two_measured_counts_the_formulas_are_corrected_by_both() -> Result<()> {
    // On 4 nodes, half way between on a logarithmic scale, the geometric mean of 4 and 1 applies.
    let mut network = serde_json::json!({"version": 1});
    let file = tempfile::NamedTempFile::new()?;
    let table = |nodes: u32, times_slower: f64| {
        let micros = times_slower * 1000.0 * f64::from(nodes - 1) / f64::from(nodes);
        serde_json::json!({
            "pattern": "allgather", "nodes": nodes, "workers_per_node": 1, "us_by_bytes": {"1000000": micros},
        })
    };
    let link = serde_json::json!({"latency_us": 0, "bytes_per_second": 1e9});
    network["nodes"] = serde_json::json!({
        "workers_per_node": 2, "inside": link, "between": link, "measured": [table(8, 1.0), table(2, 4.0)],
    });
    std::fs::write(&file, network.to_string())?;
    let network = Network::load(&file)?;
    for (shape, expected) in [((4, 1), 2.0 * 0.75e-3), ((10, 1), 0.9e-3), ((4, 2), 0.875e-3)] {
        assert_close(seconds(&network, Allgather, shape, 1e6)?, expected);
    }
    Ok(())
}

#[test]
fn measurements_that_cannot_be_fitted_are_refused_and_odd_ones_do_no_harm() -> Result<()> {
    let one = |nodes, each, bytes, time| {
        fit(&[Measurement::new(Allreduce, nodes, each, bytes, time)], Library::Nccl, 4)
    };
    assert_error(fit(&[], Library::Nccl, 4), ErrorKind::InvalidInput, &["no measurements"]);
    assert_error(one(1, 1, 8, ms(1)), ErrorKind::InvalidInput, &["from 2 to"]);
    assert_error(one(usize::MAX, 2, 8, ms(1)), ErrorKind::InvalidInput, &["from 2 to"]);
    assert_error(one(1, 5, 8, ms(1)), ErrorKind::InvalidInput, &["nodes of 4"]);
    assert_error(one(1, 2, 8, ms(0)), ErrorKind::InvalidInput, &["no time"]);
    for bytes in [0, 1, u64::MAX] {
        for time in [Duration::from_nanos(1), Duration::MAX] {
            for nodes in [1, 2] {
                assert!(one(nodes, 2, bytes, time)?.tables[0].errors[0].is_finite());
            }
        }
    }
    Ok(())
}
