//! `trainyard calibrate`, and the flags that describe a network.

use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::{Folder, Row, text};

/// Sizes, and the microseconds that each took.
const TIMES: [(u64, f64); 3] = [(1024, 12.5), (1 << 20, 40.25), (1 << 30, 21_000.0)];

/// A run of nccl-tests. A `new` version names its program, has groups, and has a root and a redop
/// in every row.
pub fn nccl(program: &str, (nodes, each): (usize, usize), is_new: bool) -> String {
    let mut out = String::new();
    if is_new {
        writeln!(out, "# Collective test starting: {program}_perf").unwrap();
    }
    out += "# nThread 1 nGpus 1 minBytes 1024 maxBytes 1073741824 step: 1024(factor)\n# Using devices\n";
    let group = if is_new { "Group 0 " } else { "" };
    for rank in 0..nodes * each {
        let host = rank / each;
        let device = rank % each;
        writeln!(
            out,
            "#  Rank {rank} {group}Pid 7 on host{host} device {device} [0x1{device}] GPU"
        )
        .unwrap();
    }
    let others = 1.0 - 1.0 / (nodes * each) as f64;
    let (factor, columns) = match (program, is_new) {
        ("all_reduce", true) => (2.0 * others, "sum -1"),
        ("all_reduce", false) => (2.0 * others, "sum"),
        ("reduce_scatter", _) => (others, "sum"),
        (_, true) => (others, "none -1"),
        (_, false) => (others, ""),
    };
    out += "#  size  count  type  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong\n";
    for (bytes, micros) in TIMES {
        let algbw = bytes as f64 / micros / 1e3;
        let figures = format!("{micros} {algbw:.2} {:.2} 0", factor * algbw);
        writeln!(out, "{bytes:>12} {} float {columns} {figures} {figures}", bytes / 4).unwrap();
    }
    out + "# Avg bus bandwidth : 25.7\n"
}

fn without_comments(output: &str) -> String {
    output.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect()
}

fn osu(test: &str, column: &str) -> String {
    let rows = TIMES.map(|(bytes, micros)| format!("{bytes:<12} {micros:.2}\n")).concat();
    format!("# OSU MPI {test} Test v7.4\n# Datatype: MPI_CHAR.\n# Size  {column}\n{rows}")
}

/// What the network's file should keep of [`TIMES`], if each size stands for so many `parts`.
fn table(pattern: &str, (nodes, each): (usize, usize), parts: u64) -> Value {
    let times = TIMES.map(|(bytes, micros)| ((bytes * parts).to_string(), json!(micros)));
    let times = Value::Object(times.into_iter().collect());
    json!({"pattern": pattern, "nodes": nodes, "workers_per_node": each, "us_by_bytes": times})
}

impl Folder {
    pub fn write(&self, file: &str, contents: &str) {
        fs::write(self.0.path().join(file), contents).unwrap();
    }

    /// The nodes of the network that is fitted to `output`, and what is printed.
    fn calibrate(&self, output: &str, flags: &str) -> (Value, String) {
        self.write("run.txt", output);
        let printed = self.succeed(&format!("calibrate run.txt --output net.json {flags}")).stdout;
        let mut file: Value = serde_json::from_str(&self.read("net.json")).unwrap();
        (file["nodes"].take(), text(&printed).to_owned())
    }
}

#[test]
fn nccl_tests_are_read_through_prefixes_and_log_lines() {
    let folder = Folder::new();
    let runs = [("all_reduce", (1, 4)), ("hypercube", (1, 4)), ("all_gather", (3, 2))];
    let clean = runs.map(|(program, shape)| nccl(program, shape, true)).concat();
    let (nodes, printed) = folder.calibrate(&clean, "");
    let tables = [table("allreduce", (1, 4), 1), table("allgather", (3, 2), 1)];
    assert_eq!((&nodes["measured"], &nodes["workers_per_node"]), (&json!(tables), &json!(4)));
    for words in ["times hypercube", "taken to hold 4 workers", "90th percentile"] {
        assert!(printed.contains(words), "{printed}");
    }
    for prefix in ["0: ", "[1,0]<stdout>:", "2031-05-06T07:08:09Z [pod/launcher] "] {
        let log = "host0:7:7 [0] NCCL INFO Channel 00/02 : 0 1 2 3";
        let noisy: String =
            clean.lines().map(|line| format!("{prefix}{line}\r\n{log}\r\n")).collect();
        assert_eq!(folder.calibrate(&noisy, "").0, nodes, "{prefix}");
    }
    assert_eq!(folder.calibrate(&clean, "--workers-per-node 8").0["workers_per_node"], 8);
    folder
        .refuse("calibrate run.txt --output net.json --workers-per-node 2", "4 workers in a node");
}

