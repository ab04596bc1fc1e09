//! One training step of a transformer, as one GPU makes it. The calls are those of a real trainer
//! with data, tensor, context, expert and pipeline parallelism; `spend` stands for the arithmetic,
//! and `scaled` payloads for the tensors.

use std::time::Duration;

use super::computing::{self, Chunk};
use super::fold::{Fold, Role};
use super::grid::Group;
use super::schedule::{self, Direction, Pass};
use super::traffic::{GroupCall, LayoutTraffic, StageTraffic};
use super::{Layout, Machines, Workload};
use crate::{Op, Result, Worker};

/// What all GPUs know of the step.
pub struct Script<'a> {
    pub job: &'a Workload,
    pub machines: &'a Machines,
    pub layout: Layout,
    pub chunks: Vec<Chunk>,
    pub traffic: LayoutTraffic,
    /// Whether the layers of a chunk make each kind of call together.
    pub joins_layers: bool,
    /// Without one, every GPU is a worker.
    pub fold: Option<Fold>,
}

/// Where one GPU's time went.
#[derive(Default)]
pub struct TimeSpent {
    pub start: Duration,
    /// The end of the step, before any averaging between sites.
    pub end: Duration,
    pub computing_or_data: Duration,
    /// There is one for each `Split`.
    pub joins: [Duration; 3],
    pub pipeline: Duration,
}

struct GpuTrainer<'a> {
    w: &'a Worker,
    step: &'a Script<'a>,
    traffic: &'a StageTraffic,
    stage: usize,
    peers: Peers<'a>,
    spent: TimeSpent,
}

/// Whom a worker makes its calls with.
enum Peers<'a> {
    Real(Vec<(Group, Worker)>),
    Folded { fold: &'a Fold, role: Role, stage: Worker, alone: Worker },
}

/// Gives nothing for a worker of a fold that has no role.
pub async fn train(w: &Worker, step: &Script<'_>) -> Result<Option<TimeSpent>> {
    let Script { job, layout, .. } = step;
    let (stage, peers, site) = match &step.fold {
        None => {
            let stage = layout.grid.stage_of(w.rank());
            let mut groups = Vec::new();
            for group in step.traffic.of_stage(stage).groups() {
                if groups.iter().all(|(known, _)| *known != group) {
                    groups.push((group, layout.grid.join(w, group).await?));
                }
            }
            let site = w.split(w.rank() / layout.grid.site_size()).await?;
            (stage, Peers::Real(groups), site.named("gradient norm"))
        }
        Some(fold) => {
            let role = fold.role(w.rank());
            let site = w.split(usize::from(role.is_some())).await?;
            let Some(role) = role else { return Ok(None) };
            let (stage, alone) = (site.split(role.stage).await?, site.split(w.rank()).await?);
            (role.stage, Peers::Folded { fold, role, stage, alone }, site)
        }
    };
    let traffic = step.traffic.of_stage(stage);
    let spent = TimeSpent { start: w.now(), ..TimeSpent::default() };
    let mut trainer = GpuTrainer { w, step, traffic, stage, peers, spent };

    for pass in schedule::passes(*layout, stage) {
        trainer.pass(pass).await?;
    }

    // Clipping needs the norm of the whole gradient. In a pipeline, the wait for it is the end of
    // the bubble.
    let passes_end = w.now();
    site.allreduce(&mut 0f32, Op::Sum).await?;
    let counted_from = if layout.pipeline == 1 { passes_end } else { w.now() };
    w.spend(Duration::from_secs_f64(computing::update(job, layout, stage))).await;
    trainer.spent.computing_or_data += w.now() - counted_from;
    trainer.spent.end = w.now();

    trainer.transfer(&traffic.syncs, 1).await?;
    Ok(Some(trainer.spent))
}

