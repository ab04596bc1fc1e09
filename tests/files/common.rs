//! A folder to run the program in, and small data sets.

use std::fs;
use std::io::Write;
use std::process::{Command, Output};

use flate2::{Compression, write::GzEncoder};
use safetensors::SafeTensors;
use serde_json::Value;

pub const MODEL_V1: &[u8] = include_bytes!("../fixtures/model-v1/model.safetensors");

/// A folder in which the program runs.
pub struct Folder(pub tempfile::TempDir);

impl Folder {
    pub fn with(data: impl AsRef<[u8]>) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("data", data);
        folder
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_trainyard"));
        command.args(words.split_whitespace()).current_dir(self.0.path());
        command
    }

    pub fn run(&self, words: &str, status: i32) -> String {
        let Output { status: found, stdout, stderr } = self.command(words).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(found.code(), Some(status), "{words}: {stderr}");
        if status == 0 { stdout } else { stderr }
    }

    pub fn train(&self, flags: &str) -> String {
        self.run(&format!("train data --workers 1 --steps 16 --save model {flags}"), 0)
    }

    /// The classes that the saved model gives these rows, and the notes on them.
    pub fn predict(&self, rows: impl AsRef<[u8]>, flags: &str) -> (Vec<String>, String) {
        self.write("new", rows);
        let output = self.command(&format!("predict model new {flags}")).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{stderr}");
        let class = |line: &str| line.split(',').next().unwrap().to_owned();
        (stdout.lines().skip(1).map(class).collect(), stderr)
    }

    pub fn preprocessing(&self) -> Value {
        serde_json::from_slice(&self.tensor("preprocessing")).unwrap()
    }

    pub fn refusal(&self, flags: &str) -> String {
        self.run(&format!("train data {flags}"), 1)
    }

    pub fn tensor(&self, name: &str) -> Vec<u8> {
        SafeTensors::deserialize(&self.read("model")).unwrap().tensor(name).unwrap().data().to_vec()
    }
}

pub fn weights(data: impl AsRef<[u8]>, flags: &str) -> Vec<u8> {
    let folder = Folder::with(data);
    folder.train(flags);
    folder.tensor("weights")
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

/// Thirty rows in which the large animals are dogs.
pub fn pets() -> String {
    let row = |i: usize| {
        let (size, kind) = if i.is_multiple_of(2) { (i, "cat") } else { (100 + i, "dog") };
        format!("{size}.5,{},{},{kind}\n", i % 7, ["Lima", "Oslo", "Rome"][i % 3])
    };
    format!("size,age,town,kind\n{}", (0..30).map(row).collect::<String>())
}

pub fn sparse(first_index: usize) -> String {
    let row = |i: usize| {
        format!(
            "{} {}:1 {}:0.5\n",
            ["-1", "+1"][i % 2],
            first_index + i % 2,
            first_index + 2 + i % 3
        )
    };
    (0..30).map(row).collect()
}

/// `header`, and a line for each number below `count`.
pub fn table(header: &str, count: usize, row: impl Fn(usize) -> String) -> String {
    (0..count).fold(format!("{header}\n"), |text, i| text + &row(i) + "\n")
}

pub fn each_line(text: &str, change: impl Fn(usize, &str) -> String) -> String {
    text.lines().enumerate().map(|(at, line)| change(at, line) + "\n").collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
