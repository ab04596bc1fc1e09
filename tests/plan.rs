//! The planner, as a Rust program calls it.

use std::time::Duration;

use trainyard::plan::{self, Crashes, Fixed, Gpu, Machines, Plan, Recompute, Sharding};
use trainyard::plan::{Sizes, Transformer, Workload};
use trainyard::{ErrorKind, Link, Network, Result, SpanKind};

const PLAIN: Fixed = Fixed {
    tensor: Some(1),
    sequence_parallel: None,
    context: None,
    expert: None,
    pipeline: Some(1),
    interleave: None,
    sharding: Some(Sharding::None),
    micro_batch: Some(1),
    recompute: Some(Recompute::None),
};

fn workload() -> Workload {
    let sizes = Sizes { layers: Some(4), hidden: Some(1024), ..Sizes::default() };
    Workload::new(Transformer::gpt(sizes, 512).unwrap(), Gpu::A100, 8, 512)
}

fn search(job: &Workload, machines: Machines, fixed: Fixed) -> Result<Plan> {
    plan::search(job, &[machines], fixed, |_| {})
}

#[test]
fn a_config_gives_the_published_count_of_parameters() -> Result<()> {
    let json = r#"{"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "num_attention_heads": 32, "intermediate_size": 11008, "vocab_size": 32000}"#;
    let model = Transformer::from_config(json, Sizes::default())?;
    assert_eq!((model.family(), model.parameters()), ("Llama", 6_738_415_616));
    Ok(())
}

#[test]
fn gradients_take_the_time_of_a_ring_on_a_slow_link_or_uplink() -> Result<()> {
    let job = workload();
    let mut two_sites = Machines::new(4, Network::ideal().sites(2, Link::new(Duration::ZERO, 1e7)));
    two_sites.sites = 2;
    let flat = Machines::new(4, Network::new(Duration::ZERO, 1e7));
    for (machines, passes) in [(flat, 1.5), (two_sites, 1.0)] {
        let best = &search(&job, machines, PLAIN)?.predictions[0];
        let expected = passes * 2.0 * job.model.parameters() as f64 / 1e7;
        assert!((best.seconds.data / expected - 1.0).abs() < 0.01, "{best:?} against {expected}");
        assert_eq!((best.layout.data, best.layout.micro_batches), (4, 2));
    }
    Ok(())
}

#[test]
fn a_search_ranks_all_clusters_together_and_reports_its_progress() -> Result<()> {
    let clusters = [1, 2].map(|gpus| Machines::new(gpus, Network::dgx_a100()));
    let mut shares = Vec::new();
    let plan = plan::search(&workload(), &clusters, Fixed::default(), |share| shares.push(share))?;
    assert!(plan.predictions.is_sorted_by_key(|row| row.step_seconds));
    assert_eq!((plan.predictions.len(), plan.predictions[0].layout.gpus), (16, 2));
    assert!(shares.is_sorted() && shares.last() == Some(&1.0), "{shares:?}");
    Ok(())
}

#[test]
fn what_does_not_fit_comes_with_a_layout_that_does() -> Result<()> {
    let mut job = workload();
    job.gpu.memory = 3.3e9;
    let plan = search(&job, Machines::new(1, Network::dgx_a100()), Fixed::default())?;
    let [shortfall] = &plan.shortfalls[..] else { panic!("{plan:?}") };
    assert!(plan.predictions.is_empty() && shortfall.needed_bytes > 3_300_000_000);
    let larger = Machines::new(shortfall.remedies[0].gpus, Network::dgx_a100());
    assert!(search(&job, larger, Fixed::default())?.predictions[0].fits);
    Ok(())
}

#[test]
fn a_timeline_lasts_as_long_as_the_predicted_step() -> Result<()> {
    let (job, machines) = (workload(), Machines::new(2, Network::dgx_a100()));
    let mut best = search(&job, machines.clone(), PLAIN)?.predictions.remove(0);
    let (run, shown) = best.timeline(&job, &machines, None)?;
    assert!((run.elapsed().as_secs_f64() / best.step_seconds - 1.0).abs() < 0.01 && shown == 4);
    assert!(run.timeline().iter().any(|span| span.rank == 1 && span.kind == SpanKind::Computing));
    best.layout.tensor = 0;
    assert_eq!(best.timeline(&job, &machines, None).unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

#[test]
fn a_setting_out_of_its_range_is_refused_by_name() {
    type Spoil = fn(&mut Workload, &mut Machines, &mut Fixed);
    const NEVER: Crashes =
        Crashes { every: Duration::ZERO, checkpoint: Duration::ZERO, restart: Duration::ZERO };
    let cases: [(Spoil, &str); 16] = [
        (|job, _, _| job.batch = 0, "`batch`"),
        (|job, _, _| job.sequence = usize::MAX, "`sequence`"),
        (|job, _, _| job.sync_every = 0, "`sync_every`"),
        (|job, _, _| job.gpu.peak = f64::NAN, "`peak`"),
        (|job, _, _| job.gpu.matrix_share = 0.0, "`matrix_share`"),
        (|job, _, _| job.crashes = Some(NEVER), "`crash_every`"),
        (|_, machines, _| machines.gpus = 0, "`gpus`"),
        (|_, machines, _| machines.sites = 0, "`sites`"),
        (|_, machines, _| machines.sites = 3, "3 equal sites"),
        (|_, machines, _| machines.stragglers.push((2, 2.0)), "`straggler`"),
        (|_, machines, _| machines.network = Network::new(Duration::ZERO, 0.0), "bandwidth"),
        (|job, _, _| job.attention_share = Some(2.0), "`attention_share`"),
        (|_, _, fixed| fixed.context = Some(0), "`context`"),
        (|_, _, fixed| fixed.expert = Some(usize::MAX), "`expert`"),
        (|_, _, fixed| fixed.tensor = Some(0), "`tensor`"),
        (|_, _, fixed| fixed.micro_batch = Some(usize::MAX), "`micro_batch`"),
    ];
    for (spoil, cause) in cases {
        let mut job = workload();
        let mut machines = Machines::new(2, Network::ideal());
        let mut fixed = Fixed::default();
        spoil(&mut job, &mut machines, &mut fixed);
        let error = search(&job, machines, fixed).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
    }
    let sizes = Sizes { layers: Some(2), hidden: Some(128), heads: Some(0), ..Sizes::default() };
    assert!(Transformer::gpt(sizes, 8).unwrap_err().to_string().contains("`heads` is 0"));
}
