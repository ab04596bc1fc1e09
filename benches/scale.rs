//! Memory and time at scale, each against a bound: `cargo bench --bench scale [-- CASE]`.

#[cfg(feature = "cli")]
#[path = "scale/command.rs"]
mod command;
mod common;
#[path = "scale/growth.rs"]
mod growth;
#[path = "scale/leaks.rs"]
mod leaks;
#[path = "scale/memory.rs"]
mod memory;
#[path = "scale/network.rs"]
mod network;
#[path = "scale/shrinking.rs"]
mod shrinking;
#[path = "scale/speed.rs"]
mod speed;
#[path = "scale/trainer.rs"]
mod trainer;

use std::process::ExitCode;

use trainyard::{Cluster, Noise, Result};

fn main() -> Result<ExitCode> {
    common::run_cases(&[
        ("adds-threads", |bounds| memory::million_adds(bounds, "threads", &Cluster::threads(1))),
        ("adds-simulator", |bounds| {
            memory::million_adds(bounds, "simulator", &Cluster::simulated(1))
        }),
        ("wide-allreduce", memory::wide_allreduce),
        ("alltoall-memory", memory::alltoall),
        ("sizes", growth::sizes),
        ("sharing", speed::sharing),
        ("schedules", speed::schedules),
        ("shrinking", shrinking::races),
        #[cfg(feature = "cli")]
        ("sparse-allreduce", command::sparse_allreduce),
        ("growth-threads", |bounds| growth::workers_and_steps(bounds, "threads", Cluster::threads)),
        ("growth-simulator", |bounds| {
            // With noise, workers do not move as one, so the event queue and the clocks have work
            // to do.
            growth::workers_and_steps(bounds, "simulator", |workers| {
                Cluster::simulated(workers).noise(Noise::log_normal(0.3))
            })
        }),
        ("many-workers", growth::many_workers),
        ("alltoall-time", growth::alltoall),
        ("resumed-tables", growth::resumed_tables),
        ("outages", growth::outages),
        ("dropped-receives", growth::dropped_receives),
        ("network-step", network::step_in_nodes),
        ("network-flows", network::flows),
        ("network-all-pairs", network::all_pairs),
        ("leaks-threads", |bounds| leaks::runs(bounds, "threads", &Cluster::threads(4))),
        ("leaks-simulator", |bounds| leaks::runs(bounds, "simulator", &Cluster::simulated(4))),
        ("splits-threads", |bounds| leaks::split_worlds(bounds, "threads", &Cluster::threads(2))),
        ("splits-simulator", |bounds| {
            leaks::split_worlds(bounds, "simulator", &Cluster::simulated(2))
        }),
    ])
}
