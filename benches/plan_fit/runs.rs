//! Reads published runs. A file with the column `source` has those of many frameworks, and one with
//! `checkpointing` has llm-foundry's.

use std::collections::HashMap;

use serde_json::{Value, json};
use trainyard::plan::{Fixed, Gpu, Machines, Precision, Preset, Recompute, Sharding};
use trainyard::plan::{Sizes, Transformer, Workload};
use trainyard::{Error, Network, Result};

const GIB: f64 = (1 << 30) as f64;
/// On the clusters of Hugging Face and of Modalities, the network falls off above so many GPUs.
const MOST_GPUS_OF_SLOW_NETWORKS: usize = 64;

pub struct Published {
    pub publisher: &'static str,
    pub framework: String,
    pub width: usize,
    pub job: Workload,
    pub machines: Machines,
    pub fixed: Fixed,
    /// It is `false` for a run that was out of memory.
    pub ran: bool,
    pub seconds: Option<f64>,
    pub reserved_bytes: Option<f64>,
}

struct Row(HashMap<String, String>);

pub fn read(file: &str) -> Result<Vec<Published>> {
    let rows = csv::Reader::from_path(file).and_then(|mut csv| csv.deserialize().collect());
    let rows: Vec<HashMap<String, String>> = rows.map_err(Error::other)?;
    let mut runs = Vec::new();
    for row in &rows {
        let row = if row.contains_key("source") { Row(row.clone()) } else { of_foundry(row)? };
        runs.extend(row.published()?);
    }
    println!(
        "{file}: {} of {} runs have a GPU and a precision that plan knows",
        runs.len(),
        rows.len()
    );
    Ok(runs)
}

fn of_foundry(row: &HashMap<String, String>) -> Result<Row> {
    let mut row = Row(row.clone());
    let hidden = row.needed("hidden")?;
    let recompute = if row.text("checkpointing") == "True" { "full" } else { "none" };
    let cells = [
        ("source", "llm-foundry".to_owned()),
        ("framework", "llm-foundry".into()),
        ("model_type", "gpt2".into()),
        ("heads", (hidden / 128).to_string()),
        ("ffn", (4 * hidden).to_string()),
        ("vocabulary", "50368".into()),
        ("tied", "yes".into()),
        ("sharding", "full".into()),
        ("recompute", recompute.into()),
        ("micro_batch", row.text("microbatch").into()),
        ("step_seconds", row.text("seconds").into()),
    ];
    row.0.extend(cells.map(|(name, cell)| (name.to_owned(), cell)));
    Ok(row)
}

impl Row {
    fn published(&self) -> Result<Option<Published>> {
        let Some((gpu, network)) = self.gpu().filter(|_| self.text("precision") != "nvfp4") else {
            return Ok(None);
        };
        let gpus = self.needed("gpus")?;
        let mut network = Network::named(network, gpus).expect("a preset's network is known");
        if let Some(each @ ..8) = self.count("gpus_per_node") {
            network = network.resize_nodes(each);
        }
        let mut job =
            Workload::new(self.model()?, gpu, self.needed("batch")?, self.needed("sequence")?);
        if self.text("precision").contains("fp8") {
            job.precision = Precision::Fp8;
        }
        let publisher = match self.text("source") {
            "ultrascale" => "Hugging Face",
            "torchtitan" => "PyTorch",
            "llm-foundry" => "MosaicML",
            source if source.starts_with("modalities") => "Modalities",
            _ => "NVIDIA",
        };
        let is_slow =
            matches!(publisher, "Hugging Face" | "Modalities") && gpus > MOST_GPUS_OF_SLOW_NETWORKS;
        Ok(Some(Published {
            publisher,
            framework: self.text("framework").into(),
            width: self.needed("hidden")?,
            job,
            machines: Machines::new(gpus, network),
            fixed: self.fixed(),
            ran: self.text("out_of_memory") != "yes",
            seconds: self.text("step_seconds").parse().ok().filter(|_| !is_slow),
            reserved_bytes: self.text("peak_memory_bytes").parse().ok(),
        }))
    }

    /// The rate of the cards with 64 GB is assumed to be 1.6 TB/s.
    fn gpu(&self) -> Option<(Gpu, &'static str)> {
        let (name, figures) = match self.text("gpu") {
            "h100-96gb-500w" => ("h100", Some((95.0 * GIB, 2.4e12))),
            "h100-64gb" => ("h100", Some((64.0 * GIB, 1.6e12))),
            "a100-64gb" => ("a100", Some((64.0 * GIB, 1.6e12))),
            name => (name, None),
        };
        let Preset { gpu, network, .. } = Preset::named(name).ok()?;
        let (memory, memory_bandwidth) = figures.unwrap_or((gpu.memory, gpu.memory_bandwidth));
        Some((Gpu { memory, memory_bandwidth, ..gpu }, network))
    }

    /// A family that `plan` does not know is taken as the one with the same matrices.
    fn model(&self) -> Result<Transformer> {
        let family = match self.text("model_type") {
            "nemotron" => "gpt_neox",
            "grok" => "mixtral",
            "kimi_k2" => "deepseek_v3",
            family => family,
        };
        let mut config =
            json!({"model_type": family, "tie_word_embeddings": self.text("tied") == "yes"});
        for (field, column) in [
            ("n_positions", "sequence"),
            ("head_dim", "head_size"),
            ("num_local_experts", "experts"),
            ("num_experts_per_tok", "active_experts"),
            ("moe_intermediate_size", "expert_ffn"),
        ] {
            config[field] = self.count(column).map_or(Value::Null, Value::from);
        }
        if self.text("notes").contains("dense_layers=1") {
            config["first_k_dense_replace"] = 1.into();
        }
        let [layers, hidden, heads, kv_heads, ffn, vocabulary] =
            ["layers", "hidden", "heads", "kv_heads", "ffn", "vocabulary"].map(|it| self.count(it));
        let sizes = Sizes { layers, hidden, heads, kv_heads, ffn, vocabulary };
        Transformer::from_config(&config.to_string(), sizes)
    }

    /// A size that the source does not give is 1.
    fn fixed(&self) -> Fixed {
        let size = |name| self.count(name).or(Some(1));
        Fixed {
            tensor: size("tensor"),
            sequence_parallel: Some(self.text("sequence_parallel") == "yes"),
            context: size("context"),
            expert: size("expert"),
            pipeline: size("pipeline"),
            interleave: size("interleave"),
            sharding: Some(match self.text("sharding") {
                "optimizer" => Sharding::Optimizer,
                "full" => Sharding::Full,
                "hybrid" => Sharding::Hybrid,
                _ => Sharding::None,
            }),
            micro_batch: size("micro_batch"),
            recompute: Some(match self.text("recompute") {
                "selective" => Recompute::Selective,
                "full" => Recompute::Full,
                _ => Recompute::None,
            }),
        }
    }

    fn text(&self, column: &str) -> &str {
        self.0.get(column).map_or("", String::as_str)
    }

    fn count(&self, column: &str) -> Option<usize> {
        self.text(column).parse().ok()
    }

    fn needed(&self, column: &str) -> Result<usize> {
        self.count(column).ok_or_else(|| Error::other(format!("no {column} in {:?}", self.0)))
    }
}
