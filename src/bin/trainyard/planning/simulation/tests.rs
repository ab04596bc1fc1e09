//! The short cuts and the estimate, against a run of every call on every GPU.

use std::time::Duration;

use trainyard::{Link, Network};

use super::*;
use crate::planning::gpu::Gpu;
use crate::planning::layout::{Choice, Recompute, Sharding};
use crate::planning::traffic::Probe;
use crate::planning::transformer::{Design, Sizes, Transformer};

fn job() -> Job {
    let (layers, hidden) = (Some(12), Some(2048));
    let sizes = Sizes { layers, hidden, heads: None, kv_heads: None, ffn: None, vocabulary: None };
    let gpu = Gpu {
        name: "test",
        network: None,
        peak: 3e14,
        memory: 8e10,
        memory_bandwidth: 2e12,
        matrix_share: 0.8,
        attention_share: 0.3,
        is_measured: false,
    };
    let model = Transformer::new(sizes, Design::gpt(2048)).unwrap();
    Job { model, gpu, batch: 64, sequence: 2048, has_flash: true, sync_every: 1 }
}

#[test]
fn short_cuts_and_estimates_agree_with_every_call_on_every_gpu() {
    let job = job();
    let link = |micros, rate| Link::new(Duration::from_micros(micros), rate);
    let network = Network::nodes(2, link(10, 2e11), link(30, 4e10));
    for (tensor, pipeline, interleave, sharding, recompute, stragglers) in [
        (1, 1, 1, Sharding::Full, Recompute::Full, vec![]),
        (1, 1, 1, Sharding::Hybrid, Recompute::None, vec![(6, 1.5)]),
        (2, 1, 1, Sharding::None, Recompute::Selective, vec![]),
        (2, 2, 1, Sharding::Optimizer, Recompute::Full, vec![]),
        (1, 2, 1, Sharding::Full, Recompute::None, vec![]),
        (1, 2, 2, Sharding::None, Recompute::None, vec![(7, 1.3)]),
        (1, 4, 3, Sharding::Optimizer, Recompute::None, vec![]),
    ] {
        let (network, noise) = (network.clone(), None);
        let machines = Machines { gpus: 8, sites: 1, node: 2, network, stragglers, noise, seed: 0 };
        let choice = Choice { tensor, pipeline, interleave, sharding, micro_batch: 1, recompute };
        let layout = Layout::new(&job, &machines, choice).unwrap();
        let traffic = Traffic::of(&job, &layout, &mut Probe::new(&machines)).unwrap();
        let estimate = estimate::seconds(&job, &machines, &layout, &traffic);
        let simulation = Simulation::new(&job, &machines, layout, traffic).unwrap();

        let every_call = simulation.step(vec![true; layout.data()], usize::MAX);
        let exact = simulation.measure(&every_call).unwrap();
        let by_chunk = simulation.measure(&Step { detail: Detail::EveryChunk, ..every_call });
        for cheap in [by_chunk.unwrap(), simulation.times_within(0).unwrap()] {
            let context = format!("{choice}: {exact:?}, {cheap:?}");
            assert!((cheap.total() / exact.total() - 1.0).abs() < 0.02, "{context}");
            for (cheap, part) in cheap.parts().into_iter().zip(exact.parts()) {
                assert!((cheap - part).abs() < 0.02 * exact.total(), "{context}");
            }
        }
        assert!((estimate / exact.total() - 1.0).abs() < 0.1, "{choice}: {exact:?}, {estimate}");
    }
}
