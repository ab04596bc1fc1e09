//! `trainyard train --engine mpi`, in processes that were given different files or flags.

use std::fs;
use std::process::{Command, Output};

use tempfile::TempDir;

/// `a.csv` and `copy.csv` are equal. `turned.csv` has the same rows in another order, `swapped.csv`
/// has the classes exchanged, and `half.csv` has half of the rows.
fn files() -> TempDir {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, rows: Vec<usize>, swap: usize| {
        let line = |row: &usize| format!("{},{},{}\n", row % 8, row % 3, (row % 8 / 4) ^ swap);
        fs::write(folder.path().join(name), rows.iter().map(line).collect::<String>()).unwrap();
    };
    write("a.csv", (0..100).collect(), 0);
    write("copy.csv", (0..100).collect(), 0);
    write("turned.csv", (0..100).rev().collect(), 0);
    write("swapped.csv", (0..100).collect(), 1);
    write("half.csv", (0..50).collect(), 0);
    folder
}

/// Ranks 0 and 1 train on `a.csv`, and rank 2 with `last`.
fn train(folder: &TempDir, last: &str) -> Output {
    let program = env!("CARGO_BIN_EXE_trainyard");
    let train = "train --engine mpi --steps 40 --save model".split(' ');
    let mut mpirun = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/mpirun"));
    mpirun.args(["2", program]).args(train.clone()).arg("a.csv");
    mpirun.args([":", "-n", "1", program]).args(train).args(last.split(' '));
    mpirun.current_dir(folder.path()).output().expect("mpirun starts")
}

#[test]
fn processes_with_different_rows_or_flags_are_refused_and_save_nothing() {
    let folder = files();
    for last in
        ["turned.csv", "swapped.csv", "half.csv", "a.csv --seed 1", "a.csv --strategy local"]
    {
        let output = train(&folder, last);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && !folder.path().join("model").exists(), "{last}");
        assert!(
            message.contains("different data or flags") && message.contains("rank 2 has"),
            "{last}: {message}"
        );
    }
}

#[test]
fn a_file_that_one_process_lacks_is_named() {
    let output = train(&files(), "absent.csv");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains("absent.csv"), "{message}");
}

#[test]
fn equal_files_may_have_different_names() {
    let folder = files();
    let output = train(&folder, "copy.csv");
    assert!(output.status.success() && folder.path().join("model").exists(), "{output:?}");
}

#[test]
fn checkpoints_without_a_directory_are_refused_by_their_flags() {
    let mut mpirun = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/mpirun"));
    mpirun.args(["2", env!("CARGO_BIN_EXE_trainyard")]);
    mpirun.args("train a.csv --engine mpi --checkpoint-every 8".split(' '));
    let folder = files();
    let output = mpirun.current_dir(folder.path()).output().expect("mpirun starts");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{message}");
    assert!(message.contains("--checkpoint-every needs a --checkpoint-dir"), "{message}");
}
