//! `trainyard plan` for today's training: frameworks, experts, long context, fp8 and measured steps.

use std::fs;

use serde_json::{Value, json};

use super::plan::{PLAIN, assert_near, first, number};
use super::plan_models::config;
use super::{Folder, text};

const FRAMEWORKS: [&str; 5] = ["megatron", "torchtitan", "nanotron", "llm-foundry", "transformers"];
const GPT: &str = "plan --layers 8 --hidden 2048 --gpu h100";
const SLOW: &str = "--latency 0 --bandwidth 10MB --framework llm-foundry";

fn rows(config: &Value, flags: &str) -> Vec<Value> {
    let folder = Folder::new();
    fs::write(folder.0.path().join("config.json"), config.to_string()).unwrap();
    folder.json(&format!("plan config.json {flags}"))
}

fn llama(sizes: [u32; 4]) -> Value {
    let [layers, hidden, heads, ffn] = sizes;
    config("llama", [layers, hidden, heads, 8, ffn, 128256], json!({}))
}

fn small_mixtral() -> Value {
    config("mixtral", [4, 1024, 8, 8, 2048, 1000], json!({}))
}

/// They are from NVIDIA's dgxc-benchmarking and Megatron-Bridge (Apache-2.0), and from torchtitan
/// (BSD-3-Clause). The fit has seen them, so this only guards what was fitted.
#[test]
fn published_steps_are_met() {
    let megatron = "--framework megatron --micro-batch 1 --sharding optimizer --recompute none";
    let large = llama([126, 16384, 128, 53248]);
    let deepseek = config("deepseek_v3", [61, 7168, 128, 128, 18432, 129280], json!({}));
    let hopper = "--gpu h100 --gpus 576 --batch 252 --sequence 8192 --tensor 8 --context 2 \
        --pipeline 9 --interleave 7";
    let racks = "--gpu gb200 --gpus 256 --precision fp8 --interleave 4";
    for (model, flags, measured, tolerance) in [
        (&large, hopper.to_owned(), 17.5, 0.12),
        (&large, format!("{hopper} --precision fp8"), 11.0, 0.2),
        (
            &large,
            format!("{racks} --batch 1536 --sequence 8192 --tensor 4 --pipeline 16"),
            58.3,
            0.12,
        ),
        (
            &deepseek,
            format!("{racks} --batch 4096 --sequence 4096 --tensor 1 --pipeline 4 --expert 64"),
            15.6,
            0.25,
        ),
    ] {
        let row = &rows(model, &format!("{megatron} {flags}"))[0];
        assert_near(number(row, "/step_seconds"), measured, tolerance);
    }

    let recipe = "--gpu h100 --gpus 256 --batch 512 --sequence 8192 --tensor 8 --pipeline 1 \
        --sharding full --micro-batch 16 --recompute full";
    let seventy = llama([80, 8192, 64, 28672]);
    let row = &rows(&seventy, &format!("{recipe} --framework torchtitan"))[0];
    assert_near(number(row, "/memory_bytes"), 71.9 * 2_f64.powi(30), 0.2);
    assert_eq!(rows(&seventy, recipe)[0]["fits"], true);
    assert_eq!(rows(&seventy, &format!("{recipe} --sequence-parallel no"))[0]["fits"], false);
}

#[test]
fn with_no_framework_a_layout_must_fit_under_each_and_its_time_has_their_range() {
    let line =
        format!("{GPT} {PLAIN} --gpus 1 --batch 1 --sequence 8192 --pipeline 1 --sharding none");
    let each = FRAMEWORKS.map(|name| first(&format!("{line} --framework {name}")));
    let ends = |path| {
        let all = each.iter().map(|row| number(row, path));
        [all.clone().fold(f64::INFINITY, f64::min), all.fold(0.0, f64::max)]
    };
    let open = first(&line);
    let [least, most] = ends("/memory_bytes");
    assert_eq!(number(&open, "/memory_bytes"), most);
    for (end, expected) in ends("/step_seconds").into_iter().enumerate() {
        assert_near(number(&open, &format!("/step_seconds_range/{end}")), expected, 0.01);
    }

    let tight = format!("{line} --memory {least}B");
    let row = first(&tight);
    assert!(row["fits"] == false && row["fits_with"] == json!(["llm-foundry"]), "{row}");
    let output = Folder::new().succeed(&tight);
    assert!(text(&output.stdout).contains("it fits under llm-foundry."));
}

#[test]
fn the_stated_error_is_that_of_the_framework_and_the_model() {
    let stated = |flags: &str| {
        let output =
            Folder::new().succeed(&format!("{GPT} --gpus 1 --batch 1 --sequence 8 {flags}"));
        text(&output.stdout).to_owned()
    };
    assert!(stated("--framework nanotron").contains("that is for nanotron's runs"));
    assert!(stated("").contains("the publisher that is predicted worst"));
}

