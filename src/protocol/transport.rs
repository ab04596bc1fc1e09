//! The seam between the actors and an engine.

use super::{CallId, Envelope, Signature, ToCoordinator, ToWorker};
use crate::error::Error;
use crate::settings::Nanos;

/// Everything that an actor can ask of the engine that it runs on.
///
/// Envelopes from one actor to another by the same kind of [`Route`] keep their order.
pub(crate) trait Transport: Send + Sync {
    fn now(&self) -> Nanos;

    fn processor_name(&self, rank: usize) -> String;

    fn post(&self, envelope: Envelope, route: Route);

    /// Posts bookkeeping to a worker.
    fn tell(&self, rank: usize, message: ToWorker) {
        self.post(Envelope::Worker(rank, message), Route::Direct);
    }

    fn tell_coordinator(&self, message: ToCoordinator) {
        self.post(Envelope::Coordinator(message), Route::Direct);
    }

    /// Ends a collective: each worker gets its reply once the data has moved.
    fn conclude(&self, _: Movement, replies: Vec<(usize, ToWorker)>) {
        replies.into_iter().for_each(|(rank, reply)| self.tell(rank, reply));
    }

    /// Delivers `envelope` at the time `at`.
    fn set_timer(&self, at: Nanos, envelope: Envelope) -> Timer;

    /// A timer for a crash, which does not keep a run from counting as deadlocked.
    fn set_fuse(&self, at: Nanos, envelope: Envelope) -> Timer;

    fn cancel(&self, timer: Timer);

    /// Draws how long a worker that starts now lives before a random crash, if there are any.
    fn time_to_crash(&self) -> Option<Nanos> {
        None
    }

    /// The worker has crashed, so its processor is free.
    fn halt(&self, _rank: usize) {}

    /// Has the worker's processor spend `cost` and run `job`, then sends it `Worked`.
    fn work(&self, rank: usize, token: Token, cost: Nanos, job: Option<Job>);

    /// Whether something is due that cannot happen until simulated time moves.
    fn has_later_event(&self) -> bool {
        false
    }

    /// Notes a step, in the order of all workers' steps.
    fn journal(&self, _: Step) {}

    /// The worker has returned, and all that it sent has arrived.
    fn retire(&self, rank: usize);

    /// Ends the run, with this cause unless there is an earlier one.
    fn fail(&self, error: Error);

    /// Notes a cause whose wording may still improve. A later one replaces it; `fail` does not.
    fn suspect(&self, error: Error);

    fn has_stopped(&self) -> bool;
}

/// How an envelope travels. Only the simulator tells the two apart.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Route {
    /// Bookkeeping, which takes no time.
    Direct,
    Network {
        from: Port,
        bytes: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Port {
    Worker(usize),
    /// Where this shard of every table lives.
    Server(usize),
}

/// The traffic of a collective.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Movement {
    pub pattern: Pattern,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Pattern {
    Meeting,
    Allreduce,
    Broadcast,
    /// An allgather or a reduce-scatter.
    Gather,
    Alltoall,
}

/// A timer's time, and its place among those of that time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timer(pub Nanos, pub u64);

/// A call or a delay, as two runs are compared by it.
#[derive(Debug, PartialEq)]
pub(crate) struct Step {
    pub rank: usize,
    pub at: Nanos,
    pub call: Signature,
    pub digest: u64,
}

/// Names a delay. A replay repeats the id, so the life tells a stale end from a fresh one.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Token {
    pub call: CallId,
    pub life: u32,
}

/// The work of a `compute`. It catches its own panic, and returns the message.
pub(crate) type Job = Box<dyn FnOnce() -> Option<String> + Send>;

/// The state of a shard or of the coordinator: it takes a message and posts what follows from it.
pub(crate) trait Rules: Send + Unpin + 'static {
    type Message: Send + 'static;

    fn receive(&mut self, message: Self::Message, transport: &dyn Transport);

    /// Roughly the bytes that handling `message` touches.
    fn work(message: &Self::Message) -> usize;
}
