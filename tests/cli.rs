//! The `trainyard` program, run as a user runs it.
#![cfg(feature = "cli")]

use std::process::{Command, Output};
use std::sync::LazyLock;

use serde::Deserialize;

const STRATEGIES: [&str; 5] = ["allreduce", "bsp", "ssp", "async", "local"];

#[derive(Debug, Deserialize)]
struct Row {
    strategy: String,
    test_accuracy: f64,
    test_log_loss: f64,
    seconds: f64,
    seconds_to_target: f64,
    waiting_share: f64,
    bytes_sent: u64,
}

fn trainyard(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_trainyard"));
    command.args(arguments).env_remove("RUST_LOG");
    command
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, text(&output.stderr));
    output
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// One run that many tests read, since training is slow in a debug build.
static JSON: LazyLock<Output> = LazyLock::new(|| succeed(&mut trainyard(&["compare", "--json"])));

fn rows() -> [Row; 5] {
    serde_json::from_slice(&JSON.stdout).unwrap()
}

#[test]
fn every_strategy_comes_close_to_a_logistic_regression() {
    assert_eq!(rows().map(|row| row.strategy), STRATEGIES);
    for row in rows() {
        // On this split, scikit-learn's has an accuracy of 0.964 and a log-loss of 0.117.
        assert!((0.95..=1.0).contains(&row.test_accuracy), "{row:?}");
        assert!((0.05..0.16).contains(&row.test_log_loss), "{row:?}");
        let correct = row.test_accuracy * 359.0;
        assert!(
            (correct - correct.round()).abs() < 1e-9,
            "not a share of the 359 test rows: {row:?}"
        );
    }
}

#[test]
fn allreduce_and_bsp_train_the_same_model() {
    let [allreduce, bsp, ssp, ..] = rows();
    assert_eq!(allreduce.test_log_loss, bsp.test_log_loss);
    assert_ne!(ssp.test_log_loss, bsp.test_log_loss, "stale reads should change the model");
}

#[test]
fn the_slow_worker_holds_up_every_strategy_but_async() {
    // 240 steps of 16 rows at 50 µs, at half speed; the noise averages out to within a few percent.
    let slow_worker = 240.0 * 16.0 * 50e-6 * 2.0;
    let [allreduce, bsp, ssp, free, local] = rows();
    assert!(ssp.seconds < bsp.seconds && local.seconds < allreduce.seconds);
    assert!(free.seconds < 0.75 * slow_worker, "{free:?}");
    for row in [allreduce, bsp, ssp, local] {
        assert!((0.9..1.4).contains(&(row.seconds / slow_worker)), "{row:?}");
        assert!(free.waiting_share < row.waiting_share && row.waiting_share < 1.0, "{row:?}");
        assert!(
            free.seconds_to_target < row.seconds_to_target && row.seconds_to_target < row.seconds,
            "{row:?}"
        );
    }
}

#[test]
fn workers_send_one_model_a_step_or_with_local_one_a_round() {
    let models = 8 * (64 + 1) * 10 * size_of::<f32>() as u64;
    let [allreduce, bsp, ssp, _, local] = rows().map(|row| row.bytes_sent);
    assert_eq!(
        [allreduce, bsp, ssp, local],
        [240 * models, 240 * models, 240 * models, 30 * models]
    );
}

#[test]
fn the_table_follows_its_assumptions_and_agrees_with_the_json() {
    let output = succeed(&mut trainyard(&["compare"]));
    let (assumptions, table) = text(&output.stdout).split_once("\nstrategy ").unwrap();
    for fact in [
        "8 simulated workers",
        "worker 3 is 2 times slower",
        "10 Gbit/s",
        "1438 training rows",
        "Alpaydin",
    ] {
        assert!(assumptions.contains(fact), "no {fact:?} in:\n{assumptions}");
    }
    let mut lines = table.lines().skip(1);
    for row in rows() {
        let expected = format!(
            "{} {:.1}% {:.3} s {:.3} s {:.0}% {:.2} MB",
            row.strategy,
            row.test_accuracy * 100.0,
            row.seconds,
            row.seconds_to_target,
            row.waiting_share * 100.0,
            row.bytes_sent as f64 / 1e6
        );
        assert_eq!(
            lines.next().unwrap().split_whitespace().collect::<Vec<_>>().join(" "),
            expected
        );
    }
}

#[test]
fn a_second_run_prints_the_same_and_logs_to_standard_error_only_when_asked() {
    let logged = succeed(trainyard(&["compare", "--json"]).env("RUST_LOG", "info"));
    assert_eq!(text(&logged.stdout), text(&JSON.stdout));
    assert_eq!(text(&JSON.stderr), "");
    for strategy in STRATEGIES {
        assert!(
            text(&logged.stderr).contains(&format!("strategy={strategy}")),
            "{}",
            text(&logged.stderr)
        );
    }
}

#[test]
fn an_unknown_flag_is_refused_by_name() {
    let output = trainyard(&["compare", "--jsno"]).output().unwrap();
    assert_eq!((output.status.code(), text(&output.stdout)), (Some(2), ""));
    assert!(text(&output.stderr).contains("--jsno"), "{}", text(&output.stderr));
}
