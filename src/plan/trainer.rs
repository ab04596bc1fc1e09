//! One training step of a transformer, as one GPU makes it. The calls are those of a real trainer
//! with data, tensor and pipeline parallelism; `spend` stands for the arithmetic, and `scaled`
//! payloads for the tensors.

use std::time::Duration;

use super::computing::{self, Chunk};
use super::grid::Group;
use super::schedule::{self, Direction, Pass};
use super::traffic::{GroupCall, LayoutTraffic};
use super::{Layout, Machines, Workload};
use crate::{Op, Result, Worker};

/// What all GPUs know of the step.
pub struct Script<'a> {
    pub job: &'a Workload,
    pub machines: &'a Machines,
    pub layout: Layout,
    pub chunks: Vec<Chunk>,
    pub traffic: LayoutTraffic,
    pub detail: Fidelity,
    /// This says for each replica whether it runs its passes. One that does not is the twin of one that does,
    /// and takes part only in the traffic between replicas, which waits for the slowest anyway.
    pub is_active: Vec<bool>,
}

/// How many of the real calls are made one by one.
#[derive(Clone, Copy, PartialEq)]
pub enum Fidelity {
    EveryLayer,
    /// The layers of a chunk make each kind of call together.
    EveryChunk,
    /// The calls are those of `EveryChunk`, but between the first micro-batch and the last, the
    /// traffic between replicas is not made but slept through.
    Ends,
}

/// Where one GPU's time went.
#[derive(Default)]
pub struct TimeSpent {
    pub start: Duration,
    /// The end of the step, before any averaging between sites.
    pub end: Duration,
    pub computing_or_data: Duration,
    pub tensor: Duration,
    pub pipeline: Duration,
}

struct GpuTrainer<'a> {
    w: &'a Worker,
    step: &'a Script<'a>,
    groups: Vec<(Group, Worker)>,
    stage: usize,
    is_active: bool,
    /// Whether the present pass makes its calls to other replicas; see [`Fidelity::Ends`].
    calls_replicas: bool,
    spent: TimeSpent,
}

pub async fn train(w: &Worker, step: &Script<'_>) -> Result<TimeSpent> {
    let Script { job, layout, traffic, .. } = step;
    let mut groups = Vec::new();
    for group in traffic.groups() {
        groups.push((group, layout.grid.join(w, group).await?.named(purpose(group))));
    }
    let site = layout.grid.join(w, Group::WholeSite).await?.named(purpose(Group::WholeSite));
    let stage = layout.grid.place(w.rank()).stages;
    let is_active = step.is_active[layout.grid.replica(w.rank())];
    let spent = TimeSpent { start: w.now(), ..TimeSpent::default() };
    let mut trainer = GpuTrainer { w, step, groups, stage, is_active, calls_replicas: true, spent };

    for pass in schedule::passes(*layout, stage) {
        trainer.pass(pass).await?;
    }

    // Clipping needs the norm of the whole gradient. In a pipeline, the wait for it is the end of
    // the bubble.
    let passes_end = w.now();
    site.allreduce(&mut 0f32, Op::Sum).await?;
    let counted_from = if layout.grid.stages == 1 { passes_end } else { w.now() };
    w.spend(Duration::from_secs_f64(computing::update(job, layout, stage))).await;
    trainer.spent.computing_or_data += w.now() - counted_from;
    trainer.spent.end = w.now();

    trainer.transfer(traffic.sync, 1).await?;
    Ok(trainer.spent)
}

