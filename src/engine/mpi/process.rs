//! The one thread that talks to MPI, from the first `Cluster::mpi` until the process exits.
//!
//! MPI can be initialised only once. At the level `Funneled` all calls, finalising included, must
//! come from the thread that initialised it, which need not be the program's first (MPI 4.1,
//! section 11.2.1).

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use parking_lot::{Mutex, MutexGuard};

use super::frame::Report;
use super::node::Node;
use super::session::{self, Order};
use crate::diagnosis::count;
use crate::error::{Error, Result};

static PROCESS: OnceLock<Result<Process>> = OnceLock::new();

pub(crate) struct Process {
    pub rank: usize,
    pub size: usize,
    tasks: mpsc::Sender<Task>,
    /// Held during a run.
    turn: Mutex<()>,
}

enum Task {
    Do(Box<dyn FnOnce(&Channels) + Send>),
    /// Finalise, and say so by dropping this.
    Exit(mpsc::Sender<()>),
}

/// Separate communicators, so that a probe for frames never meets a slice of an exchange.
pub(super) struct Channels {
    pub frames: SimpleCommunicator,
    pub slices: SimpleCommunicator,
}

impl Process {
    pub fn get() -> Result<&'static Process> {
        PROCESS.get_or_init(Process::start).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Process> {
        let ((tasks, queue), (started, start)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new()
            .name("trainyard-mpi".into())
            .spawn(move || serve(&started, &queue))?;
        let (rank, size) =
            start.recv().map_err(|_| Error::other("MPI could not be initialised"))??;
        // SAFETY: the function takes nothing, does not unwind, and lives as long as the process.
        unsafe { libc::atexit(finalise) };
        Ok(Process { rank, size, tasks, turn: Mutex::new(()) })
    }

    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Channels) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (answer, answers) = mpsc::channel();
        let _ =
            self.tasks.send(Task::Do(Box::new(move |channels| drop(answer.send(work(channels))))));
        answers
    }

    /// Waits for this process's other runs to end, and for all processes to start this one.
    pub(super) fn begin_run(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = self.turn.lock();
        match self.ask(|channels| roll_call(channels, true)).recv().unwrap_or(0) {
            present if present == self.size => Ok(turn),
            present => Err(Error::other(format!(
                "only {} of {} started this run, and the others have exited; every process must make the same runs",
                count(present, "MPI rank"),
                self.size
            ))),
        }
    }

    /// Has the MPI thread carry the run's frames. Its answer is every process's report.
    pub(super) fn carry(
        &self,
        node: Arc<Node>,
        orders: mpsc::Receiver<Order>,
    ) -> mpsc::Receiver<Vec<Report>> {
        let subscriber = tracing::dispatcher::get_default(Clone::clone);
        self.ask(move |channels| {
            tracing::dispatcher::with_default(&subscriber, || {
                session::run(&node, channels, &orders)
            })
        })
    }
}

fn serve(started: &mpsc::Sender<Result<(usize, usize)>>, tasks: &mpsc::Receiver<Task>) {
    let universe = match mpi::initialize_with_threading(Threading::Funneled) {
        Some((universe, level)) if level >= Threading::Funneled => universe,
        Some(_) => {
            return drop(
                started
                    .send(Err(Error::other("this MPI does not allow a process to have threads"))),
            );
        }
        None => {
            return drop(started.send(Err(Error::invalid(
                "MPI is initialised already; trainyard must be the one to do that",
            ))));
        }
    };
    let world = universe.world();
    let channels = Channels { frames: world.duplicate(), slices: world.duplicate() };
    let _ = started.send(Ok((world.rank() as usize, world.size() as usize)));
    for task in tasks {
        match task {
            // The other processes would wait for this one for ever.
            Task::Do(work) => catch_unwind(AssertUnwindSafe(|| work(&channels)))
                .unwrap_or_else(|_| world.abort(101)),
            Task::Exit(done) => {
                // Finalising is collective. Until all are leaving, turn away those that start a
                // run.
                while roll_call(&channels, false) > 0 {}
                return drop((channels, universe, done));
            }
        }
    }
}

/// Waits until every process starts a run or exits, and returns how many start one.
fn roll_call(channels: &Channels, starts_run: bool) -> usize {
    let (own, mut present) = (u32::from(starts_run), 0u32);
    mpi::request::scope(|scope| {
        let mut request = channels.frames.immediate_all_reduce_into(
            scope,
            &own,
            &mut present,
            SystemOperation::sum(),
        );
        let mut backoff = Backoff::default();
        while let Err(pending) = request.test() {
            request = pending;
            backoff.nap(false).into_iter().for_each(thread::sleep);
        }
    });
    present as usize
}

/// An exit in the middle of a run does not finalise, which makes the launcher end the whole job.
extern "C" fn finalise() {
    if let Some(Ok(process)) = PROCESS.get()
        && let Some(_turn) = process.turn.try_lock()
    {
        let (done, end) = mpsc::channel();
        let _ = process.tasks.send(Task::Exit(done));
        let _ = end.recv();
    }
}

/// MPI has no wait that leaves the processor free, so the thread polls, less often the longer it is
/// idle.
#[derive(Default)]
pub(super) struct Backoff(Option<Instant>);

impl Backoff {
    const SPIN: Duration = Duration::from_micros(200);
    /// A long message may move only while its sender is in MPI.
    const SPIN_WHILE_SENDING: Duration = Duration::from_millis(100);
    const LONGEST_NAP: Duration = Duration::from_millis(2);

    /// How long to sleep; at first it only yields.
    pub fn nap(&mut self, is_sending: bool) -> Option<Duration> {
        let idle = self.0.get_or_insert_with(Instant::now).elapsed();
        if idle < if is_sending { Self::SPIN_WHILE_SENDING } else { Self::SPIN } {
            thread::yield_now();
            return None;
        }
        Some((idle / 8).min(if is_sending { Self::SPIN } else { Self::LONGEST_NAP }))
    }
}