impl GpuTrainer<'_> {
    async fn pass(&mut self, pass: Pass) -> Result<()> {
        let Self { step, traffic, .. } = *self;
        let layers = step.chunks[pass.chunk].layers;
        let (from, to) = match pass.direction {
            Direction::Forward => (pass.chunk.checked_sub(1), Some(pass.chunk + 1)),
            Direction::Backward => (Some(pass.chunk + 1), pass.chunk.checked_sub(1)),
        };
        let exists = |chunk: &usize| *chunk < step.chunks.len();
        self.exposed(traffic.before_layer(pass), layers.min(1)).await?;
        if let Some(from) = from.filter(exists) {
            self.receive(from, pass).await?;
        }

        if layers == 0 {
            let start = self.w.now();
            let seconds = step.chunks[pass.chunk].seconds[pass.direction as usize];
            self.w.spend(Duration::from_secs_f64(seconds)).await;
            self.spent.computing_or_data += self.w.now() - start;
        }
        // Stages share an uplink, so it matters when each layer's gradients reach it.
        let crosses_sites = traffic.after_layer(pass).any(|call| call.timing.uplink > 0.0);
        let is_joined = step.joins_layers && !(crosses_sites && step.fold.is_some());
        let block = if is_joined { layers.max(1) } else { 1 };
        for done in (0..layers).step_by(block) {
            self.compute(pass, done, block).await?;
            self.join(pass.direction, block).await?;
        }

        if let Some(to) = to.filter(exists) {
            self.send(to, pass).await?;
        }
        self.exposed(traffic.after_layer(pass), layers.min(1)).await
    }

    /// Computes the `block` layers that follow those that are `done`. While a layer computes, the
    /// next one's weights come and the last one's gradients go.
    async fn compute(&mut self, pass: Pass, done: usize, block: usize) -> Result<()> {
        let Self { w, traffic, step, .. } = *self;
        let chunk = &step.chunks[pass.chunk];
        let start = w.now();
        let layer = chunk.seconds[pass.direction as usize] / chunk.layers as f64;
        let mut seconds = block as f64 * layer;
        // A whole chunk must not hide more traffic than its layers would one by one.
        let hiding_nothing = traffic.hiding_nothing(pass, layer);
        if block > 1 && hiding_nothing < 2.0 * layer {
            w.spend(Duration::from_secs_f64(hiding_nothing)).await;
            seconds -= hiding_nothing;
        }
        let work = w.spend(Duration::from_secs_f64(seconds));
        self.transfer(traffic.before_layer(pass), block.min(chunk.layers - done - 1)).await?;
        self.transfer(traffic.after_layer(pass), block - usize::from(done == 0)).await?;
        work.await;
        self.spent.computing_or_data += w.now() - start;
        Ok(())
    }

    /// Makes the calls whose results the products of so many `layers` wait for.
    async fn join(&mut self, direction: Direction, layers: usize) -> Result<()> {
        for join in &self.traffic.joins {
            let start = self.w.now();
            let times = layers * join.times[direction as usize];
            let together =
                if self.step.joins_layers || self.step.fold.is_some() { times } else { 1 };
            for _ in (0..times).step_by(together.max(1)) {
                self.transfer([&join.call], together).await?;
            }
            self.spent.joins[join.split as usize] += self.w.now() - start;
        }
        Ok(())
    }

    /// The rank that has this chunk in the same pipeline.
    fn holder(&self, chunk: usize) -> usize {
        let grid = self.step.layout.grid;
        let stage = chunk % grid.stages;
        match self.peers {
            Peers::Real(_) => {
                self.w.rank() - self.stage * grid.stage_size + stage * grid.stage_size
            }
            Peers::Folded { fold, role, .. } => fold.rank(stage, role.kind),
        }
    }

    /// A message holds the time when it was sent, and the earliest at which it can arrive.
    async fn send(&self, chunk: usize, pass: Pass) -> Result<()> {
        let Script { traffic, layout, .. } = self.step;
        let timing = traffic.messages[chunk.min(pass.chunk) % layout.pipeline];
        let (bytes, seconds) = match self.peers {
            Peers::Real(_) => (traffic.message_bytes, 0.0),
            Peers::Folded { role, .. } => (Fold::message_bytes(role, timing), timing.total),
        };
        let now = self.w.now();
        let times =
            [now, now + Duration::from_secs_f64(seconds)].map(|time| time.as_nanos() as u64);
        let link = self.w.scaled(bytes.max(1.0) / size_of_val(&times) as f64);
        link.send(self.holder(chunk), pass.direction as u32, times.to_vec()).await
    }

    /// Waiting until the message is sent is the bubble, not traffic.
    async fn receive(&mut self, chunk: usize, pass: Pass) -> Result<()> {
        let start = self.w.now();
        let times: Vec<u64> = self.w.recv(self.holder(chunk), pass.direction as u32).await?;
        self.sleep_until(Duration::from_nanos(times[1])).await;
        self.spent.pipeline += self.w.now() - start.max(Duration::from_nanos(times[0]));
        Ok(())
    }

    /// Data-parallel traffic at either end of a pass, with no computing to hide behind.
    async fn exposed(
        &mut self,
        calls: impl Iterator<Item = &GroupCall>,
        times: usize,
    ) -> Result<()> {
        let start = self.w.now();
        self.transfer(calls, times).await?;
        self.spent.computing_or_data += self.w.now() - start;
        Ok(())
    }

    /// Makes each call `times` over, in one.
    async fn transfer(
        &self,
        calls: impl IntoIterator<Item = &GroupCall>,
        times: usize,
    ) -> Result<()> {
        for call in calls.into_iter().filter(|_| times > 0) {
            match &self.peers {
                Peers::Real(groups) => {
                    let group = groups.iter().find(|(group, _)| *group == call.group);
                    let (_, group) = group.expect("every group with traffic was joined");
                    let end =
                        self.w.now() + Duration::from_secs_f64(times as f64 * call.timing.total);
                    call.make(group, times).await?;
                    // One call must not save the latency of the others.
                    if times > 1 {
                        self.sleep_until(end).await;
                    }
                }
                Peers::Folded { fold, role, stage, alone } => {
                    // A call between replicas starts when all kinds have come, and ends for all.
                    let replica = self.step.layout.grid.replica_size;
                    let meets =
                        fold.kinds() > 1 && (call.group.sites > 1 || call.group.span() > replica);
                    if meets {
                        stage.barrier().await?;
                    }
                    fold.wait(alone, *role, call.timing, times).await?;
                    if meets {
                        stage.barrier().await?;
                    }
                }
            }
        }
        Ok(())
    }

    async fn sleep_until(&self, end: Duration) {
        if end > self.w.now() {
            self.w.sleep(end - self.w.now()).await;
        }
    }
}
