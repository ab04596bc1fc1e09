//! What an actor's rules ask of the engine. Rules only list effects; an engine carries them out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ids::{Address, CallId, Caller, MeetingId, ShardId, WorkerId};
use super::message::{Envelope, ToCoordinator, ToShard, ToWorker};
use super::operation::ComputeJob;
use super::reply::Reply;
use super::signature::Site;
use super::snapshot::Checkpoint;
use super::verb::Verb;
use crate::error::Error;
use crate::network::Traffic;
use crate::settings::Nanos;

/// The rules of a shard or of the coordinator. They read no clock, do no I/O and wait for no other actor.
pub(crate) trait Rules: Send + Unpin + 'static {
    type Message: Send + 'static;

    /// Which actor this is, for the effects that it asks for.
    fn address(&self) -> Address;

    /// Whether `handle` looks at its `now`. Reading a real clock slows a small call.
    fn needs_time(&self) -> bool;

    fn handle(&mut self, now: Nanos, message: Self::Message, out: &mut Outbox);

    /// Roughly the bytes that handling `message` touches.
    fn work(message: &Self::Message) -> usize;
}

/// Effects, in the order in which they are to be carried out.
pub(crate) type Outbox = Vec<Effect>;

pub(crate) enum Effect {
    /// Envelopes from one actor to another by the same kind of route keep their order.
    Send(Envelope, Route),
    /// Ends a collective: each member gets its reply once the traffic has moved between them, or
    /// between the workers that are given.
    Conclude(Traffic, Vec<(WorkerId, ToWorker)>, Option<Arc<[usize]>>),
    /// Delivers the timer's message when its time has come.
    SetTimer(Timer, When),
    /// Does nothing if the timer is not set.
    CancelTimer(Timer),
    /// Has the worker's processor spend `cost` and run `job`, then sends the worker `Worked`.
    Work {
        caller: Caller,
        cost: Nanos,
        job: Option<ComputeJob>,
    },
    /// An incarnation began `at` that time. The engine sends it `Crash` at the `planned` time or at
    /// one that it draws, whichever is first. That wait does not put off a deadlock.
    Started {
        worker: WorkerId,
        incarnation: u32,
        at: Nanos,
        planned: Option<Nanos>,
    },
    /// The worker has crashed, so its processor is free and its wait for `Crash` is over.
    Crashed(WorkerId),
    /// A crash has been noticed, and the whole job is to start again.
    RestartJob,
    /// The collectives that the lost worker is in, and whose data is still moving, come to nothing.
    Abort(WorkerId),
    /// The worker's trainer has returned, and all that it sent has arrived.
    Retired,
    /// The worker has repeated itself this often with no time passing. That ends a simulation in
    /// which something is due later.
    Spinning(Box<Spinning>),
    /// The storage answers with `Written`.
    WriteCheckpoint(MeetingId, Box<Checkpoint>),
    /// The storage answers with `Loaded`.
    LoadCheckpoint(MeetingId),
    Warn(String),
    /// Notes a cause whose wording may still improve. A later one replaces it; `Fail` does not.
    Suspect(Error),
    /// Ends the run, with this cause unless there is an earlier one.
    Fail(Error),
    /// `Fail`, with a cause whose wording has to fetch pieces from other processes.
    Diagnose(Box<dyn FnOnce() -> Error + Send>),
}

impl Effect {
    /// A control message to a worker.
    pub fn to_worker(worker: WorkerId, message: ToWorker) -> Effect {
        Effect::Send(Envelope::Worker(worker, message), Route::Control)
    }

    /// The reply to a collective that moves no data.
    pub fn reply(Caller { worker, call }: Caller, reply: Reply) -> Effect {
        Effect::to_worker(worker, ToWorker::Reply { call, reply, bytes: 0 })
    }

    /// A control message to a shard.
    pub fn to_shard(shard: ShardId, message: ToShard) -> Effect {
        Effect::Send(Envelope::Shard(shard, message), Route::Control)
    }

    pub fn to_coordinator(message: ToCoordinator) -> Effect {
        Effect::Send(Envelope::Coordinator(message), Route::Control)
    }
}

/// How an envelope travels. Only the simulator tells the two apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    /// Bookkeeping, which takes no time.
    Control,
    /// Over the network, as so many bytes.
    Data(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Timer {
    Alarm(WorkerId, CallId),
    Notice(WorkerId),
    Restart(WorkerId),
    GiveUp(MeetingId),
}

impl Timer {
    pub fn envelope(self) -> Envelope {
        match self {
            Timer::Alarm(worker, call) => Envelope::Worker(worker, ToWorker::Alarm(call)),
            Timer::Notice(worker) => Envelope::Worker(worker, ToWorker::Noticed),
            Timer::Restart(worker) => Envelope::Worker(worker, ToWorker::Restart),
            Timer::GiveUp(meeting) => Envelope::Coordinator(ToCoordinator::GiveUp(meeting)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum When {
    At(Nanos),
    After(Nanos),
}

impl When {
    pub fn time(self, now: Nanos) -> Nanos {
        match self {
            When::At(time) => time,
            When::After(delay) => now.saturating_add(delay),
        }
    }
}

pub(crate) struct Spinning {
    pub worker: WorkerId,
    /// What it has done, such as `made 100,000 calls`.
    pub what: &'static str,
    pub last_call: Option<(Verb, Site)>,
}

/// An engine, as the actors' shells see it.
pub(crate) trait Host {
    fn now(&self) -> Nanos;

    /// Whether the run has failed.
    fn has_stopped(&self) -> bool {
        self.stop_flag().load(Ordering::SeqCst)
    }

    /// The flag behind `has_stopped`, for a worker, which looks at it several times in each call.
    fn stop_flag(&self) -> &Arc<AtomicBool>;

    fn processor_name(&self, worker: WorkerId) -> String;

    /// Carries out the effects that an actor has asked for, and leaves `effects` empty.
    fn apply(&self, from: Address, effects: &mut Outbox);
}
