//! Each short cut and the formula, against a run of every call on every GPU.

use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::plan::{Fixed, Framework, Gpu, Sizes, Transformer};
use crate::{Link, Network};

const LAYOUTS: u64 = 48;

fn job(random: &mut ChaCha8Rng) -> Workload {
    let config = r#"{"model_type": "mixtral", "num_local_experts": 12, "num_key_value_heads": 4}"#;
    let layers = random.random_range(4..=6);
    let [layers, hidden, heads, ffn, vocabulary] = [layers, 2048, 16, 4096, 32_000].map(Some);
    let sizes = Sizes { layers, hidden, heads, kv_heads: None, ffn, vocabulary };
    let model = match random.random_bool(0.3) {
        true => Transformer::from_config(config, sizes),
        false => Transformer::gpt(sizes, 4096),
    };
    let mut job = Workload::new(model.unwrap(), Gpu::A100, 1, 4096);
    job.framework = Framework::ALL.choose(random).copied();
    job.sync_every = *[1, 1, 3].choose(random).unwrap();
    job
}

fn machines(random: &mut ChaCha8Rng) -> Machines {
    let link = |micros, rate| Link::new(Duration::from_micros(micros), rate);
    let networks = [
        Network::dgx_a100(),
        Network::dgx_h100().resize_nodes(4),
        Network::nodes(2, link(10, 2e11), link(30, 4e10)),
        Network::nodes(4, link(2, 1e11), link(20, 1e10)),
        Network::new(Duration::from_micros(25), 1e10),
    ];
    let site = networks.choose(random).unwrap().clone();
    let mut machines = Machines::new(*[4, 6, 8, 12].choose(random).unwrap(), site.clone());
    if random.random_bool(0.35) {
        let each = site.workers_per_node().unwrap_or(4).max(4);
        machines.gpus = 2 * each;
        machines.sites = 2;
        machines.network = site.sites(each, link(1000, *[2e9, 2e10].choose(random).unwrap()));
    }
    while random.random_bool(0.25) {
        machines
            .stragglers
            .push((random.random_range(0..machines.gpus), random.random_range(0.8..2.0)));
    }
    machines
}

/// Every number of replicas divides the batch that is searched. The step then has 1 to 8 rounds.
fn case(seed: u64) -> (Workload, Machines, Layout) {
    let random = &mut ChaCha8Rng::seed_from_u64(seed);
    let (mut job, machines) = (job(random), machines(random));
    job.batch = 48 * 24;
    let fixed = Fixed {
        micro_batch: Some(1),
        sequence_parallel: Some(random.random()),
        ..Fixed::default()
    };
    let mut layout = *fixed.layouts(&job, &machines).unwrap().choose(random).unwrap();
    layout.micro_batches = layout.pipeline * [1, 2, 3, 7].choose(random).unwrap();
    (job, machines, layout)
}

#[test]
fn each_short_cut_agrees_with_every_call_on_every_gpu_over_random_layouts() {
    let names = ["the fold", "joined layers", "all short cuts", "the formula"];
    let mut errors = names.map(|_| Vec::new());
    for seed in 0..LAYOUTS {
        let (job, machines, layout) = case(seed);
        let mut probe = Probe::new(&machines);
        let formula = formula::step_seconds(&job, &machines, &layout, &mut probe);
        let mut script = || Script::new(&job, &machines, layout, &mut probe).unwrap();
        let measure = |mut script: Script| script.measure(layout.micro_batches).unwrap().total();
        let exact = measure(script());
        let cheap = [
            measure(Script { fold: Some(Fold::new(&machines, &layout)), ..script() }),
            measure(Script { joins_layers: true, ..script() }),
            script().times(0).unwrap().total(),
            formula,
        ];
        for (errors, cheap) in errors.iter_mut().zip(cheap) {
            errors.push(((cheap / exact - 1.0).abs(), seed));
        }
    }
    let bounds = [[0.005, 0.05], [0.005, 0.05], [0.005, 0.05], [0.01, 0.25]];
    for ((name, mut errors), [usual, most]) in names.into_iter().zip(errors).zip(bounds) {
        errors.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (median, _) = errors[errors.len() / 2];
        let (worst, seed) = errors[errors.len() - 1];
        assert!(median < usual && worst < most, "{name}: {median}, and {worst} with seed {seed}");
    }
}
