//! `trainyard plan` reads each family's `config.json`, and counts its published parameters.

use std::fs;

use serde_json::{Value, json};

use super::Folder;

const PLAN: &str = "plan config.json --gpu h100 --gpus 1 --batch 1 --sequence 8 --tensor 1 \
    --pipeline 1 --sharding none --micro-batch 1 --recompute none";

pub fn config(kind: &str, sizes: [u32; 6], others: Value) -> Value {
    let names = [
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "intermediate_size",
        "vocab_size",
    ];
    let mut config = others;
    config["model_type"] = kind.into();
    for (name, size) in names.into_iter().zip(sizes) {
        config[name] = size.into();
    }
    config
}

fn llama() -> Value {
    config("llama", [32, 4096, 32, 32, 11008, 32000], json!({}))
}

fn parameters(contents: impl AsRef<[u8]>, line: &str) -> Value {
    let folder = Folder::new();
    fs::write(folder.0.path().join("config.json"), contents).unwrap();
    folder.json::<Value>(line)[0]["parameters"].take()
}

#[test]
fn parameter_counts_are_the_published_ones() {
    let gpt2 = json!({"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12,
        "n_inner": null, "n_positions": 1024, "vocab_size": 50257});
    let mpt = json!({"model_type": "mpt", "n_layers": 32, "d_model": 4096, "n_heads": 32,
        "expansion_ratio": 4, "no_bias": true, "attn_config": {"alibi": true}, "vocab_size": 50432});
    let plain = || json!({});
    let wide = json!({"head_dim": 128});
    let tied = json!({"tie_word_embeddings": true});
    for (name, config, published) in [
        ("GPT-2", gpt2, 124_439_808_u64),
        ("MPT-7B", mpt, 6_649_286_656),
        (
            "Pythia-6.9B",
            config("gpt_neox", [32, 4096, 32, 32, 16384, 50432], plain()),
            6_857_302_016,
        ),
        ("Llama 2 7B", llama(), 6_738_415_616),
        ("Llama 3 70B", config("llama", [80, 8192, 64, 8, 28672, 128256], plain()), 70_553_706_496),
        ("Llama 3.2 1B", config("llama", [16, 2048, 32, 8, 8192, 128256], tied), 1_235_814_400),
        ("Mistral 7B", config("mistral", [32, 4096, 32, 8, 14336, 32000], plain()), 7_241_732_096),
        ("Qwen-7B", config("qwen", [32, 4096, 32, 32, 22016, 151936], plain()), 7_721_324_544),
        ("Qwen2-7B", config("qwen2", [28, 3584, 28, 4, 18944, 152064], plain()), 7_615_616_512),
        ("Qwen3-8B", config("qwen3", [36, 4096, 32, 8, 12288, 151936], plain()), 8_190_735_360),
        ("Gemma 7B", config("gemma", [28, 3072, 16, 16, 24576, 256000], plain()), 8_537_680_896),
        ("Gemma 2 9B", config("gemma2", [42, 3584, 16, 8, 14336, 256000], plain()), 9_241_705_984),
        ("Gemma 3 1B", config("gemma3_text", [26, 1152, 4, 1, 6912, 262144], plain()), 999_885_952),
        ("Mixtral", config("mixtral", [32, 4096, 32, 8, 14336, 32000], plain()), 46_702_792_704),
        ("Qwen3-30B", config("qwen3_moe", [48, 2048, 32, 4, 6144, 151936], wide), 30_532_122_624),
        ("gpt-oss", config("gpt_oss", [36, 2880, 64, 8, 2880, 201088], plain()), 116_829_156_672),
        (
            "DeepSeek-V3",
            config("deepseek_v3", [61, 7168, 128, 128, 18432, 129280], plain()),
            671_026_404_352,
        ),
    ] {
        assert_eq!(parameters(config.to_string(), PLAN), published, "{name}");
    }
}

#[test]
fn a_missing_field_has_the_default_of_transformers_and_layer_types_count() {
    let step = |kind, others: Value| {
        let folder = Folder::new();
        let config = config(kind, [12, 2048, 32, 8, 4096, 1000], others);
        fs::write(folder.0.path().join("config.json"), config.to_string()).unwrap();
        folder.json::<Value>(&PLAN.replace("--sequence 8", "--sequence 65536"))[0]["step_seconds"]
            .as_f64()
    };
    let none = json!({"sliding_window": null});
    assert_eq!(step("mistral", json!({})), step("mistral", json!({"sliding_window": 4096})));
    assert!(step("mistral", json!({})) < step("mistral", none.clone()));
    assert_eq!(
        step("gemma2", json!({"layer_types": vec!["full_attention"; 12]})),
        step("gemma2", none.clone())
    );
    assert!(step("gemma2", json!({})) < step("gemma2", none));

    let mut mistral = config("mistral", [32, 4096, 32, 8, 14336, 32000], json!({}));
    mistral.as_object_mut().unwrap().remove("num_key_value_heads");
    assert_eq!(parameters(mistral.to_string(), PLAN), 7_241_732_096_u64);
}

#[test]
fn flags_alone_mean_a_gpt_and_flags_override_a_file() {
    let gpt2 = PLAN.replace("config.json", "--layers 12 --hidden 768 --vocabulary 50257");
    assert_eq!(parameters("", &gpt2.replace("--sequence 8", "--sequence 1024")), 124_439_808);
    let llama_13b =
        format!("{PLAN} --layers 40 --hidden 5120 --heads 40 --kv-heads 40 --ffn 13824");
    assert_eq!(parameters(llama().to_string(), &llama_13b), 13_015_864_320_u64);
}

#[test]
fn a_file_is_read_however_it_was_saved() {
    let text = format!("\u{feff}{:#}", llama()).replace('\n', "\r\n").replace("4096", "4096.0");
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(parameters(utf16, PLAN), 6_738_415_616_u64);
    assert_eq!(parameters(text, &PLAN.replace("config.json", ".")), 6_738_415_616_u64);
}

#[test]
fn other_architectures_and_broken_files_are_refused_by_name() {
    let with = |name: &str, value: Value| {
        let mut config = llama();
        config[name] = value;
        config.to_string()
    };
    let folder = Folder::new();
    for (contents, cause) in [
        (with("num_local_experts", 8.into()), "it is a mixture of experts"),
        (with("quantization_config", json!({"bits": 4})), "quantised"),
        (with("model_type", "bert".into()), "its model_type is \"bert\""),
        (with("hidden_size", Value::Null), "no hidden_size"),
        (with("hidden_size", (-1).into()), "its hidden_size is -1"),
        (with("num_hidden_layers", 1e30.into()), "from 1 to 1024"),
        (with("num_key_value_heads", 5.into()), "32 heads do not divide among 5"),
        (with("tie_word_embeddings", "no".into()), "true or false"),
        ("[]".into(), "no model_type"),
        ("{\"model_type\":".into(), "not JSON"),
    ] {
        fs::write(folder.0.path().join("config.json"), contents).unwrap();
        folder.refuse(PLAN, cause);
    }
    folder
        .refuse(&format!("{PLAN} --report config.json").replacen("config", "lost", 1), "lost.json");
}
