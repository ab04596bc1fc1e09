//! Users' files, through the `trainyard` program: reading data, saving models and predicting.
#![cfg(feature = "cli")]

use std::fs;
use std::io::Write;
use std::process::{Command, Output, Stdio};

use flate2::{Compression, write::GzEncoder};
use safetensors::SafeTensors;
use serde_json::{Value, json};

const MODEL_V1: &[u8] = include_bytes!("fixtures/model-v1/model.safetensors");

/// A folder in which the program runs.
struct Desk(tempfile::TempDir);

impl Desk {
    fn with(data: impl AsRef<[u8]>) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.write("data", data);
        desk
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_trainyard"));
        command.args(words.split_whitespace()).current_dir(self.0.path());
        command
    }

    fn run(&self, words: &str, status: i32) -> String {
        let Output { status: found, stdout, stderr } = self.command(words).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(found.code(), Some(status), "{words}: {stderr}");
        if status == 0 { stdout } else { stderr }
    }

    fn train(&self, flags: &str) -> String {
        self.run(&format!("train data --workers 1 --steps 16 --save model {flags}"), 0)
    }

    fn refusal(&self, flags: &str) -> String {
        self.run(&format!("train data {flags}"), 1)
    }

    fn tensor(&self, name: &str) -> Vec<u8> {
        SafeTensors::deserialize(&self.read("model")).unwrap().tensor(name).unwrap().data().to_vec()
    }
}

