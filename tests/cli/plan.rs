//! `trainyard plan`: its times against formulas and measured runs, its memory, its search and its
//! outputs.

use serde_json::Value;

use super::{Folder, text};

/// This framework hides no traffic, and keeps what the published formulas say.
const SMALL: &str =
    "plan --layers 8 --hidden 2048 --sequence 2048 --gpu a100 --framework llm-foundry";
/// So few words that the last stage is no slower than the others.
const EVEN: &str = "plan --layers 8 --hidden 2048 --sequence 2048 --gpu a100 --vocabulary 1 \
    --framework llm-foundry";
pub const PLAIN: &str = "--tensor 1 --micro-batch 1 --recompute none";

pub fn first(line: &str) -> Value {
    Folder::new().json::<Value>(line)[0].take()
}

pub fn number(row: &Value, path: &str) -> f64 {
    row.pointer(path).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {path} in {row}"))
}

#[track_caller]
pub fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{found}, expected {expected}");
}

/// The first three are from MosaicML's llm-foundry (Apache-2.0), and the others from Korthikanti and
/// others (2022), whose Megatron hid no traffic.
#[test]
fn measured_steps_are_met_within_the_stated_error() {
    let mpt = |gpu, layers, hidden, sequence, batch, micro_batch, recompute| {
        format!(
            "--gpu {gpu} --layers {layers} --hidden {hidden} --vocabulary 50368 \
             --sequence {sequence} --batch {batch} --tensor 1 --sharding full \
             --micro-batch {micro_batch} --recompute {recompute}"
        )
    };
    let gpt = "--gpu a100 --layers 48 --hidden 6144 --heads 64 --vocabulary 51200 --sequence 2048 \
        --batch 4 --flash no --tensor 8 --sharding none --micro-batch 4";
    for (run, measured) in [
        (mpt("a100", 24, 2048, 1024, 576, 18, "none"), 3.3343),
        (mpt("h100", 24, 1536, 2048, 384, 24, "none"), 1.5567),
        (mpt("a100-40gb", 32, 4096, 1024, 768, 24, "full"), 25.506),
        (format!("{gpt} --recompute full --sequence-parallel no"), 1.42),
        (format!("{gpt} --recompute selective"), 1.10),
    ] {
        let row = first(&format!("plan --gpus 8 --pipeline 1 --framework llm-foundry {run}"));
        assert_near(number(&row, "/step_seconds"), measured, 0.11);
        assert_eq!(row["fits"], true, "{row}");
    }
}

#[test]
fn the_bubble_is_that_of_the_formula() {
    // The last case is too long to simulate whole, and is extrapolated.
    for (micro_batches, interleave) in [(2, 1), (7, 1), (4, 2), (16, 2), (100_001, 1)] {
        let row = first(&format!(
            "{EVEN} {PLAIN} --sharding none --gpus 4 --pipeline 4 --batch {micro_batches} \
             --interleave {interleave} --latency 0 --bandwidth 1PB"
        ));
        let share = number(&row, "/seconds/bubble") / number(&row, "/seconds/computing");
        let expected = 3.0 / f64::from(micro_batches * interleave);
        assert!((share - expected).abs() < 0.1 * expected + 1e-4, "{row}");
    }
}

#[test]
fn a_slow_network_costs_the_bytes_of_each_kind_of_parallelism() {
    let slow = format!("{EVEN} --gpus 4 --batch 8 --latency 0 --bandwidth 10MB --pipeline 1");
    // Passes of the weights through a link: a gather or a scatter is one, and an allreduce two.
    for (sharding, passes) in [("none", 2.0), ("optimizer", 2.0), ("full", 6.0)] {
        let row = first(&format!("{slow} {PLAIN} --sharding {sharding}"));
        let bytes = passes * 0.75 * 2.0 * number(&row, "/parameters");
        assert_near(number(&row, "/seconds/data"), bytes / 1e7, 0.01);
    }
    for (recompute, allreduces) in [("none", 4.0), ("selective", 4.0), ("full", 6.0)] {
        let row = first(&format!("{slow} --tensor 4 --micro-batch 8 --recompute {recompute}"));
        let bytes = 8.0 * allreduces * 1.5 * (2.0 * 8.0 * 2048.0 * 2048.0);
        assert_near(number(&row, "/seconds/tensor"), bytes / 1e7, 0.01);
    }
}

