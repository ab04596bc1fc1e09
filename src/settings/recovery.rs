//! What follows a crash.

/// What follows a planned or random crash, for [`Cluster::recovery`](crate::Cluster::recovery).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// Rabit's style: that worker alone restarts, and is replayed. The others wait wherever they need
    /// it. No launcher does this, so a trainer that passes may still fail to resume under `mpirun`.
    Replay,
    /// What a launcher does. Every trainer is dropped, and after the restart delay all start from
    /// the top, exactly as a new run with a `checkpoint_dir` would: the set-up runs again, and tables
    /// and messages are those of the last checkpoint. It needs no directory, keeps no replies, and
    /// accepts any trainer that resumes from disk.
    ///
    /// `now`, `elapsed` and the statistics span all attempts, and every worker counts a restart.
    /// A series keeps what was recorded up to the checkpoint that an attempt starts from.
    /// [`Crash::at_call`](crate::Crash::at_call) and `after_call` count in the first attempt.
    #[default]
    Restart,
    /// The others go on. Once the crash is noticed, each collective of a world that holds the worker
    /// returns [`WorkerLost`](crate::ErrorKind::WorkerLost), to all living members or to none, with
    /// buffers intact. So does a send to it, and a receive from it that no message is on its way to.
    ///
    /// After the restart delay the worker starts from the top, without replay, and rejoins through
    /// [`Worker::regroup`](crate::Worker::regroup). The run ends when the living members of the
    /// newest world have finished; a worker that is still waiting to rejoin then has no output.
    /// `docs/recovery.md` has the rules for tables and checkpoints.
    Regroup,
}
