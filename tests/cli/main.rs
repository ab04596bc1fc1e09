//! `trainyard compare` and `trainyard train`, run as a user runs them.
#![cfg(feature = "cli")]

mod networks;
mod outputs;
mod plan;
mod plan_frameworks;
mod plan_models;
mod verdict;

use std::fs;
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

const STRATEGIES: [&str; 5] = ["allreduce", "bsp", "ssp", "async", "local"];

#[derive(Debug, Deserialize)]
struct Row {
    strategy: String,
    workers: usize,
    test_accuracy: f64,
    test_log_loss: f64,
    seconds: f64,
    seconds_to_target: f64,
    waiting_share: f64,
    bytes_sent: u64,
    restarts: u64,
}

/// A directory to run the program in, with two small problems that are quick in a debug build:
/// `dense.csv`, whose model has 3 × 2 weights, and `sparse.svm`, whose model has about 5,000 × 2.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let dense = (0..100).map(|i| format!("{},{},{}\n", i % 2 * 4 + i % 7, i % 11, i % 2));
        let sparse = (0..100).map(|i| format!("{} {}:1 {}:1\n", i % 2, 1 + i % 2, 50 * (i + 1)));
        fs::write(folder.0.path().join("dense.csv"), dense.collect::<String>()).unwrap();
        fs::write(folder.0.path().join("sparse.svm"), sparse.collect::<String>()).unwrap();
        folder
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_trainyard"));
        command.args(line.split_whitespace()).env_remove("RUST_LOG").current_dir(self.0.path());
        command
    }

    fn succeed(&self, line: &str) -> Output {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {}", text(&output.stderr));
        output
    }

    fn json<T: DeserializeOwned>(&self, line: &str) -> T {
        serde_json::from_slice(&self.succeed(&format!("{line} --json")).stdout).unwrap()
    }

    fn refuse(&self, line: &str, cause: &str) {
        let output = self.command(line).output().unwrap();
        let message = text(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{line}: {}", output.status);
        assert!(output.stdout.is_empty() && message.contains(cause), "{line}: {message}");
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path().join(file)).unwrap()
    }
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// One run on the digits that many tests read, since that is slow in a debug build.
static DIGITS: LazyLock<[Row; 5]> = LazyLock::new(|| Folder::new().json("compare --steps 240"));

#[test]
fn every_strategy_comes_close_to_a_logistic_regression() {
    assert_eq!(DIGITS.each_ref().map(|row| &row.strategy), STRATEGIES);
    for row in &*DIGITS {
        // On this split, scikit-learn's has an accuracy of 0.964 and a log-loss of 0.117.
        assert!((0.95..=1.0).contains(&row.test_accuracy), "{row:?}");
        assert!((0.05..0.18).contains(&row.test_log_loss), "{row:?}");
        let correct = row.test_accuracy * 359.0;
        assert!((correct - correct.round()).abs() < 1e-9, "not a share of 359 rows: {row:?}");
    }
}

#[test]
fn the_slow_worker_holds_up_every_strategy_but_async() {
    // 240 steps of 16 rows at 50 µs, at half speed; the noise averages out to within a few percent.
    let slow_worker = 240.0 * 16.0 * 50e-6 * 2.0;
    let [allreduce, bsp, ssp, free, local] = &*DIGITS;
    assert!(ssp.seconds < bsp.seconds && local.seconds < allreduce.seconds);
    assert!(free.seconds < 0.75 * slow_worker, "{free:?}");
    for row in [allreduce, bsp, ssp, local] {
        assert!((0.9..1.4).contains(&(row.seconds / slow_worker)), "{row:?}");
        assert!(free.waiting_share < row.waiting_share && row.waiting_share < 1.0, "{row:?}");
        assert!(row.seconds_to_target < row.seconds, "{row:?}");
    }
}

#[test]
fn workers_send_one_model_a_step_or_with_local_one_a_round() {
    let models = 8 * (64 + 1) * 10 * size_of::<f32>() as u64;
    let [allreduce, bsp, ssp, _, local] = DIGITS.each_ref().map(|row| row.bytes_sent);
    assert_eq!([allreduce, bsp, ssp, local], [240, 240, 240, 30].map(|times| times * models));
}

#[test]
fn sparse_data_moves_only_the_rows_that_a_step_touches() {
    let rows: [Row; 5] = Folder::new().json("compare sparse.svm --steps 40 --batch 16 --workers 4");
    let whole_models = 40 * 4 * 5000 * 2 * 4;
    for row in &rows {
        assert_eq!(row.test_accuracy, 1.0, "{row:?}");
        assert!(row.strategy == "local" || row.bytes_sent < whole_models / 100, "{row:?}");
    }
}