#[test]
fn sites_that_sync_seldom_pay_for_their_uplink_seldom() {
    let sites =
        format!("{SMALL} {PLAIN} --gpus 16 --batch 16 --pipeline 1 --sharding full --sites 2");
    let always = first(&sites);
    let seldom = first(&format!("{sites} --sync-every 100"));
    let once = 2.0 * number(&always, "/parameters") / 1.25e8;
    assert_near(number(&always, "/seconds/data"), once, 0.1);
    assert_near(number(&seldom, "/seconds/sites"), once / 100.0, 0.02);
}

#[test]
fn a_pipeline_across_sites_pays_for_its_gradients_once_at_any_batch() {
    let line = "plan --layers 32 --hidden 4096 --gpu h100 --gpus 256 --sequence 512 --tensor 8 --pipeline 4 \
         --interleave 1 --sharding none --micro-batch 1 --recompute none --framework llm-foundry";
    let sites = "--sites 2 --site-bandwidth 100Gbit --site-latency 1ms";
    for flags in ["--batch 128", "--batch 256", "--batch 512", "--batch 256 --straggler 200:1"] {
        let [near, far] = ["", sites].map(|sites| first(&format!("{line} {flags} {sites}")));
        let added = number(&far, "/step_seconds") - number(&near, "/step_seconds");
        assert_near(added, 2.0 * number(&far, "/parameters") / 12.5e9, 0.05);
    }
}

#[test]
fn hybrid_sharding_on_groups_that_straddle_nodes_is_timed_as_with_every_gpu() {
    let line = format!(
        "{SMALL} --gpus 24 --batch 24 --tensor 2 --pipeline 4 --interleave 1 --sharding hybrid \
         --micro-batch 1 --recompute none"
    );
    let [folded, full] = ["", "--noise 0.00001"].map(|noise| first(&format!("{line} {noise}")));
    assert_near(number(&folded, "/step_seconds"), number(&full, "/step_seconds"), 0.05);
}

#[test]
fn no_figure_is_null_and_no_share_is_above_one() {
    let run = "plan --layers 2 --hidden 128 --vocabulary 1 --gpu h100 --gpus 1 --batch 1";
    for flags in [
        "--sequence 65536 --attention-share 1 --straggler 0:0.01",
        "--sequence 65536 --tokens 1e18 --crash-every 1ms --checkpoint-time 1d",
        "--sequence 1 --tokens 1 --crash-every 365d --checkpoint-time 0 --restart-delay 0",
    ] {
        let row = first(&format!("{run} {flags}"));
        assert!(!row.to_string().contains("null"), "{row}");
        let shares = ["peak_share", "kept_share"].map(|name| row[name].as_f64().unwrap_or(0.0));
        assert!(shares.iter().all(|share| (0.0..=1.0).contains(share)), "{row}");
    }
}

#[test]
fn one_straggler_anywhere_or_noise_slows_the_step() {
    let line = format!("{SMALL} {PLAIN} --gpus 32 --batch 256 --pipeline 1 --sharding none");
    let step = |flags| number(&first(&format!("{line} {flags}")), "/step_seconds");
    let usual = step("");
    assert_near(step("--straggler 29:2"), 2.0 * usual, 0.03);
    assert!(step("--noise 0.3") > 1.03 * usual);
}

