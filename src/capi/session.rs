//! One worker's state between `Init` and the matching end, and how a C call finds it.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::path::PathBuf;
use std::process;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Result;
use super::boundary::guard;
use super::world::{Line, Served, World};
use crate::{Consistency, Updater};

/// The seat of every thread that `trainyard_launch` did not start, and the process that made it.
static PROCESS: OnceLock<(Arc<Seat>, u32)> = OnceLock::new();

thread_local! {
    static LAUNCHED: OnceCell<Arc<Seat>> = const { OnceCell::new() };
}

/// A rank in a world, where one session follows another.
pub struct Seat {
    world: Arc<World>,
    rank: usize,
    session: Mutex<Option<Session>>,
}

pub struct Session {
    pub world: Arc<World>,
    pub rank: usize,
    pub consistency: Consistency,
    pub updater: Updater,
    /// By handle.
    pub tables: BTreeMap<usize, Opened>,
    /// The global and local state that `RabitLoadCheckPoint` last lent to its caller.
    pub loaded: [Vec<u8>; 2],
    /// The `Init` functions whose matching end is still to come.
    inits: Vec<&'static str>,
    checkpoint_dir: Option<PathBuf>,
    /// The run is joined only when a call needs it, so that either `Init` can name the directory.
    line: Option<Line>,
}

/// A table that the session has made.
#[derive(Clone, Copy)]
pub struct Opened {
    /// Among the trainer's tables.
    pub index: usize,
    pub shape: (usize, usize),
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Array,
    Matrix,
}

impl Session {
    fn line(&mut self) -> Result<Line> {
        let line = match self.line.take() {
            Some(line) => line,
            None => self.world.join(self.rank, self.checkpoint_dir.as_deref())?,
        };
        Ok(self.line.insert(line).clone())
    }
}

impl Seat {
    pub fn new(world: Arc<World>, rank: usize) -> Arc<Seat> {
        Arc::new(Seat { world, rank, session: Mutex::new(None) })
    }

    /// Makes this the seat of the calling thread, which is new, and runs `entry` in it.
    pub fn occupy(self: Arc<Self>, entry: impl FnOnce()) -> Result {
        LAUNCHED.with(|seat| drop(seat.set(self.clone())));
        entry();
        self.end_session()?;
        self.world.leave(self.rank);
        Ok(())
    }

    fn current() -> Option<Arc<Seat>> {
        // A program's exit handler may call in after the thread's locals are destroyed.
        let launched = LAUNCHED.try_with(|seat| seat.get().cloned()).ok().flatten();
        launched.or_else(|| PROCESS.get().map(|(seat, _)| seat.clone()))
    }

    fn of_process() -> Result<Arc<Seat>> {
        let world = World::of_process()?;
        let make = || {
            // SAFETY: the function takes nothing and does not unwind. Handlers run last first, so
            // this one ends the run before the one that `World::of_process` left finalises MPI.
            unsafe { libc::atexit(end_at_exit) };
            (Seat::new(world.clone(), world.first_rank), process::id())
        };
        Ok(PROCESS.get_or_init(make).0.clone())
    }

    /// Joins the run even if no call has, since the other workers wait for this one's return.
    fn end_session(&self) -> Result {
        let session = self.session.lock().take();
        if let Some(mut session) = session {
            session.line()?.close();
        }
        Ok(())
    }
}

extern "C" fn end_at_exit() {
    // The child of a `fork` has the handler, but none of the threads that it would wait for.
    if let Some((seat, _)) = PROCESS.get().filter(|(_, id)| *id == process::id()) {
        guard("exit", || seat.end_session());
    }
}

/// Begins a session, or shares the one that the other `Init` function began.
pub fn begin(init: &'static str, checkpoint_dir: Option<PathBuf>) -> Result {
    let seat = Seat::current().map_or_else(Seat::of_process, Ok)?;
    let mut session = seat.session.lock();
    let session = session.get_or_insert_with(|| Session {
        world: seat.world.clone(),
        rank: seat.rank,
        consistency: Consistency::Async,
        updater: Updater::add(),
        tables: BTreeMap::new(),
        loaded: Default::default(),
        inits: Vec::new(),
        checkpoint_dir: None,
        line: None,
    });
    if checkpoint_dir.is_some() && checkpoint_dir != session.checkpoint_dir {
        if session.checkpoint_dir.is_some() || session.line.is_some() {
            let why = "trainyard_checkpoint_dir cannot change once it is set or the workers have \
                       met; give it to the first Init";
            return Err(why.into());
        }
        session.checkpoint_dir = checkpoint_dir;
    }
    session.inits.push(init);
    Ok(())
}

/// Undoes `init`. The session ends unless the other `Init` function still holds it.
pub fn end(init: &str) -> Result {
    let is_last = with(|session| {
        if !session.inits.contains(&init) {
            return Err(format!("there is no {init} for it to end").into());
        }
        session.inits.retain(|other| *other != init);
        Ok(session.inits.is_empty())
    })?;
    Seat::current().filter(|_| is_last).map_or(Ok(()), |seat| seat.end_session())
}

/// Uses the caller's session. It is locked meanwhile, so `action` must not wait for other workers.
pub fn with<T>(action: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    let absent = "called before MV_Init or RabitInit, or after MV_ShutDown or RabitFinalize";
    let seat = Seat::current().ok_or(absent)?;
    action(seat.session.lock().as_mut().ok_or(absent)?)
}

/// Has the caller's trainer do `work`, and waits for the result.
pub fn ask<T: Send + 'static>(
    work: impl AsyncFnOnce(&mut Served) -> crate::Result<T> + Send + 'static,
) -> Result<T> {
    with(Session::line)?.ask(work)
}

pub fn rank() -> Result<c_int> {
    with(|session| Ok(session.rank.try_into()?))
}

pub fn world_size() -> Result<c_int> {
    with(|session| Ok(session.world.size.try_into()?))
}
