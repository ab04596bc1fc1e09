//! The one stream of events. It feeds the statistics, the series, the timeline with its trace, and
//! the journal of `check_determinism`.

use crate::protocol::{CallId, Operation, Signature, Verb};

#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    /// The trainer has started a call or a delay, or repeats one in a replay.
    Started(CallId, &'a Signature),
    /// It is really carried out, with this data.
    Submitted(CallId, &'a Signature, &'a Operation<'a>),
    /// The trainer has taken its reply, or dropped it.
    Closed(CallId, Verb),
    /// A `spend` or a `compute` has ended, whether or not the trainer still waits for it.
    Worked(CallId),
    /// So many bytes of payload were handed to a call.
    Sent(u64),
    Received(u64),
    /// The messages that have arrived and that the trainer has not taken now count as so many bytes.
    Unreceived(u64),
    Recorded {
        series: &'a str,
        step: u64,
        value: f64,
    },
    /// The trainer's own code starts or stops running.
    Polling(bool),
    Crashed,
    /// Its trainer is dropped, because another's crash restarts the job.
    Stopped,
    /// The trainer calls for the checkpoint of this version, from which the job may restart.
    Checkpointing(u64),
    /// The job restarts from the checkpoint of this version, or with 0 from the start.
    RolledBack(u64),
    Restarted,
    /// The worker has no more to do, and its time no longer counts.
    Retired,
}
