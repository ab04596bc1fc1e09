//! The worker that the calling thread belongs to, and its sessions. A session lasts from a first
//! `Init` until each `Init` has had its matching end.
//!
//! A thread that `trainyard_launch` started is a worker of its own. Every other thread belongs to
//! the one worker that the process is.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::arguments::InitArguments;
use super::or_exit;
use super::run::{Connection, Handles, LocalWorkers};
use crate::exit::{at_exit, report};
use crate::settings::warn;
use crate::{Consistency, Updater, launcher};

pub const NO_SESSION: &str =
    "called before MV_Init or RabitInit, or after MV_ShutDown or RabitFinalize";

static PROCESS_WORKER: OnceLock<Arc<CWorker>> = OnceLock::new();
static HAS_THREAD_WORKERS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static THREAD_WORKER: OnceCell<Arc<CWorker>> = const { OnceCell::new() };
}

/// The C side of a worker. It keeps its rank from one session to the next.
struct CWorker {
    world: Arc<LocalWorkers>,
    rank: usize,
    session: Mutex<Option<InitSession>>,
}

impl CWorker {
    fn new(world: Arc<LocalWorkers>, rank: usize) -> Arc<CWorker> {
        Arc::new(CWorker { world, rank, session: Mutex::new(None) })
    }

    fn of_thread() -> Option<Arc<CWorker>> {
        // A program's exit handler may call in after the thread's locals are destroyed.
        THREAD_WORKER.try_with(|caller| caller.get().cloned()).ok().flatten()
    }

    fn current() -> Option<Arc<CWorker>> {
        CWorker::of_thread().or_else(|| PROCESS_WORKER.get().cloned())
    }

    /// The worker that the process is. The first call makes it.
    fn of_process(arguments: &InitArguments) -> Result<Arc<CWorker>> {
        let world = match PROCESS_WORKER.get() {
            Some(caller) => caller.world.clone(),
            None => LocalWorkers::of_process()?,
        };
        if world.size == 1 {
            launcher::check_started_alone(|name| arguments.lossy_value(name))?;
        }
        let make = || {
            // The newest handler runs first, so the run ends before MPI is finalised by the
            // handler that `LocalWorkers::of_process` registered.
            at_exit(end_session_at_exit);
            CWorker::new(world.clone(), world.first_rank)
        };
        Ok(PROCESS_WORKER.get_or_init(make).clone())
    }

    /// Tells the other workers that this one has finished, and waits until they have too.
    fn finish(&self, mut session: InitSession) -> Result<()> {
        match session.connection.take() {
            Some(connection) => connection.close(),
            // The child of a `fork` does not speak for its parent.
            None if self.world.is_inherited() => {}
            // The others wait for this worker's trainer to return, even if it never made a call.
            None => self.world.join(self.rank, session.checkpoint_dir.as_deref())?.close(),
        }
        Ok(())
    }

    /// Ends a session that the program left open, where it is unknown whether the worker failed.
    fn finish_with_warning(&self, session: InitSession) -> Result<()> {
        if self.world.size > 1 {
            report(format_args!(
                "warning: rank {} left without MV_ShutDown or RabitFinalize; it counts as \
                 finished, even if it failed",
                self.rank
            ));
        }
        self.finish(session)
    }
}

/// Whose `Init` function was called. A program may use both, which then share the session.
#[derive(Clone, Copy, PartialEq)]
pub enum Interface {
    Multiverso,
    Rabit,
}

#[derive(Default)]
pub struct InitSession {
    /// This and the updater hold for the tables that are made from now on.
    pub consistency: Consistency,
    pub updater: Updater,
    /// The worker's tables, by the handle that C code has.
    pub tables: BTreeMap<usize, TableInfo>,
    /// The global and local state that `RabitLoadCheckPoint` last gave its caller pointers into.
    pub loaded_state: [Vec<u8>; 2],
    /// The interfaces that have been initialised and not yet ended.
    pub interfaces: Vec<Interface>,
    checkpoint_dir: Option<PathBuf>,
    has_checkpointed: bool,
    /// The run is joined only when a call needs it, so that either `Init` can name the directory.
    connection: Option<Connection>,
}

/// A table that the worker has made.
#[derive(Clone, Copy)]
pub struct TableInfo {
    /// Its place in [`Handles::tables`].
    pub index: usize,
    pub shape: (usize, usize),
    pub kind: TableKind,
    pub consistency: Consistency,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TableKind {
    Array,
    Matrix,
}

impl InitSession {
    pub fn set_checkpoint_dir(&mut self, dir: PathBuf) -> Result<()> {
        let is_fixed = self.checkpoint_dir.is_some() || self.connection.is_some();
        ensure!(
            !is_fixed || self.checkpoint_dir.as_ref() == Some(&dir),
            "trainyard_checkpoint_dir cannot change once it is set or the workers have met; give it to the first Init"
        );
        self.checkpoint_dir = Some(dir);
        Ok(())
    }