fn weights(data: impl AsRef<[u8]>, flags: &str) -> Vec<u8> {
    let desk = Desk::with(data);
    desk.train(flags);
    desk.tensor("weights")
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

/// Thirty rows in which the large animals are dogs.
fn pets() -> String {
    let row = |i: usize| {
        let (size, kind) = if i.is_multiple_of(2) { (i, "cat") } else { (100 + i, "dog") };
        format!("{size}.5,{},{},{kind}\n", i % 7, ["Lima", "Oslo", "Rome"][i % 3])
    };
    format!("size,age,town,kind\n{}", (0..30).map(row).collect::<String>())
}

fn sparse(first_index: usize) -> String {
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

fn each_line(text: &str, change: impl Fn(usize, &str) -> String) -> String {
    text.lines().enumerate().map(|(at, line)| change(at, line) + "\n").collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_table_as_people_save_it_trains_the_same_weights_as_a_clean_one() {
    let clean = pets();
    let expected = weights(&clean, "");
    let numbered = |corner: &str| {
        each_line(
            &clean,
            |at, line| if at == 0 { format!("{corner}{line}") } else { format!("{at},{line}") },
        )
    };
    for (form, text) in [
        ("semicolons", clean.replace(',', ";").replace('.', ",")),
        ("tabs", clean.replace(',', "\t")),
        ("aligned", clean.replace(',', "   ")),
        ("Windows", format!("\u{feff}{}", clean.replace('\n', "\r\n"))),
        ("carriage returns", clean.replace('\n', "\r")),
        (
            "padded quotes",
            each_line(&clean, |_, line| format!("\"{}\"", line.replace(',', "\", \""))),
        ),
        ("commas in quotes", clean.replace("Oslo", " \"Oslo, Norway\"")),
        ("empty rows", clean.replace("dog\n", "dog\n\n,,,\n")),
        ("titles", format!("Pets, by size\nExported,2024,,\n\n{clean}")),
        ("no-break spaces", clean.replace("Oslo", "Oslo S").replacen(" S", "\u{a0}S", 1)),
        ("no header", clean.replace("size,age,town,kind\n", "")),
        ("trailing commas", clean.replace('\n', ",\n")),
        (
            "Markdown",
            each_line(&clean, |at, line| {
                let rule = if at == 0 { "\n|---:|---:|:---|:---|" } else { "" };
                format!("| {} |{rule}", line.replace(',', " | "))
            }),
        ),
        ("write.csv", numbered("\"\",")),
        ("write.table", numbered("")),
    ] {
        assert!(weights(text, "") == expected, "{form}");
    }
    assert!(weights(gzip(clean.as_bytes()), "--label KIND") == expected);
    let utf16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(weights(utf16, "--label 4") == expected);
}

#[test]
fn libsvm_with_comments_query_ids_or_indices_from_0_trains_the_same_weights() {
    let expected = weights(sparse(1), "");
    let noisy = each_line(&sparse(1), |_, line| line.replacen(' ', ".0\tqid:7 ", 1) + " # seen");
    for text in [format!("# made today\n\n{noisy}"), sparse(0), sparse(4_000_000_000)] {
        assert!(weights(&text, "") == expected, "{text}");
    }
}

#[test]
fn a_number_that_stands_for_a_missing_one_counts_as_missing() {
    let marked = weights(pets().replace(",6,", ",-99,"), "--missing -99");
    assert!(marked == weights(pets().replace(",6,", ",,"), ""));
    let marked = weights(sparse(1).replace("3:0.5", "3:-99"), "--missing -99");
    assert!(marked == weights(sparse(1).replace("3:0.5", ""), ""));
}

#[test]
fn columns_can_be_listed_with_commas_unless_a_name_has_one() {
    let expected = weights(pets(), "--ignore age --ignore town");
    assert!(weights(pets(), "--ignore age,3") == expected);
    let desk = Desk::with(pets().replace("size", "\"age,town\""));
    assert_says(&desk.train("--ignore age,town"), &["--ignore: \"age,town\"\n"]);
}

#[test]
fn preprocessing_comes_from_the_training_rows_and_all_that_is_left_out_is_reported() {
    let desk =
        Desk::with("Title\nx,town,id,y\n1,a,1,p\n5,b,2,q\nNA,?,3,p\n,a,4,q\n99,c,5,p\n7,a,6,\n");
    assert_says(
        &desk.train("--ignore ID"),
        &[
            "4 to train on, 1 to test on",
            "lines above the table, left out: 1 (first on line 1: \"Title\")",
            "--ignore: \"id\"",
            "training mean: 2 (first on line 5",
            "training never saw, given no category: 1 (first on line 7: \"c\")",
            "rows without a label, left out: 1 (first on line 8)",
        ],
    );
    let saved: Value = serde_json::from_slice(&desk.tensor("preprocessing")).unwrap();
    let table = &saved["features"]["table"];
    assert_eq!(table["numeric"], json!([{"position": 0, "mean": 3.0, "deviation": 2.0}]));
    assert_eq!(table["text"], json!([{"position": 1, "categories": ["a", "b"]}]));
}

#[test]
fn an_ambiguous_file_is_refused_with_its_line_and_a_flag_that_settles_it() {
    let typo = pets().replace("\n4.5,", "\n\n4.S,").replace('\n', "\r\n");
    let grouped = pets().replace(',', ";").replace(".5", ",500").replace("\n0,", "\n1,");
    for (text, line, flag) in [
        (typo.clone(), "line 7: column \"size\"", "--text size"),
        (typo, "\"4.S\"", "--missing 4.S"),
        (grouped, "line 2: \"1,500\"", "--decimal comma"),
        (pets().replace("size,age,town", "2023,2024,2025"), "line 1:", "--header yes"),
        (pets().replacen("dog", "Dog", 1), "line 3:", "--spelling loose"),
        (pets().replacen("Rome", "\"Rome", 2), "line 4: a quote", "--quotes no"),
        (pets() + "1,2,Oslo,\"cat\n\n1,2,Oslo,cat\n", "line 32: a quote", "--quotes no"),
    ] {
        let desk = Desk::with(text);
        let name = flag.split(' ').next().unwrap();
        assert_says(&desk.refusal(""), &[line, name]);
        desk.train(flag);
    }
}

#[test]
fn a_broken_file_is_refused_with_its_cause() {
    let ids: String = (0..50).map(|i| format!("{},id{i}\n", i % 3)).collect();
    let packed = gzip(pets().as_bytes());
    for (bytes, cause) in [
        (Vec::new(), "no rows"),
        (pets().replace("4.5,4,", "4.5,").into(), "line 6: the table has 4 columns"),
        (pets().replace("dog", "cat").into(), "only one value"),
        (ids.into(), "50 different values in 50 rows"),
        ((sparse(1) + "1 1099511627776:1\n").into(), "line 31: the index"),
        ((sparse(1) + "1 2:1 1:1 2:3\n").into(), "line 31: the index 2 appears twice"),
        ((sparse(1) + "1 2:inf\n").into(), "line 31: \"2:inf\""),
        ([pets().as_bytes(), b"1,1,Malm\xf6,cat\n"].concat(), "line 32: this is not UTF-8"),
        (packed[..packed.len() - 20].to_vec(), "damaged or cut short"),
        (b"PK\x03\x04\x14\0".into(), "a zip archive or a workbook"),
        ("{\"size\": 1, \"kind\": 0}\n{\"size\": 2, \"kind\": 1}\n".repeat(9).into(), "JSON"),
        // 10 GiB of one line.
        (gzip(&[b'7'; 1 << 20]).repeat(10 << 10), "longer than the limit"),
    ] {
        assert_says(&Desk::with(bytes).refusal(""), &[cause]);
    }
}

#[test]
fn a_test_class_that_training_never_saw_is_shown_in_both_spellings() {
    let desk = Desk::with(pets());
    desk.write("test", pets().replace("dog", "dog."));
    assert_says(&desk.refusal("--test test"), &["test: line 3", "\"dog.\"", "\"dog\""]);
    assert_says(&desk.train("--test test --spelling loose"), &["30 to train on, 30 to test on"]);
}

#[test]
fn predict_matches_columns_by_name_and_keeps_formulas_as_text() {
    let desk = Desk::with(pets().replace("dog", "=1+1"));
    desk.train("");
    desk.write("new", "TOWN;note;Age;Size\nOslo;x;3;120,5\nParis;y;NA;2\n");
    let printed = desk.run("predict model new", 0);
    let classes: Vec<_> = printed.lines().map(|line| line.split(',').next().unwrap()).collect();
    assert_eq!(classes, ["prediction", "'=1+1", "cat"]);

    desk.run("predict model new --output out", 0);
    desk.write("new", "town,age\nOslo,3\n");
    assert_says(&desk.run("predict model new --output out", 1), &["lacks", "\"size\""]);
    assert_eq!(desk.read("out"), printed.as_bytes());
    assert_eq!(fs::read_dir(desk.0.path()).unwrap().count(), 4);
}

#[test]
fn an_output_never_replaces_an_input_or_another_output() {
    let desk = Desk::with(pets());
    desk.write("model", MODEL_V1);
    for words in [
        "train data --save ./data",
        "train data --test model --report model",
        "compare data --report same --trace same",
        "predict model data --output data",
    ] {
        assert_says(&desk.run(words, 1), &["also uses it"]);
    }
    assert!(desk.read("data") == pets().as_bytes() && desk.read("model") == MODEL_V1);
    assert_eq!(fs::read_dir(desk.0.path()).unwrap().count(), 2);
}

#[test]
fn a_run_that_cannot_finish_leaves_the_old_trace() {
    let desk = Desk::with(pets());
    desk.write("trace", "old");
    let message = desk.refusal("--engine sim --workers 1 --batch 1 --step-time 365d --trace trace");
    assert_says(&message, &["allreduce on 1 worker cannot finish", "--step-time"]);
    assert_eq!(desk.read("trace"), b"old");
    assert_eq!(fs::read_dir(desk.0.path()).unwrap().count(), 2);
}

#[test]
fn a_version_1_model_gives_the_probabilities_of_its_formula() {
    let desk = Desk::with("size,age,town\n60,2,Oslo\n");
    desk.write("model", MODEL_V1);
    let saved: Value = serde_json::from_slice(&desk.tensor("preprocessing")).unwrap();
    let scaled = |column: usize, x: f64| {
        let column = &saved["features"]["table"]["numeric"][column];
        (x - column["mean"].as_f64().unwrap()) / column["deviation"].as_f64().unwrap()
    };
    let inputs = [scaled(0, 60.0), scaled(1, 2.0), 0.0, 1.0, 0.0, 1.0];
    let weights: Vec<f32> =
        desk.tensor("weights").as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let lead: f64 = weights.chunks(2).zip(inputs).map(|(w, x)| f64::from(w[1] - w[0]) * x).sum();
    let printed = desk.run("predict model data", 0);
    let (class, probability) = printed.lines().nth(1).unwrap().split_once(',').unwrap();
    assert_eq!(class, if lead > 0.0 { "dog" } else { "cat" });
    assert!((probability.parse::<f64>().unwrap() - 1.0 / (1.0 + (-lead.abs()).exp())).abs() < 1e-5);
}

#[test]
fn a_damaged_foreign_or_newer_model_is_refused() {
    let changed = |word: &[u8], offset: usize| {
        let mut bytes = MODEL_V1.to_vec();
        bytes[MODEL_V1.windows(word.len()).position(|found| found == word).unwrap() + offset] += 1;
        bytes
    };
    let desk = Desk::with(pets());
    for (bytes, cause) in [
        (MODEL_V1[..MODEL_V1.len() - 1].to_vec(), "damaged"),
        (changed(b"Oslo", 0), "checksum"),
        (changed(b"version\\\":1", 10), "format version 2"),
        (changed(b"trainyard-model", 0), "not one that `train --save` wrote"),
        (pets().into(), "not a safetensors file"),
    ] {
        desk.write("model", bytes);
        assert_says(&desk.run("predict model data", 1), &[cause]);
    }
}

#[cfg(unix)]
#[test]
fn predict_reads_a_pipe_and_ends_quietly_when_its_reader_has_gone() {
    let desk = Desk::with("");
    desk.write("model", MODEL_V1);
    let mut command = desk.command("predict model /dev/stdin");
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
    let desk = Desk::with(pets());
    desk.write("model", MODEL_V1);
    let expected = desk.run("predict model data", 0).into_bytes();
    let [link, pipe] = ["link", "pipe"].map(|name| desk.0.path().join(name));
    std::os::unix::fs::symlink("real", &link).unwrap();
    desk.run("predict model data --output link", 0);
    assert!(link.is_symlink() && desk.read("real") == expected);

    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn(move || fs::read(pipe).unwrap());
    desk.run("predict model data --output pipe", 0);
    assert!(!desk.0.path().join("pipe").is_file());
    assert_eq!(reader.join().unwrap(), expected);
}
