//! The hostile schedules of `explore`: who is late, who is slow, and how erratic. Each fault is keyed by
//! what it hits, and is drawn from the seed or taken from a list.

use rustc_hash::FxHashMap;

use super::random::{Random, Stream};
use crate::protocol::{Address, CallId, Caller, Envelope, ToShard, ToWorker, WorkerId};
use crate::settings::{Fault, Faults, Nanos, Noise, Settings, Stage, Target};

pub(super) struct Hostility {
    source: FaultSource,
    /// How many messages each worker has sent to say that it has returned.
    leavings: FxHashMap<WorkerId, u64>,
}

#[expect(clippy::large_enum_variant, reason = "a run has one")]
enum FaultSource {
    /// The faults are drawn from the seed. The list holds those so far, if they are recorded.
    Drawn(Draws, Option<Vec<Fault>>),
    Listed(FxHashMap<Target, f64>),
}

impl Hostility {
    pub fn new(settings: &Settings) -> Option<Hostility> {
        let source = match &settings.faults {
            Faults::None => return None,
            Faults::Drawn => FaultSource::Drawn(Draws::new(settings), None),
            Faults::Recorded => FaultSource::Drawn(Draws::new(settings), Some(Vec::new())),
            Faults::Listed(faults) => FaultSource::Listed(
                faults.iter().map(|fault| (fault.target, fault.nanos)).collect(),
            ),
        };
        Some(Hostility { source, leavings: FxHashMap::default() })
    }

    pub fn into_faults(self) -> Vec<Fault> {
        if let FaultSource::Drawn(_, Some(faults)) = self.source { faults } else { Vec::new() }
    }

    /// Roughly how many times longer the run is, so that random crashes can be as much rarer.
    pub fn stretch(&self) -> f64 {
        if let FaultSource::Drawn(draws, _) = &self.source { draws.stretch() } else { 1.0 }
    }

    /// The time that `target` takes in place of the `usual`.
    fn hit(&mut self, target: Target, usual: f64, draw: impl FnOnce(&mut Draws) -> f64) -> f64 {
        match &mut self.source {
            FaultSource::Listed(faults) => (usual + faults.get(&target).unwrap_or(&0.0)).max(0.0),
            FaultSource::Drawn(draws, recorded) => {
                let time = draw(draws);
                if let Some(faults) = recorded.as_mut().filter(|_| time != usual) {
                    faults.push(Fault { target, nanos: time - usual });
                }
                time
            }
        }
    }

    /// A message's latency. A worker's delay holds for what it sends, and for what servers send it.
    /// A worker among the `ends` is given by its place in the cluster, which may differ from its rank.
    pub fn message(&mut self, ends: (Address, Address), envelope: &Envelope, usual: f64) -> f64 {
        let (place, shard) = match ends {
            (Address::Worker(place), Address::Server(shard))
            | (Address::Server(shard), Address::Worker(place)) => (place, shard),
            (Address::Worker(place), _) => (place, 0),
            _ => return usual,
        };
        let target = match envelope {
            Envelope::Shard(_, ToShard::Finish { caller, wants_receipt: false, .. }) => {
                let count =
                    self.leavings.entry(caller.worker).and_modify(|count| *count += 1).or_default();
                Target { rank: caller.worker.index(), number: *count, stage: Stage::Leaving }
            }
            Envelope::Shard(_, ToShard::Finish { caller, .. })
            | Envelope::Worker(_, ToWorker::Message { sender: caller, .. }) => {
                target(*caller, Stage::Request(shard))
            }
            Envelope::Shard(_, ToShard::Add(add)) => target(add.caller, Stage::Request(shard)),
            Envelope::Shard(_, ToShard::Read(read)) => target(read.caller, Stage::Request(shard)),
            Envelope::Worker(worker, message) => {
                target(Caller { worker: *worker, call: answered(message) }, Stage::Answer(shard))
            }
            _ => return usual,
        };
        self.hit(target, usual, |draws| draws.latency(place.index(), usual))
    }

    /// How much later than usual a member hears that its collective has ended.
    pub fn lateness(
        &mut self,
        (worker, place): (WorkerId, usize),
        reply: &ToWorker,
        usual: f64,
    ) -> Nanos {
        let target = target(Caller { worker, call: answered(reply) }, Stage::Conclusion);
        self.hit(target, 0.0, |draws| (draws.latency(place, usual) - usual).round().max(0.0))
            as Nanos
    }

    /// The time that a `spend` or a `compute` takes. `slowed` gives that time for a slowdown.
    pub fn cost(
        &mut self,
        (caller, place): (Caller, usize),
        slowed: impl Fn(f64) -> Nanos,
    ) -> Nanos {
        let draw = |draws: &mut Draws| slowed(draws.slowdown(place)) as f64;
        self.hit(target(caller, Stage::Cost), slowed(1.0) as f64, draw) as Nanos
    }

    /// The time until a random crash, for which the run has `drawn` this.
    pub fn uptime(&mut self, worker: WorkerId, incarnation: u32, drawn: f64) -> Option<f64> {
        let target =
            Target { rank: worker.index(), number: incarnation.into(), stage: Stage::Crash };
        Some(self.hit(target, 0.0, |_| drawn)).filter(|&time| time > 0.0)
    }
}

