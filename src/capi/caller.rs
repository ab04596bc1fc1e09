//! The worker that the calling thread belongs to, and the beginning and end of its sessions.
//!
//! A thread that `trainyard_launch` started is a worker of its own. Every other thread belongs to
//! the one worker that the process is.

use std::cell::OnceCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::arguments::Arguments;
use super::failure::{Result, or_exit, report};
use super::run::Handles;
use super::session::{Interface, Session};
use super::world::World;
use crate::exit::at_exit;
use crate::launcher;

pub const NO_SESSION: &str =
    "called before MV_Init or RabitInit, or after MV_ShutDown or RabitFinalize";

static PROCESS_WORKER: OnceLock<Arc<Caller>> = OnceLock::new();
static HAS_THREAD_WORKERS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static THREAD_WORKER: OnceCell<Arc<Caller>> = const { OnceCell::new() };
}

/// The C side of a worker. It keeps its rank from one session to the next.
struct Caller {
    world: Arc<World>,
    rank: usize,
    session: Mutex<Option<Session>>,
}

impl Caller {
    fn new(world: Arc<World>, rank: usize) -> Arc<Caller> {
        Arc::new(Caller { world, rank, session: Mutex::new(None) })
    }

    fn of_thread() -> Option<Arc<Caller>> {
        // A program's exit handler may call in after the thread's locals are destroyed.
        THREAD_WORKER.try_with(|caller| caller.get().cloned()).ok().flatten()
    }

    fn current() -> Option<Arc<Caller>> {
        Caller::of_thread().or_else(|| PROCESS_WORKER.get().cloned())
    }

    /// The worker that the process is. The first call makes it.
    fn of_process(arguments: &Arguments) -> Result<Arc<Caller>> {
        let world = match PROCESS_WORKER.get() {
            Some(caller) => caller.world.clone(),
            None => World::of_process()?,
        };
        if world.size == 1 {
            launcher::check_started_alone(|name| arguments.lossy_value(name))?;
        }
        let make = || {
            // The newest handler runs first, so the run ends before MPI is finalised by the
            // handler that `World::of_process` registered.
            at_exit(end_session_at_exit);
            Caller::new(world.clone(), world.first_rank)
        };
        Ok(PROCESS_WORKER.get_or_init(make).clone())
    }

    fn take_session(&self) -> Option<Session> {
        self.session.lock().take()
    }

    /// Ends a session that the program left open, where it is unknown whether the worker failed.
    fn finish_with_warning(&self, session: Session) -> Result {
        if self.world.size > 1 {
            report(format_args!(
                "warning: rank {} left without MV_ShutDown or RabitFinalize; it counts as \
                 finished, even if it failed",
                self.rank
            ));
        }
        session.finish()
    }
}

/// Makes the calling thread, which is new, the worker of this rank, and runs `entry` in it.
pub fn run_as_worker(world: Arc<World>, rank: usize, entry: impl FnOnce()) -> Result {
    HAS_THREAD_WORKERS.store(true, Ordering::SeqCst);
    let caller = Caller::new(world, rank);
    THREAD_WORKER.with(|own| drop(own.set(caller.clone())));
    entry();
    if let Some(session) = caller.take_session() {
        caller.finish_with_warning(session)?;
    }
    caller.world.leave(rank);
    Ok(())
}

/// A process that exits with its session open has finished only if its status is 0.
fn end_session_at_exit(status: Option<c_int>) {
    let Some(caller) = PROCESS_WORKER.get() else { return };
    let Some(session) = caller.take_session() else { return };
    match status {
        Some(0) => or_exit("exit", || session.finish()),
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
pub fn begin(interface: Interface, arguments: &Arguments) -> Result {
    let checkpoint_dir = arguments.checkpoint_dir()?;
    let caller = Caller::of_thread().map_or_else(|| Caller::of_process(arguments), Ok)?;
    let mut session = caller.session.lock();
    let session = session.get_or_insert_with(|| Session::new(caller.world.clone(), caller.rank));
    if let Some(dir) = checkpoint_dir {
        session.set_checkpoint_dir(dir)?;
    }
    session.interfaces.push(interface);
    Ok(())
}

/// Undoes [`begin`], if there is anything to undo. The session ends unless the other interface
/// still uses it.
pub fn end(interface: Interface) -> Result {
    let Some(caller) = Caller::current() else { return Ok(()) };
    let unused = caller.session.lock().take_if(|session| {
        session.interfaces.retain(|other| *other != interface);
        session.interfaces.is_empty()
    });
    unused.map_or(Ok(()), Session::finish)
}

/// Uses the caller's session, if it has one. It is locked meanwhile, so `action` must not wait for
/// other workers.
pub fn try_with_session<T>(action: impl FnOnce(&mut Session) -> T) -> Option<T> {
    Caller::current()?.session.lock().as_mut().map(action)
}

/// [`try_with_session`], for calls that need a session.
pub fn with_session<T>(action: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    try_with_session(action).ok_or(NO_SESSION)?
}

pub fn has_session() -> bool {
    try_with_session(|_| ()).is_some()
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
    with_session(Session::connection)?.call(work)
}

pub fn rank() -> Result<c_int> {
    with_session(|session| Ok(session.rank.try_into()?))
}

pub fn world_size() -> Result<c_int> {
    with_session(|session| Ok(session.world.size.try_into()?))
}
