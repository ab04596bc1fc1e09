//! The tests to copy for a trainer of your own, on a model small enough to train many times.

use std::io::Write;
use std::sync::LazyLock;

use anyhow::Result;
use clap::Parser;
use trainyard::{Cluster, Engine, Run};

use crate::model::Model;
use crate::text::Text;
use crate::train::{OUTER_MOMENTUM, OUTER_RATE, Settings, train};
use crate::{Args, plain};

const SENTENCE: &str = "the quick brown fox jumps over the lazy dög.\n";
static TEXT: LazyLock<Text> = LazyLock::new(|| Text::new(&SENTENCE.repeat(20)));

fn settings(flags: &str) -> Settings {
    let small = "example text --width 16 --layers 1 --heads 2 --context 6 --batch 7";
    Args::parse_from(small.split(' ').chain(flags.split(' '))).settings
}

fn run(cluster: &Cluster<impl Engine>, flags: &str) -> trainyard::Result<Run<Vec<f32>>> {
    cluster.run(async |w| Ok(train(w, &TEXT, settings(flags)).await?))
}

fn weights(cluster: &Cluster<impl Engine>, flags: &str) -> Result<Vec<f32>> {
    Ok(run(cluster, flags)?.into_outputs().remove(0))
}

fn first_weights() -> Result<Vec<f32>> {
    plain::train(&TEXT, settings("--steps 0"))
}

/// Sums in another order round differently, so the error is held to a part of what training changed.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let distance = |other: &[f32]| -> f32 {
        assert_eq!(other.len(), expected.len());
        other.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
    };
    let error = distance(found) / distance(&first_weights().unwrap());
    assert!(error < 1e-3, "the relative error is {error}");
}

#[test]
fn any_number_of_workers_equals_candles_own_loop() -> Result<()> {
    let expected = plain::train(&TEXT, settings("--steps 8"))?;
    for method in ["data-parallel", "sharded"] {
        for workers in [1, 3] {
            let flags = format!("--steps 8 --round 3 --method {method}");
            assert_close(&weights(&Cluster::simulated(workers), &flags)?, &expected);
        }
    }
    Ok(())
}

#[test]
fn a_round_of_diloco_on_one_worker_is_candles_move_times_the_outer_rate() -> Result<()> {
    let inner = plain::train(&TEXT, settings("--steps 4"))?;
    let outer = |(old, new): (f32, f32)| old + OUTER_RATE * (1.0 + OUTER_MOMENTUM) * (new - old);
    let expected = Vec::from_iter(first_weights()?.into_iter().zip(inner).map(outer));
    assert_close(&weights(&Cluster::simulated(1), "--steps 4 --method diloco")?, &expected);
    Ok(())
}

#[test]
fn every_method_learns_with_the_same_bits_on_threads_and_8_bits_send_less() -> Result<()> {
    for method in ["data-parallel", "sharded", "diloco"] {
        let mut sent = Vec::new();
        for bits in ["", " --eight-bit"] {
            let flags = format!("--steps 60 --round 10 --rate 0.01 --method {method}{bits}");
            let simulated = run(&Cluster::simulated(3), &flags)?;
            assert_eq!(run(&Cluster::threads(3), &flags)?.outputs(), simulated.outputs());
            // Guessing among the characters has a loss of over 3.
            assert!(simulated.series("loss")?[5].value < 1.5, "{flags}");
            sent.push(simulated.workers()[0].bytes_sent);
        }
        assert!(sent[1] < sent[0] / 2, "{method} sends {sent:?}");
    }
    Ok(())
}

#[test]
fn a_crash_anywhere_changes_no_bit() -> Result<()> {
    let cluster = Cluster::simulated(2);
    for method in ["data-parallel", "sharded --eight-bit", "diloco"] {
        let settings = settings(&format!("--steps 4 --round 2 --method {method}"));
        cluster.crash_everywhere(async |w| Ok(train(w, &TEXT, settings).await?))?;
    }
    Ok(())
}

#[test]
fn a_job_resumes_on_another_number_of_workers() -> Result<()> {
    let expected = plain::train(&TEXT, settings("--steps 9"))?;
    for method in ["data-parallel", "sharded", "diloco"] {
        let dir = tempfile::tempdir()?;
        let cluster =
            |workers| Cluster::threads(workers).checkpoint_dir(dir.path()).allow_resize(true);
        let flags = |steps| format!("--steps {steps} --round 3 --method {method}");
        run(&cluster(3), &flags(3))?;
        run(&cluster(2), &flags(6))?;
        let last = run(&cluster(5), &flags(9))?;
        assert_eq!(Vec::from_iter(last.series("loss")?.iter().map(|point| point.step)), [9]);
        // DiLoCo's result depends on the number of workers.
        if method != "diloco" {
            assert_close(&last.outputs()[0], &expected);
        }
    }
    Ok(())
}

#[test]
fn the_checkpoint_of_another_job_is_refused() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let cluster = Cluster::simulated(2).checkpoint_dir(dir.path());
    run(&cluster, "--steps 1")?;
    let error = run(&cluster, "--steps 2 --method sharded").unwrap_err().to_string();
    assert!(error.contains("DataParallel") && error.contains("Sharded"), "{error}");
    Ok(())
}

/// `flatten_all` would copy any other a third time.
#[test]
fn every_variable_has_a_contiguous_gradient() -> Result<()> {
    let size = settings("--steps 1").size;
    let model = Model::new(size, TEXT.alphabet.len())?;
    let store = model.loss(&TEXT.batch(&[0, 1], size.context)?)?.backward()?;
    for (name, var) in &model.vars {
        assert!(store.get(var).is_some_and(|gradient| gradient.is_contiguous()), "{name}");
    }
    Ok(())
}

#[test]
fn a_text_is_the_same_however_it_was_saved() -> Result<()> {
    let read = |bytes: &[u8]| -> Result<_> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        let text = Text::read(file.path())?;
        Ok((text.batch(&[0], 2 * SENTENCE.chars().count())?[0].to_vec2::<u32>()?, text.alphabet))
    };
    let plain = SENTENCE.repeat(3);
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(plain.as_bytes())?;
    for bytes in [windows.into_bytes(), wide, packed.finish()?] {
        assert_eq!(read(&bytes)?, read(plain.as_bytes())?);
    }
    assert!(format!("{:#}", read(b"d\xf6g").unwrap_err()).contains("not UTF-8"));
    assert!(Text::new("").sampler(6, 7, 0).unwrap_err().to_string().contains("0 characters"));
    Ok(())
}