#[test]
fn allreduce_and_bsp_train_the_same_model_on_both_engines() {
    let folder = Folder::new();
    for file in ["dense.csv", "sparse.svm"] {
        let loss = |flags: &str| {
            let line = format!("train {file} --steps 30 --batch 16 --workers 3 --strategy {flags}");
            folder.json::<Row>(&line).test_log_loss
        };
        let expected = loss("allreduce");
        for flags in ["bsp", "allreduce --engine sim", "bsp --engine sim"] {
            assert_eq!(loss(flags), expected, "{file} {flags}");
        }
        assert_ne!(loss("ssp --engine sim"), expected, "stale reads should change the model");
    }
}

#[test]
fn the_table_follows_its_assumptions_and_agrees_with_the_json() {
    let folder = Folder::new();
    let line = "compare dense.csv --steps 96 --batch 16 --step-time 8s";
    let output = folder.succeed(line);
    let (assumptions, table) = text(&output.stdout).split_once("\nstrategy ").unwrap();
    for fact in ["8 simulated workers", "worker 3 is 2 times slower", "10 Gbit/s", "96 steps"] {
        assert!(assumptions.contains(fact), "no {fact:?} in:\n{assumptions}");
    }
    let rows: [Row; 5] = folder.json(line);
    for (row, line) in rows.iter().zip(table.lines().skip(1)) {
        let Row { strategy, seconds, seconds_to_target, .. } = row;
        let accuracy = row.test_accuracy * 100.0;
        let expected = format!("{strategy} {accuracy:.1}% {seconds:.3} s {seconds_to_target:.3} s");
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(line.starts_with(&expected), "{line} against {expected}");
    }
    let verdict = table.lines().last().unwrap().split(':').next().unwrap();
    for row in folder.json::<Vec<serde_json::Value>>(line) {
        let is_named = verdict.contains(row["strategy"].as_str().unwrap());
        assert_eq!(row["recommended"], is_named, "{verdict}");
    }
    assert!(verdict.starts_with("Use ") && verdict.ends_with("on 8 workers"), "{verdict}");
}

#[test]
fn a_sweep_takes_the_times_that_the_flags_imply() {
    let rows: [Row; 3] = Folder::new().json(
        "compare dense.csv --strategy allreduce --workers 4,1,2 --steps 10 --batch 16 --noise 0 \
         --step-time 8s --straggler 1:2.5 --latency 100ms --bandwidth 8Gbit --model-size 2GB",
    );
    // A step is the slowest worker's share of 8 s, then the cheapest allreduce of 2 s of payload.
    let steps = [(1, 8.0), (2, 2.5 * 4.0 + 0.1 + 2.0), (4, 2.5 * 2.0 + 4.0 * 0.1 + 1.5 * 2.0)];
    for (row, (workers, step)) in rows.iter().zip(steps) {
        assert!(row.workers == workers && (row.seconds - 10.0 * step).abs() < 1e-3, "{row:?}");
    }
}

#[test]
fn crashes_cost_time_and_leave_the_model_as_it_was() {
    let folder = Folder::new();
    for (file, recovery) in
        [("dense.csv", "replay"), ("sparse.svm", "replay"), ("dense.csv", "restart")]
    {
        let line = format!("compare {file} --steps 60 --batch 16 --workers 4 --step-time 4s");
        let calm: [Row; 5] = folder.json(&line);
        let rough: [Row; 5] = folder.json(&format!(
            "{line} --crash-every 10s --checkpoint-every 16 --recovery {recovery} --repeats 1"
        ));
        for (calm, rough) in calm.iter().zip(&rough) {
            assert!(rough.restarts > 0 && rough.seconds > calm.seconds, "{rough:?}");
            let depends_on_timing = ["ssp", "async"].contains(&&*calm.strategy);
            assert!(depends_on_timing || rough.test_log_loss == calm.test_log_loss, "{rough:?}");
        }
    }
}

#[test]
fn a_long_restart_delay_costs_simulated_time_and_no_more_restarts() {
    let folder = Folder::new();
    let line = "train dense.csv --engine sim --workers 1 --steps 40";
    let run = |delay| -> Row {
        folder.json(&format!("{line} --batch 16 --step-time 1s --crash-every 10s --checkpoint-every 8 --restart-delay {delay}"))
    };
    let short = run("1s");
    let long = run("1d");
    assert!(short.restarts > 0 && long.restarts == short.restarts, "{short:?} {long:?}");
    let longer_down = long.restarts as f64 * 86_399.0;
    assert!((long.seconds - short.seconds - longer_down).abs() < 1e-3, "{short:?} {long:?}");
}