#[test]
fn context_parallelism_divides_the_activations_and_moves_keys_and_values() {
    let line =
        format!("{GPT} {PLAIN} {SLOW} --batch 1 --sequence 8192 --pipeline 1 --sharding none");
    let [one, four] = [1, 4].map(|gpus| first(&format!("{line} --gpus {gpus} --context {gpus}")));
    assert_near(
        4.0 * number(&four, "/memory/activations"),
        number(&one, "/memory/activations"),
        1e-6,
    );
    // Each layer gathers them twice and scatters their gradients. All four sum their gradients too.
    let keys_and_values = 2.0 * 8192.0 * 2.0 * 2048.0;
    assert_near(number(&four, "/seconds/context"), 8.0 * 3.0 * 0.75 * keys_and_values / 1e7, 0.01);
    assert_near(
        number(&four, "/seconds/data"),
        1.5 * 2.0 * number(&four, "/parameters") / 1e7,
        0.01,
    );
}

#[test]
fn expert_parallelism_divides_the_experts_and_moves_the_routed_tokens() {
    let line = format!("--gpu h100 --gpus 4 --batch 4 --sequence 1024 --pipeline 1 {PLAIN} {SLOW}");
    let row = &rows(&small_mixtral(), &format!("{line} --sharding none --expert 4"))[0];
    let experts = 4.0 * 8.0 * 3.0 * 1024.0 * 2048.0;
    let common = number(row, "/parameters") - experts;
    assert_near(number(row, "/memory/weights"), 2.0 * (common + experts / 4.0), 0.001);
    let routed = 2.0 * 1024.0 * 2.0 * 1024.0;
    assert_near(number(row, "/seconds/expert"), 4.0 * 4.0 * 0.75 * routed / 1e7, 0.01);
    assert_near(number(row, "/seconds/data"), 1.5 * 2.0 * common / 1e7, 0.01);
}

#[test]
fn the_search_splits_long_sequences_and_experts() {
    let long = first(&format!("{GPT} --gpus 32 --batch 1 --sequence 262144 --pipeline 1"));
    assert!(number(&long, "/context") >= 4.0, "{long}");
    let flags = "--gpu h100 --gpus 8 --batch 8 --sequence 128 --tensor 1 --pipeline 1 --memory 3GB";
    let best = &rows(&small_mixtral(), &format!("{flags} --sharding none"))[0];
    assert_eq!(best["expert"], 8, "{best}");
}

#[test]
fn the_embeddings_and_the_output_layer_can_be_chunks_of_their_own() {
    let line = format!(
        "{PLAIN} --sharding none --gpu h100 --gpus 2 --batch 8 --sequence 2048 --pipeline 2"
    );
    let model = config("llama", [6, 1024, 8, 8, 4096, 32000], json!({}));
    let [plain, finest] =
        [1, 4].map(|chunks| rows(&model, &format!("{line} --interleave {chunks}")).remove(0));
    assert_near(number(&finest, "/seconds/computing"), number(&plain, "/seconds/computing"), 1e-3);
}

#[test]
fn a_measured_step_sets_the_level_of_every_layout() {
    let job = format!("{GPT} --gpus 4,2 --batch 8 --sequence 2048");
    let layout = format!("{PLAIN} --pipeline 2 --interleave 1 --sharding none");
    let predicted =
        number(&first(&format!("{} {layout}", job.replace("4,2", "4"))), "/step_seconds");
    let folder = Folder::new();
    let rows: Vec<Value> = folder.json(&format!("{job} {layout} --measured-step 2s"));
    let measured: Vec<_> = rows.iter().filter(|row| row["measured"] == true).collect();
    assert!(measured.len() == 1 && measured[0]["gpus"] == 4 && measured[0]["pipeline"] == 2);
    assert_near(number(measured[0], "/step_seconds"), 2.0, 1e-9);
    let best = number(&first(&job), "/step_seconds");
    assert_near(number(&rows[0], "/step_seconds"), best * 2.0 / predicted, 1e-9);
    folder.refuse(&format!("{job} {layout} --measured-step 1ms"), "at their peak");
}

#[test]
fn a_job_takes_whole_racks_or_sixty_four_gpus_of_each() {
    for (gpus, used) in [(72, 72), (128, 64), (144, 72)] {
        let line = format!(
            "plan --layers 2 --hidden 128 --sequence 8 --gpu gb200 --gpus {gpus} --batch {gpus} \
             {PLAIN} --pipeline 1 --sharding none"
        );
        let output = Folder::new().succeed(&line);
        assert!(text(&output.stdout).contains(&format!("gb200-nvl72, in nodes of {used}")));
    }
}