fn target(Caller { worker, call }: Caller, stage: Stage) -> Target {
    Target { rank: worker.index(), number: call.number, stage }
}

fn answered(message: &ToWorker) -> CallId {
    match message {
        ToWorker::Reply { call, .. }
        | ToWorker::Answer { call, .. }
        | ToWorker::Receipt(call, _) => *call,
        _ => CallId::NONE,
    }
}

/// A late worker's messages are late by multiples of at least this many nanoseconds, so that an
/// ideal network has races too.
const LEAST_LATENCY: f64 = 25_000.0;
const MOST_DELAY: f64 = 1e6;
/// This is lower than the greatest delay, because a worker that polls for a slow one makes a call
/// each time, and the run would take too long to simulate.
const MOST_SLOWDOWN: f64 = 1e4;
const LONGEST_PAUSE: f64 = 1e3;

pub(crate) struct Draws {
    workers: Vec<WorkerFactors>,
    spread: Option<Noise>,
    /// The share of messages and costs that meet a pause.
    pauses: f64,
    random: Random,
}

struct WorkerFactors {
    delay: f64,
    slowdown: f64,
}

impl Draws {
    pub(crate) fn new(settings: &Settings) -> Draws {
        let mut random = Random::new(settings.seed, Stream::Hostility);
        let spread = random.pick([None, Some(0.5), Some(2.0)]).map(Noise::log_normal);
        let pauses = random.pick([0.0, 0.02, 0.2]);
        let factors = |_| {
            let delay = if random.chance(0.5) { random.log_uniform(MOST_DELAY) } else { 1.0 };
            let most = random.pick([1.0, 1.0, 1.0, 1.0, 10.0, 10.0, 10.0, MOST_SLOWDOWN]);
            WorkerFactors { delay, slowdown: random.log_uniform(most) }
        };
        Draws { workers: (0..settings.workers).map(factors).collect(), spread, pauses, random }
    }

    fn draw_variation(&mut self) -> f64 {
        let is_paused = self.random.chance(self.pauses);
        let pause = if is_paused { self.random.log_uniform(LONGEST_PAUSE) } else { 1.0 };
        pause * self.random.factor(self.spread.as_ref())
    }

    /// The latency of one of this worker's messages, in place of the `usual`.
    pub(super) fn latency(&mut self, rank: usize, usual: f64) -> f64 {
        let factor = self.workers[rank].delay * self.draw_variation();
        factor * if factor > 1.0 { usual.max(LEAST_LATENCY) } else { usual }
    }

    /// The factor on one of this worker's costs.
    pub(super) fn slowdown(&mut self, rank: usize) -> f64 {
        self.workers[rank].slowdown * self.draw_variation()
    }

    /// Roughly how many times longer the run is, so that random crashes can be as much rarer.
    pub(super) fn stretch(&self) -> f64 {
        let factors = self.workers.iter().flat_map(|factors| [factors.delay, factors.slowdown]);
        let worst = factors.fold(1.0, f64::max);
        worst * (1.0 + self.pauses * LONGEST_PAUSE / libm::log(LONGEST_PAUSE))
    }

    /// The schedule in words, a line each for the things that matter most.
    pub(crate) fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (rank, times) in worst(self.workers.iter().map(|factors| factors.delay)) {
            lines.push(format!("rank {rank} was late: its messages took {times} times as long"));
        }
        for (rank, times) in worst(self.workers.iter().map(|factors| factors.slowdown)) {
            lines.push(format!("rank {rank} was slow: it computed {times} times as long"));
        }
        if self.spread.is_some() {
            lines.push("the times of messages and costs varied at random".to_owned());
        }
        if self.pauses > 0.0 {
            lines.push(format!("{}% of messages and costs met a long pause", self.pauses * 100.0));
        }
        if lines.is_empty() { vec!["nobody was late or slow".to_owned()] } else { lines }
    }
}

/// The few ranks whose factors are largest and worth a mention, each with its factor as text.
fn worst(factors: impl Iterator<Item = f64>) -> impl Iterator<Item = (usize, String)> {
    let mut ranks: Vec<_> = factors.enumerate().filter(|&(_, factor)| factor >= 1.1).collect();
    ranks.sort_by(|a, b| b.1.total_cmp(&a.1));
    let shown = |factor: f64| format!("{factor:.0$}", usize::from(factor < 10.0));
    ranks.into_iter().take(4).map(move |(rank, factor)| (rank, shown(factor)))
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn half_the_workers_are_late_and_each_order_of_magnitude_is_as_likely() {
        let draws = Draws::new(&Settings { workers: 12_000, ..Settings::default() });
        let mut decades = [0usize; 6];
        for factors in draws.workers.iter().filter(|factors| factors.delay != 1.0) {
            decades[factors.delay.log10() as usize] += 1;
        }
        // Four standard deviations.
        assert!(decades.iter().all(|count| count.abs_diff(1000) < 122), "{decades:?}");
    }
}
