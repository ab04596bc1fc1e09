//! The kinds of traffic that take different times.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A kind of traffic, with what its size means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pattern {
    /// No payload moves, as in a barrier.
    Meeting,
    /// The size is that of the vector.
    Allreduce,
    /// The size is that of the gathered whole.
    Allgather,
    /// The size is that of one worker's whole input.
    ReduceScatter,
    /// The size is that of all of one worker's parts, with the part that it keeps.
    Alltoall,
    /// The size is that of the root's buffer.
    Broadcast,
    /// One message of that size goes one way.
    Message,
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // It is called as a network's file calls it.
        self.serialize(f)
    }
}

/// The traffic of a collective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Traffic {
    pub pattern: Pattern,
    /// As [`Pattern`] says, except for an alltoall, whose parts may differ: there it is the most
    /// that any member sends to the others or receives from them.
    pub bytes: u64,
}

/// What the formulas take: a pattern, with its size as [`Pattern`] defines it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub pattern: Pattern,
    pub bytes: f64,
    pub algorithm: AllreduceAlgorithm,
}

impl Transfer {
    pub fn of(traffic: Traffic, workers: usize, algorithm: AllreduceAlgorithm) -> Transfer {
        let mut bytes = traffic.bytes as f64;
        if traffic.pattern == Pattern::Alltoall && workers > 1 {
            // The busiest member's traffic is taken to be spread evenly, with a like part for itself.
            bytes *= workers as f64 / (workers - 1) as f64;
        }
        Transfer { pattern: traffic.pattern, bytes, algorithm }
    }
}

/// The algorithm whose time a simulated allreduce takes. It never changes the values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllreduceAlgorithm {
    /// Whichever of the others is cheapest for the size and the worker count.
    #[default]
    Best,
    /// Everything goes to one server and comes back.
    Star,
    /// The data goes up a binomial tree and down again.
    Tree,
    /// A reduce-scatter and an allgather round a ring: the least traffic, the most steps.
    Ring,
    /// Pairs exchange whole buffers: the fewest steps.
    RecursiveDoubling,
    /// Recursive halving is followed by recursive doubling.
    Rabenseifner,
}