#[test]
fn memory_follows_the_published_formulas() {
    // ZeRO's 2 + 2 + 12 bytes a parameter, and the GPUs that divide each of the three.
    let deep = "plan --layers 64 --hidden 512 --sequence 128 --gpu a100 --gpus 16 --batch 16 \
        --framework llm-foundry";
    for (sharding, divisors) in [
        ("none", [1.0, 1.0, 1.0]),
        ("optimizer", [1.0, 1.0, 16.0]),
        ("full", [16.0, 16.0, 16.0]),
        ("hybrid", [8.0, 8.0, 8.0]),
    ] {
        let row = first(&format!("{deep} {PLAIN} --pipeline 1 --sharding {sharding}"));
        let gathered = 12.0 * 512.0 * 512.0;
        let kinds = [("weights", 2.0, 2.0), ("gradients", 2.0, 1.0), ("optimizer", 12.0, 0.0)];
        for ((kind, bytes, layers), divisor) in kinds.into_iter().zip(divisors) {
            let whole = number(&row, "/parameters");
            let held = whole.min(whole / divisor + layers * gathered);
            assert_near(number(&row, &format!("/memory/{kind}")), bytes * held, 0.001);
        }
    }
    // Korthikanti and others give s·b·h·(10 + 24/t + 5·a·s/(h·t)) for a layer, of which 2 are the
    // masks of dropout. The first stage holds as much as all layers would.
    let row = first(&format!(
        "{EVEN} --gpus 4 --batch 8 --tensor 2 --pipeline 2 --interleave 1 --micro-batch 1 \
         --recompute none --flash no --sequence-parallel no"
    ));
    let layer = 2048.0 * 2048.0 * (8.0 + 24.0 / 2.0 + 5.0 * 16.0 / 2.0);
    assert_near(number(&row, "/memory/activations"), 8.0 * layer, 0.001);
}

#[test]
fn the_search_lists_what_fits_best_first_and_misses_nothing_quicker() {
    let folder = Folder::new();
    let job = format!("{SMALL} --batch 8 --memory 7GB");
    let rows: Vec<Value> = folder.json(&format!("{job} --gpus 4,2"));
    let steps: Vec<_> = rows.iter().map(|row| number(row, "/step_seconds")).collect();
    let quickest = steps.iter().copied().fold(f64::INFINITY, f64::min);
    assert!(rows[0]["gpus"] == 4 && rows[rows.len() - 1]["gpus"] == 2);
    // Close layouts come first, by their memory above four fifths of the GPU's, and then by time.
    let order = rows.iter().zip(&steps).map(|(row, step)| match row["close_to_best"] == true {
        true => (number(row, "/memory_bytes").max(5.6e9), step),
        false => (f64::INFINITY, step),
    });
    assert!(order.is_sorted(), "{rows:?}");
    for (row, step) in rows.iter().zip(&steps) {
        let gpus = number(row, "/data") * number(row, "/tensor") * number(row, "/pipeline");
        assert_eq!(gpus, number(row, "/gpus"));
        assert!(row["fits"] == true && number(row, "/memory_bytes") <= 7e9, "{row}");
        assert_eq!(row["close_to_best"], *step <= 1.11 * quickest);
    }
    for fixed in ["--tensor 2", "--tensor 4", "--pipeline 2", "--sharding full", "--micro-batch 1"]
    {
        let narrower = first(&format!("{job} --gpus 4 {fixed}"));
        assert!(number(&narrower, "/step_seconds") >= quickest, "{fixed}");
    }
}

#[test]
fn what_does_not_fit_gets_advice_that_works() {
    let folder = Folder::new();
    let job = format!("{SMALL} --batch 8 --memory 5GB");
    let output = folder.succeed(&format!("{job} --gpus 1 --json"));
    assert_eq!(text(&output.stdout).trim(), "[]");
    let (_, advice) = text(&output.stderr).split_once("It would fit with ").unwrap();
    assert_eq!(first(&format!("{job} {}", advice.trim().trim_end_matches('.')))["fits"], true);

    let given = first(&format!("{job} --gpus 1 {PLAIN} --pipeline 1 --sharding none"));
    assert!(given["fits"] == false && number(&given, "/step_seconds") > 0.0, "{given}");
    folder.refuse(&format!("{job} --gpus 1 --trace trace.json"), "no layout to trace");
}

