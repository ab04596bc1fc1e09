//! The short cuts and the estimate, against a run of every call on every GPU.

use std::time::Duration;

use super::*;
use crate::plan::{Gpu, Recompute, Sharding, Sizes, Transformer, Workload};
use crate::{Link, Network};

fn job() -> Workload {
    let sizes = Sizes { layers: Some(12), hidden: Some(2048), ..Sizes::default() };
    let gpu = Gpu {
        peak: 3e14,
        memory: 8e10,
        memory_bandwidth: 2e12,
        matrix_share: 0.8,
        attention_share: 0.3,
    };
    Workload::new(Transformer::gpt(sizes, 2048).unwrap(), gpu, 64, 2048)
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
        let machines = Machines { stragglers, ..Machines::new(8, network.clone()) };
        let shape = Layout { tensor, pipeline, interleave, micro_batch: 1, ..Layout::default() };
        let layout = Layout { sharding, recompute, ..shape }.place(&job, &machines).unwrap();
        let script = || Script::new(layout, &mut Probe::new(&job, &machines)).unwrap();
        let estimate = computing::estimate(&job, &machines, &layout, &script().traffic);

        let exact = script().measure(layout.micro_batches).unwrap();
        let mut by_chunk = Script { detail: Fidelity::EveryChunk, ..script() };
        for cheap in [by_chunk.measure(layout.micro_batches).unwrap(), script().times(0).unwrap()] {
            let context = format!("{layout}: {exact:?}, {cheap:?}");
            assert!((cheap.total() / exact.total() - 1.0).abs() < 0.02, "{context}");
            for (cheap, part) in cheap.parts().into_iter().zip(exact.parts()) {
                assert!((cheap - part).abs() < 0.02 * exact.total(), "{context}");
            }
        }
        assert!((estimate / exact.total() - 1.0).abs() < 0.1, "{layout}: {exact:?}, {estimate}");
    }
}