    /// Notes that the worker takes a checkpoint. Rank 0 says once if a job of processes stores none.
    pub fn note_checkpoint(&mut self, world: &LocalWorkers, rank: usize) {
        let is_first = !std::mem::replace(&mut self.has_checkpointed, true);
        if is_first && rank == 0 && world.processes > 1 && self.checkpoint_dir.is_none() {
            warn(
                "RabitCheckPoint stores nothing, so this job cannot resume after a failure; give \
                 trainyard_checkpoint_dir=PATH to RabitInit",
            );
        }
    }

    /// The connection to the worker's trainer. The first call joins the run.
    pub fn connection(&mut self, world: &LocalWorkers, rank: usize) -> Result<Connection> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => world.join(rank, self.checkpoint_dir.as_deref())?,
        };
        Ok(self.connection.insert(connection).clone())
    }
}

/// Makes the calling thread, which is new, the worker of this rank, and runs `entry` in it.
pub fn run_as_worker(world: Arc<LocalWorkers>, rank: usize, entry: impl FnOnce()) -> Result<()> {
    HAS_THREAD_WORKERS.store(true, Ordering::SeqCst);
    let caller = CWorker::new(world, rank);
    THREAD_WORKER.with(|own| drop(own.set(caller.clone())));
    entry();
    let left_open = caller.session.lock().take();
    if let Some(session) = left_open {
        caller.finish_with_warning(session)?;
    }
    caller.world.leave(rank);
    Ok(())
}

/// A process that exits with its session open has finished only if its status is 0.
fn end_session_at_exit(status: Option<c_int>) {
    let Some(caller) = PROCESS_WORKER.get() else { return };
    let Some(session) = caller.session.lock().take() else { return };
    match status {
        Some(0) => or_exit("exit", || caller.finish(session)),
        None => or_exit("exit", || caller.finish_with_warning(session)),
        Some(status) => {
            if caller.world.size > 1 {
                report(format_args!(
                    "rank {} exited with status {status} before MV_ShutDown or RabitFinalize, so \
                     the job has failed",
                    caller.rank
                ));
            }
            // Dropping the session would let the trainer return, and the others train on. With the
            // run unfinished, MPI is not finalised, and the launcher ends the job.
            std::mem::forget(session);
        }
    }
}

/// Begins a session, or shares the one that the other interface began.
pub fn begin(interface: Interface, arguments: &InitArguments) -> Result<()> {
    let checkpoint_dir = arguments.checkpoint_dir()?;
    let caller = CWorker::of_thread().map_or_else(|| CWorker::of_process(arguments), Ok)?;
    let mut session = caller.session.lock();
    let session = session.get_or_insert_default();
    if let Some(dir) = checkpoint_dir {
        session.set_checkpoint_dir(dir)?;
    }
    session.interfaces.push(interface);
    Ok(())
}

/// Undoes [`begin`], if there is anything to undo. The session ends unless the other interface
/// still uses it.
pub fn end(interface: Interface) -> Result<()> {
    let Some(caller) = CWorker::current() else { return Ok(()) };
    let unused = caller.session.lock().take_if(|session| {
        session.interfaces.retain(|other| *other != interface);
        session.interfaces.is_empty()
    });
    unused.map_or(Ok(()), |session| caller.finish(session))
}

/// Gives `action` the caller's session, its world and its rank. The session is locked meanwhile, so
/// `action` must not wait for other workers.
pub fn with_session<T>(
    action: impl FnOnce(&mut InitSession, &LocalWorkers, usize) -> T,
) -> Result<T> {
    let caller = CWorker::current().context(NO_SESSION)?;
    let mut session = caller.session.lock();
    Ok(action(session.as_mut().context(NO_SESSION)?, &caller.world, caller.rank))
}

/// Whether the job has just this one worker, as far as can be told without a session.
pub fn is_only_worker() -> bool {
    !HAS_THREAD_WORKERS.load(Ordering::SeqCst)
        && PROCESS_WORKER.get().is_none_or(|caller| caller.world.size == 1)
        && launcher::check_started_alone(|_| None).is_ok()
}

/// Has the caller's trainer do `work`, and waits for the result.
pub fn on_trainer<T: Send + 'static>(
    work: impl AsyncFnOnce(&mut Handles) -> crate::Result<T> + Send + 'static,
) -> Result<T> {
    with_session(InitSession::connection)??.call(work)
}

/// The caller's rank. It fails only if there is no session, since a run has at most a million workers.
pub fn rank() -> Result<c_int> {
    with_session(|_, _, rank| rank as c_int)
}

pub fn world_size() -> Result<c_int> {
    with_session(|_, world, _| world.size as c_int)
}
