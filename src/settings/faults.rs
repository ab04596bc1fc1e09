//! A hostile schedule as data, so that one fault can be left out and the others stay where they are.

use std::sync::Arc;

/// Where a simulated run's late messages and slow costs come from.
#[derive(Clone, Debug, Default)]
pub(crate) enum Faults {
    #[default]
    None,
    /// The seed draws them, as for `explore`.
    Drawn,
    /// The seed draws them, and the run's output lists them.
    Recorded,
    /// There are only these, which also stand in for random crashes.
    Listed(Arc<[Fault]>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fault {
    pub target: Target,
    /// How much longer than usual it takes, which may be negative. For a crash, the time since the start.
    pub nanos: f64,
}

/// What a fault hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub rank: usize,
    /// The number of one of that worker's calls or delays, unless the stage says otherwise.
    pub number: u64,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    /// The message to this shard, or with 0 to a worker.
    Request(usize),
    /// The message from this shard.
    Answer(usize),
    /// The news that a collective has ended.
    Conclusion,
    Cost,
    /// A returned worker tells a shard that it has finished. The number counts such messages.
    Leaving,
    /// The number is the incarnation.
    Crash,
}
