//! The crashes that a test plans.

use std::fmt;
use std::time::Duration;

/// A planned crash of one worker, for [`Cluster::crash`](crate::Cluster::crash).
///
/// `Debug` prints it as the call that makes it. Its `rank` is one of the whole run.
///
/// ```
/// use trainyard::{Cluster, Crash, Op};
///
/// let cluster = Cluster::simulated(3).crash(Crash::after_call(1, 0));
/// let run = cluster.run(async |w| w.allreduce_owned(w.rank(), Op::Sum).await)?;
/// assert_eq!((run.outputs(), run.workers()[1].restarts), (&[3, 3, 3][..], 1));
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Crash {
    pub(crate) rank: usize,
    pub(crate) trigger: Trigger,
    pub(crate) is_for_good: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trigger {
    AtCall(u64),
    AfterCall(u64),
    AtReturn,
    AtTime(Duration),
    AtVersion { version: u64, collective: u64, incarnation: u32 },
}

impl Crash {
    fn new(rank: usize, trigger: Trigger) -> Self {
        Crash { rank, trigger, is_for_good: false }
    }

    /// Just before the worker's call number `call`, from 0, in its first life.
    pub fn at_call(rank: usize, call: u64) -> Self {
        Crash::new(rank, Trigger::AtCall(call))
    }

    /// Just after the worker's call number `call`, from 0, has left, in its first life.
    pub fn after_call(rank: usize, call: u64) -> Self {
        Crash::new(rank, Trigger::AfterCall(call))
    }

    /// When its trainer returns `Ok`.
    pub fn at_return(rank: usize) -> Self {
        Crash::new(rank, Trigger::AtReturn)
    }

    /// At this time since the run began. On threads, at the trainer's first `await` from then on.
    pub fn at_time(rank: usize, time: Duration) -> Self {
        Crash::new(rank, Trigger::AtTime(time))
    }

    /// Rabit's `mock=rank,version,seqno,ndeath`: on entering collective number `collective`, from
    /// 0, after the load or checkpoint that gave `version`, when the worker has crashed `life`
    /// times.
    ///
    /// `checkpoint` and replayed collectives count; those of the set-up do not.
    pub fn at_version(rank: usize, version: u64, collective: u64, life: u32) -> Self {
        Crash::new(rank, Trigger::AtVersion { version, collective, incarnation: life })
    }

    /// The worker that crashes.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// For a crash at a call, the call's number and whether the crash comes after it.
    pub fn call(&self) -> Option<(u64, bool)> {
        match self.trigger {
            Trigger::AtCall(call) => Some((call, false)),
            Trigger::AfterCall(call) => Some((call, true)),
            Trigger::AtReturn | Trigger::AtTime(_) | Trigger::AtVersion { .. } => None,
        }
    }

    /// The worker never returns. Under [`Restart`](crate::Recovery::Restart) the job goes on with one
    /// worker fewer, renumbered from 0, which needs [`allow_resize`](crate::Cluster::allow_resize).
    /// A survivor keeps its place in the network, its slowdown and its planned crashes. Under
    /// [`Replay`](crate::Recovery::Replay) this is `InvalidInput`.
    #[must_use]
    pub fn for_good(self) -> Self {
        Crash { is_for_good: true, ..self }
    }
}

impl fmt::Debug for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank;
        match self.trigger {
            Trigger::AtCall(call) => write!(f, "Crash::at_call({rank}, {call})"),
            Trigger::AfterCall(call) => write!(f, "Crash::after_call({rank}, {call})"),
            Trigger::AtReturn => write!(f, "Crash::at_return({rank})"),
            Trigger::AtTime(time) => write!(f, "Crash::at_time({rank}, {time:?})"),
            Trigger::AtVersion { version, collective, incarnation: life } => {
                write!(f, "Crash::at_version({rank}, {version}, {collective}, {life})")
            }
        }?;
        f.write_str(if self.is_for_good { ".for_good()" } else { "" })
    }
}