#[test]
fn flags_say_what_a_file_does_not() {
    let folder = Folder::new();
    let old = nccl("alltoall", (2, 2), false);
    let tables = json!([table("alltoall", (2, 2), 1)]);
    assert_eq!(folder.calibrate(&old, "--collective alltoall").0["measured"], tables);
    folder
        .refuse("calibrate run.txt --output net.json", "run.txt, line 8: this table does not say");
    let echoed = format!("+ mpirun -n 4 ./build/alltoall_perf -b 1K\n{old}");
    assert_eq!(folder.calibrate(&echoed, "").0["measured"], tables);

    let rows = without_comments(&old);
    let flags = "--collective alltoall --nodes 2 --workers-per-node 2";
    assert_eq!(folder.calibrate(&rows, flags).0["measured"], tables);
    folder.refuse("calibrate run.txt --output net.json --collective alltoall", "give --nodes");
}

#[test]
fn a_collective_or_a_shape_that_the_rows_contradict_is_refused() {
    let folder = Folder::new();
    folder.write("reduce.txt", &nccl("all_reduce", (2, 4), false));
    folder.write("gather.txt", &nccl("all_gather", (2, 4), false));
    folder.write("scatter.txt", &nccl("reduce_scatter", (2, 4), false));
    folder.write("rows.txt", &without_comments(&folder.read("reduce.txt")));
    for (arguments, cause) in [
        ("reduce.txt gather.txt --collective allreduce", "0.875 times its algbw, not 1.750"),
        ("allreduce=gather.txt", "gather.txt, line 12: this table cannot be allreduce"),
        ("scatter.txt --collective allgather", "it has a redop"),
        ("rows.txt --collective allreduce --nodes 4 --workers-per-node 4", "not 1.875"),
        ("algather=gather.txt", "\"algather\" is no label"),
        ("allreduce=reduce.txt gather.txt", "allreduce=gather.txt"),
    ] {
        folder.refuse(&format!("calibrate {arguments} --output net.json"), cause);
    }
    folder.refuse("calibrate allreduce=reduce.txt --output reduce.txt", "also uses it");
}

#[test]
fn each_file_can_be_labelled_and_flags_merge_only_files_that_confirm_them() {
    let folder = Folder::new();
    let measured = |arguments: &str| {
        folder.succeed(&format!("calibrate {arguments} --output net.json"));
        serde_json::from_str::<Value>(&folder.read("net.json")).unwrap()["nodes"]["measured"].take()
    };
    folder.write("reduce.txt", &nccl("all_reduce", (2, 4), false));
    folder.write("again=1.txt", &nccl("all_reduce", (2, 4), false));
    folder.write("gather.txt", &nccl("all_gather", (2, 4), false));
    folder.write("alltoall.txt", &nccl("alltoall", (2, 4), false));
    folder.write("rows.txt", &without_comments(&nccl("all_gather", (3, 4), false)));
    assert_eq!(
        measured(
            "reduce.txt again=1.txt allgather=gather.txt all_gather:3x4=rows.txt --collective allreduce"
        ),
        json!([
            table("allreduce", (2, 4), 1),
            table("allgather", (2, 4), 1),
            table("allgather", (3, 4), 1)
        ])
    );
    // The rows of an allgather and of an alltoall look alike, and OSU's say nothing of the shape.
    folder.write("two.txt", &osu("Allreduce Latency", "Avg Latency(us)"));
    folder.write("four.txt", &osu("Allreduce Latency", "Avg Latency(us)"));
    for arguments in [
        "gather.txt alltoall.txt --collective allgather",
        "two.txt four.txt --nodes 2 --workers-per-node 1",
    ] {
        folder.refuse(&format!("calibrate {arguments} --output net.json"), "neither file confirms");
    }
    let tables = json!([table("allreduce", (2, 1), 1), table("allreduce", (4, 1), 1)]);
    assert_eq!(measured("2x1=two.txt 4x1=four.txt"), tables);
}

#[test]
fn hosts_whose_names_were_cut_to_the_same_word_are_told_apart_by_their_devices() {
    let folder = Folder::new();
    let same_name = |shape| nccl("all_reduce", shape, true).replace("host1", "host0");
    // A launcher that shows each rank one GPU makes them all device 0, each on its own bus.
    let bound = |shape| same_name(shape).replace("device 1", "device 0");
    for shape in [(2, 2), (2, 1), (3, 2), (1, 2)] {
        for output in [same_name(shape), bound(shape)] {
            let tables = json!([table("allreduce", shape, 1)]);
            assert_eq!(folder.calibrate(&output, "").0["measured"], tables, "{output}");
        }
    }
}

#[test]
fn runs_that_failed_or_that_time_the_cpu_are_left_out() {
    let folder = Folder::new();
    let good = nccl("all_gather", (1, 4), true);
    let bad = nccl("all_reduce", (1, 4), true);
    // Under -C 1 the rates are still those of the collective.
    let launches =
        bad.replace(" 12.5 ", " 9.50 ").replace("40.25", "9.75").replace("21000", "9.85");
    let validated = osu("Allreduce Latency", "Avg Latency(us) Validation");
    for (output, cause) in [
        (launches.replace(" time ", " cputime "), "the CPU's time"),
        (without_comments(&launches), "as with -C 1"),
        (bad.replace("# Avg", "# Out of bounds values : 2 FAILED\n# Avg"), "says FAILED"),
        (bad.replace("25.7", "25.7 FAILED"), "says FAILED"),
        (bad.replace(" 0 21000", " 512 21000"), "wrong results"),
        (validated.replace("12.50", "12.50 Pass").replace("40.25", "40.25 Fail"), "validation"),
    ] {
        let flags = "--collective allreduce --nodes 1 --workers-per-node 4";
        let (nodes, printed) = folder.calibrate(&format!("{good}{output}"), flags);
        assert_eq!(nodes["measured"], json!([table("allgather", (1, 4), 1)]), "{output}");
        assert!(printed.contains(cause), "{printed}");
    }
}