#[test]
fn a_resumed_run_ends_the_same_and_does_only_what_is_left() {
    let folder = Folder::new();
    for strategy in STRATEGIES {
        let line = format!(
            "train dense.csv --steps 32 --batch 16 --workers 3 --checkpoint-every 16 \
             --strategy {strategy} --checkpoint-dir {strategy}"
        );
        let whole: Row = folder.json(&line);
        let again: Row = folder.json(&line);
        assert_eq!((again.test_log_loss, again.bytes_sent), (whole.test_log_loss, 0), "{strategy}");

        // As if the process had died before its second checkpoint.
        let newest = folder.0.path().join(strategy).join("checkpoint-00000002.safetensors");
        fs::remove_file(newest).unwrap();
        let resumed: Row = folder.json(&format!("{line} --engine sim"));
        assert!((1..whole.bytes_sent).contains(&resumed.bytes_sent), "{resumed:?}");
        if !["ssp", "async"].contains(&strategy) {
            assert_eq!(resumed.test_log_loss, whole.test_log_loss, "{strategy}");
        }
    }
}

#[test]
fn a_resumed_run_says_so_and_claims_only_its_own_steps() {
    let folder = Folder::new();
    for strategy in STRATEGIES {
        let line = format!(
            "train dense.csv --steps 40 --batch 16 --workers 3 --checkpoint-every 24 \
             --strategy {strategy} --checkpoint-dir {strategy}"
        );
        let says = |note: &str, verdict: &str| {
            let output = folder.succeed(&format!("{line} --report r.html"));
            let out = text(&output.stdout);
            let notes = text(&output.stderr);
            assert!(notes.contains(note) && notes.lines().count() == 1, "{notes}");
            assert!(out.contains(verdict) && !out.contains("time to loss"), "{out}");
            assert!(folder.read("r.html").contains(verdict));
        };
        // A restart after a simulated crash loads a checkpoint too, and is no resume.
        let fresh =
            folder.succeed(&format!("{line} --engine sim --step-time 1s --crash-every 4s --json"));
        let row: serde_json::Value = serde_json::from_slice(&fresh.stdout).unwrap();
        assert!(row["restarts"] != 0 && row["resumed_steps"] == 0, "{row}");
        assert!(!text(&fresh.stderr).contains("resum"));

        says("40 of 40 steps are done", "Nothing was left to train");
        assert_eq!(folder.json::<serde_json::Value>(&line)["resumed_steps"], 40);
        fs::remove_file(folder.0.path().join(strategy).join("checkpoint-00000002.safetensors"))
            .unwrap();
        says("24 of 40 steps are done", "the other 16 steps took");
    }
}

#[test]
fn the_checkpoints_of_another_job_are_refused() {
    let folder = Folder::new();
    folder.succeed("train dense.csv --steps 8 --checkpoint-dir saved");
    for other in
        ["dense.csv --steps 8 --strategy bsp", "dense.csv --steps 9", "sparse.svm --steps 8"]
    {
        folder.refuse(&format!("train {other} --checkpoint-dir saved"), "another job");
    }
}

#[test]
fn a_job_resumes_on_another_number_of_workers_with_a_note() {
    let folder = Folder::new();
    for strategy in STRATEGIES {
        let line = format!(
            "train dense.csv --steps 32 --batch 16 --checkpoint-every 16 --strategy {strategy} \
             --checkpoint-dir {strategy} --json"
        );
        let whole: Row =
            serde_json::from_slice(&folder.succeed(&format!("{line} --workers 3")).stdout).unwrap();
        fs::remove_file(folder.0.path().join(strategy).join("checkpoint-00000002.safetensors"))
            .unwrap();
        let output = folder.succeed(&format!("{line} --workers 5"));
        assert!(text(&output.stderr).contains("16 of 32 steps are done by 3 workers, on 5 now"));
        let resumed: Row = serde_json::from_slice(&output.stdout).unwrap();
        let is_exact = ["allreduce", "bsp"].contains(&strategy);
        assert!(
            (resumed.test_log_loss - whole.test_log_loss).abs() < if is_exact { 1e-5 } else { 0.1 },
            "{strategy}"
        );
    }
}

