//! A hostile schedule's faults, each keyed by what it hits: drawn from the seed, or taken from a list.

use rustc_hash::FxHashMap;

use super::draws::Draws;
use crate::protocol::{Address, CallId, Caller, Envelope, ToShard, ToWorker, WorkerId};
use crate::settings::{Fault, Faults, Nanos, Settings, Stage, Target};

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