#[test]
fn osu_sizes_of_an_allgather_are_one_workers_part() {
    let output = [
        osu("Bandwidth", "Bandwidth (MB/s)"),
        osu("Latency", "Latency (us)"),
        osu("Allgather Latency", "Avg Latency(us)"),
        osu("Allreduce Latency", "Avg Latency(us)"),
    ];
    let folder = Folder::new();
    let flags = "--nodes 4 --workers-per-node 2";
    let (nodes, printed) = folder.calibrate(&output.concat(), flags);
    let tables =
        [table("allreduce", (4, 2), 1), table("allgather", (4, 2), 8), table("message", (2, 1), 1)];
    assert_eq!((&nodes["measured"], &nodes["tuning"]["library"]), (&json!(tables), &json!("mpi")));
    assert!(printed.contains("\"bandwidth\" test"), "{printed}");
    let prefixed: String = output.concat().lines().map(|line| format!(" 0: {line}\n")).collect();
    assert_eq!(folder.calibrate(&prefixed, flags).0, nodes);
}

#[test]
fn what_cannot_be_read_is_named_and_spoils_no_file() {
    let folder = Folder::new();
    let clean = nccl("all_reduce", (1, 2), true);
    // One row is cut by a log line, and one has its time in milliseconds.
    let damaged = clean.replacen("12.5", "12NCCL WARN slow", 1).replace("40.25", "0.040");
    let (nodes, printed) = folder.calibrate(&damaged, "");
    assert_eq!(nodes["measured"][0]["us_by_bytes"], json!({"1073741824": 21_000.0}));
    assert!(printed.contains("left out (2, from line 7)"), "{printed}");

    let kept = folder.read("net.json");
    folder.write("one.txt", &nccl("all_reduce", (1, 1), true));
    folder.refuse("calibrate one.txt --output net.json", "only one worker");
    folder.refuse("calibrate run.txt dense.csv --output net.json", "dense.csv: it has no table");
    folder.refuse("calibrate none.txt --output net.json", "cannot read none.txt");
    folder.refuse("calibrate run.txt --output run.txt", "run.txt");
    assert_eq!((folder.read("net.json"), folder.read("run.txt")), (kept, damaged));
}

#[test]
fn the_network_flags_decide_the_time_of_a_step() {
    let folder = Folder::new();
    let eight_steps = |flags: &str| {
        let job = "dense.csv --steps 8 --step-time 1ns --straggler none --model-size 1GB";
        let [row]: [Row; 1] = folder.json(&format!("compare {job} --strategy allreduce {flags}"));
        row.seconds
    };
    folder.calibrate(&nccl("all_reduce", (2, 2), true), "");
    for (flags, step) in [
        ("--workers 8 --sites 4", 1.5e9 / 1.25e8 + 6.0 * 0.025),
        ("--workers 4 --sites 2 --site-bandwidth 2Gbit --site-latency 1s", 4.0 + 2.0),
        ("--workers 8 --network dgx-a100", (1.75 + 0.3) / 258.0),
        ("--workers 16 --network dgx-h100 --sites 2", 8.0 + 0.05),
        ("--workers 4 --network net.json", 0.021 * 1e9 / (1 << 30) as f64),
    ] {
        let seconds = eight_steps(flags) / 8.0;
        assert!((seconds / step - 1.0).abs() < 0.05, "{flags}: {seconds} s, not {step} s");
    }
}

#[test]
fn network_flags_that_do_not_fit_are_refused() {
    let folder = Folder::new();
    folder.write(
        "bad.json",
        "{\"version\": 1,\n\"flat\": {\"latency_us\": 1, \"bytes_per_second\": 0}}",
    );
    for (flags, cause) in [
        ("--network dgx-v100", "neither dgx-a100"),
        ("--network bad.json", "line 2: flat.bytes_per_second"),
        ("--network bad.json --trace bad.json", "bad.json"),
        ("--network dgx-a100 --latency 1ms", "--latency"),
        ("--site-latency 1ms", "--sites"),
        ("--workers 6 --sites 4", "multiple of 4"),
        ("--network dgx-h100 --sites 2", "multiple of 16"),
    ] {
        folder.refuse(&format!("compare dense.csv {flags}"), cause);
        folder.refuse(&format!("train dense.csv --engine sim {flags}"), cause);
    }
    folder.refuse("train dense.csv --sites 2", "--engine sim");
}