impl GpuTrainer<'_> {
    async fn pass(&mut self, pass: Pass) -> Result<()> {
        let Script { chunks, traffic, detail, .. } = self.step;
        let is_end = pass.is_first || pass.is_last;
        self.calls_replicas = is_end || *detail != Fidelity::Ends;
        if !self.is_active && !self.calls_replicas {
            return Ok(());
        }
        let (from, to) = match pass.direction {
            Direction::Forward => (pass.chunk.checked_sub(1), Some(pass.chunk + 1)),
            Direction::Backward => (Some(pass.chunk + 1), pass.chunk.checked_sub(1)),
        };
        self.exposed(traffic.before_layer(pass)).await?;
        if let Some(from) = self.holder(from) {
            self.receive(from, pass).await?;
        }

        let layers = chunks[pass.chunk].layers;
        let block = if *detail == Fidelity::EveryLayer { 1 } else { layers };
        for done in (0..layers).step_by(block) {
            self.compute(pass, done, block).await?;
            self.join_tensors(block * traffic.joins_per_layer(pass.direction)).await?;
        }

        if let Some(to) = self.holder(to) {
            let sent = self.w.now().as_nanos() as u64;
            let link = self.w.scaled(traffic.message_bytes / size_of_val(&sent) as f64);
            link.send(to, pass.direction as u32, sent).await?;
        }
        self.exposed(traffic.after_layer(pass)).await
    }

    /// Computes the `block` layers that follow those that are `done`. While a layer computes, the
    /// next one's weights come and the last one's gradients go.
    async fn compute(&mut self, pass: Pass, done: usize, block: usize) -> Result<()> {
        let Self { w, step: Script { traffic, chunks, .. }, .. } = *self;
        let chunk = &chunks[pass.chunk];
        let start = w.now();
        let layer = chunk.seconds[pass.direction as usize] / chunk.layers as f64;
        let mut seconds = block as f64 * layer;
        // A whole chunk must not hide more traffic than its layers would one by one.
        let hiding_nothing = traffic.hiding_nothing(pass, layer);
        if self.is_active && block > 1 && hiding_nothing < 2.0 * layer {
            w.spend(Duration::from_secs_f64(hiding_nothing)).await;
            seconds -= hiding_nothing;
        }
        let work = self.is_active.then(|| w.spend(Duration::from_secs_f64(seconds)));
        self.transfer(traffic.before_layer(pass), block.min(chunk.layers - done - 1)).await?;
        self.transfer(traffic.after_layer(pass), block - usize::from(done == 0)).await?;
        if let Some(work) = work {
            work.await;
        }
        self.spent.computing_or_data += w.now() - start;
        Ok(())
    }

    /// Nothing hides tensor parallelism's traffic: the next product needs its result.
    async fn join_tensors(&mut self, joins: usize) -> Result<()> {
        let start = self.w.now();
        let joins = if self.is_active { joins } else { 0 };
        let together = if self.step.detail == Fidelity::EveryLayer { 1 } else { joins.max(1) };
        for _ in 0..joins / together {
            self.transfer(self.step.traffic.tensor.iter().copied(), together).await?;
        }
        self.spent.tensor += self.w.now() - start;
        Ok(())
    }

    /// The rank that has this chunk in the same pipeline, if there is such a chunk to exchange with.
    fn holder(&self, chunk: Option<usize>) -> Option<usize> {
        let grid = self.step.layout.grid;
        let chunk = chunk.filter(|&chunk| self.is_active && chunk < self.step.chunks.len())?;
        let first = self.w.rank() - self.stage * grid.stage_size();
        Some(first + chunk % grid.stages * grid.stage_size())
    }

    /// A message holds the time when it was sent. Waiting until then is the bubble, not traffic.
    async fn receive(&mut self, from: usize, pass: Pass) -> Result<()> {
        let start = self.w.now();
        let sent = Duration::from_nanos(self.w.recv(from, pass.direction as u32).await?);
        self.spent.pipeline += self.w.now() - start.max(sent);
        Ok(())
    }

    /// Data-parallel traffic at either end of a pass, with no computing to hide behind.
    async fn exposed(&mut self, transfers: impl IntoIterator<Item = GroupCall>) -> Result<()> {
        let start = self.w.now();
        self.transfer(transfers, 1).await?;
        self.spent.computing_or_data += self.w.now() - start;
        Ok(())
    }

    /// Makes each transfer `times` over, in one call. That must not save the latency of the others,
    /// so it lasts at least as long as they all would.
    async fn transfer(&self, all: impl IntoIterator<Item = GroupCall>, times: usize) -> Result<()> {
        for transfer in all.into_iter().filter(|_| times > 0) {
            let group = self.groups.iter().find(|(group, _)| *group == transfer.group);
            let (_, group) = group.expect("every group with traffic was joined");
            let end = self.w.now() + Duration::from_secs_f64(times as f64 * transfer.seconds);
            let is_made = self.calls_replicas || transfer.group == Group::Tensor;
            if is_made {
                transfer.collective.call(group, times as f64 * transfer.bytes).await?;
            }
            if (times > 1 || !is_made) && self.is_active && end > self.w.now() {
                self.w.sleep(end - self.w.now()).await;
            }
        }
        Ok(())
    }
}

/// What a trace calls the group's traffic.
fn purpose(group: Group) -> &'static str {
    match group {
        Group::Tensor => "activations",
        Group::Shards => "shards",
        Group::Copies | Group::CopiesAndSites => "gradients",
        Group::Sites => "weights",
        Group::WholeSite => "gradient norm",
    }
}
