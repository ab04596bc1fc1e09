//! `compare` names a winner only where there is one.

use std::fmt::Write;
use std::fs;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::Value;

use crate::{Folder, Row, text};

const NOISY: &str = "compare noisy.csv --steps 320 --batch 8";

/// Adds `noisy.csv`, whose classes overlap, so that the loss jumps about as it does on real data.
fn noisy_folder() -> Folder {
    let folder = Folder::new();
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut rows = String::new();
    for _ in 0..200 {
        let [x, y, noise] = [(); 3].map(|()| random.next_u32() % 100);
        writeln!(rows, "{x},{y},{}", u8::from(x + y + noise > 150)).unwrap();
    }
    fs::write(folder.0.path().join("noisy.csv"), rows).unwrap();
    folder
}

fn verdict(folder: &Folder, line: &str) -> String {
    text(&folder.succeed(line).stdout).lines().last().unwrap().to_owned()
}

#[test]
fn strategies_that_train_the_same_model_at_the_same_pace_take_the_same_time_to_a_loss() {
    let folder = noisy_folder();
    for seed in 0..8 {
        // One worker does plain gradient descent under every strategy, and this network is free.
        let line = format!("{NOISY} --workers 1 --latency 0 --bandwidth 1PB --seed {seed}");
        let rows: [Row; 5] = folder.json(&line);
        for row in &rows {
            let ratio = row.seconds_to_target / rows[0].seconds_to_target;
            assert!((ratio - 1.0).abs() < 1e-3, "seed {seed}: {rows:?}");
        }
    }
}

#[test]
fn runs_that_differ_by_chance_are_not_told_apart() {
    let folder = noisy_folder();
    for seed in 0..8 {
        let line = format!(
            "{NOISY} --workers 2 --step-time 1s --straggler none --noise none \
             --strategy allreduce,bsp,ssp --seed {seed}"
        );
        let verdict = verdict(&folder, &line);
        assert!(verdict.contains("cannot be told apart"), "seed {seed}: {verdict}");
    }
}

#[test]
fn a_real_lead_is_named_with_every_seed() {
    let folder = noisy_folder();
    for seed in 0..4 {
        let line =
            format!("{NOISY} --workers 2 --straggler 1:20 --strategy bsp,async --seed {seed}");
        let verdict = verdict(&folder, &line);
        assert!(verdict.starts_with("Use async on 2 workers:"), "seed {seed}: {verdict}");
        let rows: [Value; 2] = folder.json(&line);
        assert_eq!(rows.map(|row| row["recommended"].clone()), [false, true]);
    }
}

#[test]
fn more_workers_are_recommended_only_if_they_are_clearly_quicker() {
    let folder = noisy_folder();
    // Batches have 8 rows, so workers beyond the eighth add nothing.
    let line = format!("{NOISY} --workers 1,8,16 --strategy bsp --step-time 1s --straggler none");
    let verdict = verdict(&folder, &line);
    assert!(
        verdict.starts_with("Use bsp on 8 workers:") && verdict.contains("no clear gain"),
        "{verdict}"
    );
}

/// A run has about one crash on one worker, and one in five on eight.
const CRASHING: &str = "compare dense.csv --steps 48 --batch 16 --step-time 100ms --workers 1,8 \
    --strategy allreduce --straggler none --crash-every 4s --checkpoint-every 8 --restart-delay 4s";

#[test]
fn a_margin_that_crashes_have_widened_is_no_reason_to_advise_a_far_slower_cluster() {
    let folder = Folder::new();
    let mut undecided = 0;
    for seed in 0..8 {
        let line = format!("{CRASHING} --seed {seed} --repeats 1");
        let verdict = verdict(&folder, &line);
        let rows: [Value; 2] = folder.json(&line);
        if verdict.starts_with("Undecided between allreduce on 1 worker and allreduce on 8") {
            undecided += 1;
            assert!(rows.iter().all(|row| row["undecided"] == true && row["recommended"] == false));
        } else {
            assert!(verdict.starts_with("Use allreduce on 8 workers"), "seed {seed}: {verdict}");
        }
    }
    assert!(undecided > 0, "one run should not always be enough");
    let verdict = verdict(&folder, &format!("{CRASHING} --repeats 40"));
    assert!(verdict.starts_with("Use allreduce on 8 workers"), "{verdict}");
}

#[test]
fn with_crashes_the_times_are_means_over_seeds() {
    // Six intervals of 0.8 s, with a crash every 4 s and 4 s to restart, take this long on average
    // (Daly, 2006).
    let expected = 6.0 * (4.0 + 4.0) * f64::exp_m1(0.8 / 4.0);
    let folder = Folder::new();
    let line = CRASHING.replace("1,8", "1") + " --noise none";
    let [few]: [Value; 1] = folder.json(&line);
    assert_eq!(few["repeats"], 8);
    let [many]: [Row; 1] = folder.json(&format!("{line} --repeats 200"));
    assert!((many.seconds / expected - 1.0).abs() < 0.1, "{many:?} against {expected}");
}

#[test]
fn the_loss_of_async_is_not_read_late_when_worker_0_is_the_slow_one() {
    let folder = Folder::new();
    // When the loss was recorded for the tenth time, which is about half way through.
    let time = |slow: usize| {
        folder.succeed(&format!(
            "train dense.csv --engine sim --strategy async --workers 4 --steps 160 --batch 16 \
             --noise none --straggler {slow}:1000 --trace t.json"
        ));
        let trace: Value = serde_json::from_str(&folder.read("t.json")).unwrap();
        let events = trace["traceEvents"].as_array().unwrap().iter();
        events.filter(|event| event["ph"] == "C").nth(9).unwrap()["ts"].as_f64().unwrap()
    };
    let first = time(0);
    let last = time(3);
    assert!((0.9..1.1).contains(&(first / last)), "{first} against {last}");
}

#[test]
fn data_with_nothing_to_learn_has_no_winner() {
    let folder = Folder::new();
    // Each value comes with both classes equally often, in the training rows as in the test rows.
    let rows = (0..200).map(|row| format!("{},{}\n", row / 10 % 4, row / 5 % 2));
    fs::write(folder.0.path().join("flat.csv"), rows.collect::<String>()).unwrap();
    let verdict = verdict(&folder, "compare flat.csv --steps 16 --batch 7 --workers 2");
    assert!(verdict.starts_with("No winner"), "{verdict}");
}
