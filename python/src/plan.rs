//! `trainyard_torch.plan`: the library's search for layouts, with its answer as JSON.

use std::fmt::Debug;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::json;
use trainyard::plan::{self, Crashes, Fixed, Framework, Machines, Measured, Precision, Preset};
use trainyard::plan::{Recompute, Sharding, Sizes, Transformer, Workload};
use trainyard::{Link, Noise};

use crate::gpu::{Figures, refusal};
use crate::network::NetworkChoice;
use crate::simulator::duration;

/// The arguments of `plan` in `_planning.py`, which has checked their types.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Request {
    config: Option<String>,
    layers: Option<usize>,
    hidden: Option<usize>,
    heads: Option<usize>,
    kv_heads: Option<usize>,
    ffn: Option<usize>,
    vocabulary: Option<usize>,
    batch: usize,
    sequence: usize,
    framework: Option<String>,
    precision: String,
    flash: bool,
    measured_step: Option<f64>,
    tokens: Option<f64>,
    crash_every: Option<f64>,
    checkpoint_time: Option<f64>,
    restart_delay: f64,
    gpu: String,
    figures: Figures,
    attention_share: Option<f64>,
    gpus: Vec<usize>,
    network: NetworkChoice,
    sites: usize,
    site_latency: f64,
    site_bandwidth: f64,
    sync_every: usize,
    stragglers: Vec<(usize, f64)>,
    noise: Option<f64>,
    seed: u64,
    tensor: Option<usize>,
    sequence_parallel: Option<bool>,
    context: Option<usize>,
    expert: Option<usize>,
    pipeline: Option<usize>,
    interleave: Option<usize>,
    sharding: Option<String>,
    micro_batch: Option<usize>,
    recompute: Option<String>,
}

#[pyfunction]
pub fn search_layouts(py: Python<'_>, request: Request) -> PyResult<String> {
    let job = request.workload()?;
    let fixed = request.fixed()?;
    let clusters = request.gpus.iter().map(|&gpus| request.machines(gpus));
    let clusters = clusters.collect::<PyResult<Vec<_>>>()?;
    let plan = py.detach(|| plan::search(&job, &clusters, fixed, |_| {})).map_err(refusal)?;
    let answer = json!({"rows": plan.predictions, "shortfalls": plan.shortfalls, "accuracy": job.accuracy()});
    Ok(answer.to_string())
}

impl Request {
    fn workload(&self) -> PyResult<Workload> {
        let Self { layers, hidden, heads, kv_heads, ffn, vocabulary, .. } = *self;
        let sizes = Sizes { layers, hidden, heads, kv_heads, ffn, vocabulary };
        let of_config = |error| PyValueError::new_err(format!("config: {error}").replace('`', ""));
        let model = match &self.config {
            Some(json) => Transformer::from_config(json, sizes).map_err(of_config)?,
            None => Transformer::gpt(sizes, self.sequence).map_err(refusal)?,
        };
        let gpu = self.figures.replace_in(Preset::named(&self.gpu).map_err(refusal)?.gpu);
        let mut job = Workload::new(model, gpu, self.batch, self.sequence);
        job.framework =
            self.framework.as_deref().map(Framework::named).transpose().map_err(refusal)?;
        job.precision = one_of("precision", &self.precision, Precision::ALL)?;
        job.attention_share = self.attention_share;
        job.flash = self.flash;
        job.sync_every = self.sync_every;
        job.tokens = self.tokens;
        if let (Some(step), Some(&gpus)) = (self.measured_step, self.gpus.first()) {
            job.measured = Some(Measured { gpus, step: duration("measured_step", step)? });
        }
        if let (Some(every), Some(checkpoint)) = (self.crash_every, self.checkpoint_time) {
            job.crashes = Some(Crashes {
                every: duration("crash_every", every)?,
                checkpoint: duration("checkpoint_time", checkpoint)?,
                restart: duration("restart_delay", self.restart_delay)?,
            });
        }
        Ok(job)
    }

    fn fixed(&self) -> PyResult<Fixed> {
        let sharding = self.sharding.as_ref().map(|name| one_of("sharding", name, Sharding::ALL));
        let recompute =
            self.recompute.as_ref().map(|name| one_of("recompute", name, Recompute::ALL));
        Ok(Fixed {
            tensor: self.tensor,
            sequence_parallel: self.sequence_parallel,
            context: self.context,
            expert: self.expert,
            pipeline: self.pipeline,
            interleave: self.interleave,
            sharding: sharding.transpose()?,
            micro_batch: self.micro_batch,
            recompute: recompute.transpose()?,
        })
    }

    fn machines(&self, gpus: usize) -> PyResult<Machines> {
        let site = gpus.div_ceil(self.sites.max(1));
        let mut network = self.network.resolve(site)?;
        if self.sites > 1 {
            let latency = duration("site_latency", self.site_latency)?;
            network = network.sites(site, Link::new(latency, self.site_bandwidth));
        }
        let mut machines = Machines::new(gpus, network);
        machines.sites = self.sites;
        machines.stragglers.extend(self.stragglers.iter().filter(|&&(rank, _)| rank < gpus));
        machines.noise = self.noise.map(Noise::log_normal);
        machines.seed = self.seed;
        Ok(machines)
    }
}

fn one_of<T: Copy + Debug>(what: &str, name: &str, kinds: &[T]) -> PyResult<T> {
    let kind = kinds.iter().find(|kind| format!("{kind:?}").eq_ignore_ascii_case(name));
    kind.copied().ok_or_else(|| {
        let kinds = format!("{kinds:?}").to_lowercase();
        PyValueError::new_err(format!("{what} is {name:?}; it must be one of {kinds}"))
    })
}
