//! Where output goes, and what it must never replace.

use std::fs;
#[cfg(unix)]
use std::{io::Write, process::Command, process::Stdio};

use crate::common::{Folder, MODEL_V1, assert_says, pets};

#[test]
fn an_output_never_replaces_an_input_or_another_output() {
    let folder = Folder::with(pets());
    folder.write("model", MODEL_V1);
    for words in [
        "train data --save ./data",
        "train data --test model --report model",
        "compare data --report same --trace same",
        "predict model data --output data",
    ] {
        assert_says(&folder.run(words, 1), &["also uses it"]);
    }
    assert!(folder.read("data") == pets().as_bytes() && folder.read("model") == MODEL_V1);
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 2);
}

#[test]
fn a_run_that_cannot_finish_leaves_the_old_trace() {
    let folder = Folder::with(pets());
    folder.write("trace", "old");
    let message =
        folder.refusal("--engine sim --workers 1 --batch 1 --step-time 365d --trace trace");
    assert_says(&message, &["allreduce on 1 worker cannot finish", "--step-time"]);
    assert_eq!(folder.read("trace"), b"old");
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 2);
}

#[cfg(unix)]
#[test]
fn predict_reads_a_pipe_and_ends_quietly_when_its_reader_has_gone() {
    let folder = Folder::with("");
    folder.write("model", MODEL_V1);
    let mut command = folder.command("predict model /dev/stdin");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    child.stdin.take().unwrap().write_all(pets().as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[cfg(unix)]
#[test]
fn output_goes_through_a_link_or_a_named_pipe_without_replacing_it() {
    let folder = Folder::with(pets());
    folder.write("model", MODEL_V1);
    let expected = folder.run("predict model data", 0).into_bytes();
    let [link, pipe] = ["link", "pipe"].map(|name| folder.0.path().join(name));
    std::os::unix::fs::symlink("real", &link).unwrap();
    folder.run("predict model data --output link", 0);
    assert!(link.is_symlink() && folder.read("real") == expected);

    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn(move || fs::read(pipe).unwrap());
    folder.run("predict model data --output pipe", 0);
    assert!(!folder.0.path().join("pipe").is_file());
    assert_eq!(reader.join().unwrap(), expected);
}