#[test]
fn a_layout_that_nearly_fills_the_memory_gets_a_warning() {
    let line = format!("{SMALL} {PLAIN} --gpus 1 --batch 1");
    let bytes = number(&first(&line), "/memory_bytes");
    for (room, is_warned) in [(1.01, true), (1.1, false)] {
        let output = Folder::new().succeed(&format!("{line} --memory {}B", bytes * room));
        assert_eq!(text(&output.stdout).contains("barely fits"), is_warned);
    }
}

#[test]
fn days_count_the_time_lost_at_youngs_interval() {
    let row = first(&format!(
        "{SMALL} {PLAIN} --gpus 1 --batch 8 --tokens 2B --crash-every 8h --checkpoint-time 10s"
    ));
    let young = f64::sqrt(2.0 * 10.0 * 28_800.0);
    assert_near(number(&row, "/checkpoint_every_seconds"), young, 0.02);
    assert_near(1.0 - number(&row, "/kept_share"), 2.0 * 10.0 / young, 0.02);
    let seconds =
        2e9 / (8.0 * 2048.0) * number(&row, "/step_seconds") / number(&row, "/kept_share");
    assert_near(number(&row, "/days"), seconds / 86_400.0, 1e-9);
}

#[test]
fn the_text_the_report_and_the_trace_show_the_plan() {
    let folder = Folder::new();
    let line =
        format!("{SMALL} --gpus 4 --batch 4 --tensor 2 --report plan.html --trace trace.json");
    let output = folder.succeed(&line);
    for page in [text(&output.stdout), &folder.read("plan.html")] {
        for part in ["the median error is", "too close for this model to rank", "dgx-a100"] {
            assert!(page.contains(part), "{part}: {page}");
        }
    }
    for part in ["A step, in seconds", "<title>activations: ", "the limit of 85.9"] {
        assert!(folder.read("plan.html").contains(part), "{part}");
    }
    let trace: Value = serde_json::from_str(&folder.read("trace.json")).unwrap();
    assert!(trace.to_string().contains("activations"));
}

#[test]
fn impossible_requests_are_refused_with_their_cause() {
    let folder = Folder::new();
    for (flags, cause) in [
        ("--gpus 8 --batch 8 --tensor 3", "does not divide 8 GPUs"),
        ("--gpus 8 --batch 8 --tensor 8 --kv-heads 4", "the 4 heads of keys and values"),
        ("--gpus 16 --batch 8 --pipeline 16", "more than the 8 layers"),
        ("--gpus 8 --batch 8 --pipeline 1 --interleave 2", "needs a --pipeline"),
        ("--gpus 2 --batch 3 --pipeline 2 --interleave 2", "multiple of --pipeline 2"),
        ("--gpus 6 --batch 6 --context 3", "--context 3 does not divide --sequence 2048"),
        ("--gpus 8 --batch 8 --expert 2", "the model has no experts"),
        ("--gpus 8 --batch 8 --precision fp8", "this GPU does not have"),
        ("--gpus 8 --batch 8 --measured-step 1s --tensor 1", "add --pipeline, --sharding"),
        ("--gpus 11 --batch 8", "--batch 8 is not a multiple of 11"),
        ("--gpus 24 --batch 24 --sites 2", "make --gpus a multiple of 16"),
        ("--gpus 8 --batch 8 --straggler 8:2", "numbered 0 to 7"),
        ("--gpus 8 --batch 8 --sync-every 4", "--sites"),
        ("--gpus 8 --batch 8 --crash-every 1h", "--checkpoint-time"),
        ("--gpus 8 --batch 8 --tokens lots", "such as 300B"),
        ("--gpus 1 --batch 16777216 --peak 1GFLOPS", "over a year"),
        ("--gpus 1000000 --batch 8", "from 1 to 131072"),
    ] {
        folder.refuse(&format!("{SMALL} {flags}"), cause);
    }
    let run = "plan --gpus 1 --batch 1 --sequence 8";
    folder.refuse(&format!("{run} --gpu h100"), "or --layers and --hidden");
    folder.refuse(&format!("{run} --gpu h100 --layers 2 --hidden 100"), "give --heads");
    folder.refuse(&format!("{run} --layers 2 --hidden 128 --peak 1PFLOPS"), "--memory-bandwidth");
}