#[test]
fn a_crash_restarts_the_whole_job_by_default_and_leaves_the_model_as_it_was() {
    let folder = Folder::new();
    for strategy in ["allreduce", "bsp", "local"] {
        let line = format!(
            "train dense.csv --engine sim --workers 3 --steps 32 --step-time 1s --strategy {strategy}"
        );
        let crashing = format!("{line} --crash-every 4s --checkpoint-every 8");
        let calm: Row = folder.json(&line);
        let restarted: serde_json::Value = folder.json(&crashing);
        let restarts = restarted["restarts"].as_u64().unwrap();
        assert!(
            restarts > 0 && restarts.is_multiple_of(3) && restarted["resumed_steps"] == 0,
            "{restarted}"
        );
        assert_eq!(restarted["test_log_loss"], calm.test_log_loss);
        for (flag, words) in
            [(" --recovery replay", "replays alone"), ("", "the whole job is down")]
        {
            assert!(text(&folder.succeed(&format!("{crashing}{flag}")).stdout).contains(words));
        }
    }
    folder.refuse("train dense.csv --recovery restart", "--engine sim");
}

#[test]
fn a_seed_repeats_its_run_and_logs_come_only_when_asked_for() {
    let folder = Folder::new();
    let line = "compare dense.csv --steps 10 --batch 16";
    let quiet = folder.succeed(line);
    let logged = folder.command(line).env("RUST_LOG", "info").output().unwrap();
    assert_eq!((text(&quiet.stdout), text(&quiet.stderr)), (text(&logged.stdout), ""));
    assert!(text(&logged.stderr).contains("strategy=ssp"), "{}", text(&logged.stderr));
    assert_ne!(folder.succeed(&format!("{line} --seed 1")).stdout, quiet.stdout);
}

#[test]
fn the_report_has_the_verdict_and_the_trace_has_events() {
    let folder = Folder::new();
    let output = folder.succeed(
        "compare dense.csv --steps 96 --batch 16 --workers 2,4 --report r.html --trace t.json",
    );
    let verdict = text(&output.stdout).lines().last().unwrap();
    let page = folder.read("r.html");
    assert!(verdict.starts_with("Use ") && page.contains(verdict), "{verdict}");
    assert!(page.matches("<svg").count() >= 3, "losses, timelines and speed-up are drawn");
    let trace: serde_json::Value = serde_json::from_str(&folder.read("t.json")).unwrap();
    assert!(trace.to_string().contains("spend"));
}

#[test]
fn a_run_that_diverges_suggests_a_lower_rate_and_saves_nothing() {
    let folder = Folder::new();
    for command in [
        "compare --lr 1e4",
        "compare --lr 3e38",
        "train --lr 1e4 --save m",
        "train --lr 3e38 --save m",
    ] {
        folder.refuse(&format!("{command} dense.csv --steps 20 --batch 16"), "a lower rate");
    }
    assert!(!folder.0.path().join("m").exists());
}

#[test]
fn bad_flags_are_refused_with_their_cause() {
    let folder = Folder::new();
    for (line, cause) in [
        ("compare --jsno", "--jsno"),
        ("compare --workers 2,0", "from 1 to 100000"),
        ("compare --latency 25", "no unit"),
        ("compare --latency -1ms", "negative"),
        ("compare --bandwidth 10gb", "bits or bytes"),
        ("compare --straggler 8:2", "numbered 0 to 7"),
        ("compare --straggler 1:2,1:3", "worker 1 twice"),
        ("compare --straggler 3", "3:2.5"),
        ("compare --noise nan", "from 0 to 5"),
        ("compare --crash-every 0s", "at least 1ms"),
        ("compare --steps 0", "--steps"),
        ("compare --batch -1", "--batch"),
        ("compare --lr -1", "above 0"),
        ("compare dense.csv --epochs 1e6 --batch 1", "the limit"),
        ("compare sparse.svm --workers 100000", "lower --workers"),
        ("compare dense.csv --workers 5000 --report r.html", "--report"),
        ("compare --report absent/r.html", "absent"),
        (
            "train dense.csv --engine sim --workers 1 --step-time 1m --crash-every 2s",
            "--checkpoint-every",
        ),
        ("train --workers 2,4", "compare"),
        ("train --latency 1ms", "--engine sim"),
        #[cfg(not(feature = "mpi"))]
        ("train --engine mpi", "--features mpi"),
    ] {
        folder.refuse(line, cause);
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = folder.command("train dense.csv --steps 4");
    let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), ""));
}
