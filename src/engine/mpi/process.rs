//! The MPI thread, which lasts from the first `Cluster::mpi` until MPI is finalised.
//!
//! MPI can be initialised only once, and the thread that did so must finalise it. Usually that is this
//! thread, which need not be the program's first (MPI 4.1, section 11.2.1). It asks for the level
//! `Serialized`, since during a run the process's threads take turns. If the program has initialised
//! MPI itself, it must have allowed as much, and it may finalise MPI itself too.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::{mem, process, ptr, thread};

use mpi::environment::{self, Universe};
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use mpi::{Threading, ffi};
use parking_lot::{Mutex, MutexGuard};

use super::commands::{Backoff, Urgency};
use super::failure::{abort_job, checked};
use super::frame::ProcessReport;
use super::requests::{Channel, largest_tag};
use super::router::Router;
use super::session::Channels;
use crate::diagnosis::count;
use crate::error::{Error, Result};
use crate::exit::{at_exit, fail};

static PROCESS: OnceLock<Result<Process>> = OnceLock::new();

pub(crate) struct Process {
    pub rank: usize,
    pub size: usize,
    pub(super) channels: Channels,
    tasks: mpsc::Sender<MpiTask>,
    /// This is held during a run, so that the runs of one process take turns.
    turn: Mutex<()>,
    /// The operating system's id, by which the child of a `fork` knows that this is not its own.
    id: u32,
    initialised_by: Party,
    /// Whether the MPI thread has been told to end.
    has_left: AtomicBool,
}

/// Who initialises or finalises MPI.
#[derive(Clone, Copy, PartialEq)]
enum Party {
    Library,
    Program,
}

enum MpiTask {
    Do(Box<dyn FnOnce(Channel) + Send>),
    /// Wait until all processes are leaving, and end the thread, which then drops `done`.
    Leave {
        finalised_by: Party,
        done: mpsc::Sender<()>,
    },
}

impl Process {
    pub fn get() -> Result<&'static Process> {
        let process = PROCESS.get_or_init(Process::start).as_ref().map_err(Error::clone)?;
        if process.id != process::id() {
            return Err(Error::invalid(
                "this process is the child of a fork, and only its parent can use MPI",
            ));
        }
        if process.has_left.load(Ordering::SeqCst) {
            return Err(already_finalised());
        }
        Ok(process)
    }

    fn start() -> Result<Process> {
        let (started, start) = mpsc::channel();
        thread::Builder::new().name("trainyard-mpi".into()).spawn(move || match initialise() {
            Ok(universe) => serve(universe, &started),
            Err(error) => drop(started.send(Err(error))),
        })?;
        let process = start.recv().map_err(|_| Error::other("MPI could not be initialised"))??;
        at_exit(finalise_at_exit);
        Ok(process)
    }

    /// Ends the MPI thread, once every process is doing the same. No run may be in progress.
    fn leave(&self, finalised_by: Party) {
        self.has_left.store(true, Ordering::SeqCst);
        let (done, end) = mpsc::channel();
        let _ = self.tasks.send(MpiTask::Leave { finalised_by, done });
        let _ = end.recv();
    }

    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(Channel) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (answer, answers) = mpsc::channel();
        let _ = self.tasks.send(MpiTask::Do(Box::new(move |all| drop(answer.send(work(all))))));
        answers
    }

    /// Waits for this process's other runs to end, and for all processes to start this one.
    pub(super) fn begin_run(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = self.turn.lock();
        match self.ask(|all| count_starters(all, true)).recv().unwrap_or(0) {
            present if present == self.size => Ok(turn),
            present => Err(Error::other(format!(
                "only {} of {} started this run, and the others have exited; every process must make the same runs",
                count(present, "MPI rank"),
                self.size
            ))),
        }
    }

    /// Has the MPI thread take its part in the run. Its answer is every process's report.
    pub(super) fn carry(&self, router: Arc<Router>) -> mpsc::Receiver<Vec<ProcessReport>> {
        let subscriber = tracing::dispatcher::get_default(Clone::clone);
        self.ask(move |_| {
            tracing::dispatcher::with_default(&subscriber, || router.progress.poll_until_over())
        })
    }
}

fn already_finalised() -> Error {
    Error::invalid("MPI has been finalised, and cannot be started again in this process")
}

/// Returns `None` if the program has initialised MPI, in a way that this thread can share.
fn initialise() -> Result<Option<Universe>> {
    if environment::is_finalized() {
        return Err(already_finalised());
    }
    match mpi::initialize_with_threading(Threading::Serialized) {
        Some((universe, level)) if level >= Threading::Serialized => Ok(Some(universe)),
        Some(_) => Err(Error::other("this MPI does not allow calls from more than one thread")),
        None if environment::threading_support() >= Threading::Serialized => Ok(None),
        None => Err(Error::invalid(
            "the program has initialised MPI for one thread only, but trainyard calls MPI from a \
             thread of its own; use MPI_Init_thread with MPI_THREAD_SERIALIZED or \
             MPI_THREAD_MULTIPLE, or leave the initialising to trainyard",
        )),
    }
}

/// The body of the MPI thread. It sends the `Process` to `started`, and then does its tasks.
fn serve(universe: Option<Universe>, started: &mpsc::Sender<Result<Process>>) {
    let world = SimpleCommunicator::world();
    let communicators = [(); 3].map(|()| Channel::open());
    let [frames, attachments, slices] = communicators;
    watch_for_finalize();
    let (tasks, queue) = mpsc::channel();
    let _ = started.send(Ok(Process {
        rank: world.rank() as usize,
        size: world.size() as usize,
        channels: Channels { frames, attachments, slices, largest_tag: largest_tag() },
        tasks,
        turn: Mutex::new(()),
        id: process::id(),
        initialised_by: if universe.is_some() { Party::Library } else { Party::Program },
        has_left: AtomicBool::new(false),
    }));
    for task in queue {
        match task {
            MpiTask::Do(work) => {
                catch_unwind(AssertUnwindSafe(|| work(frames))).unwrap_or_else(|_| abort_job())
            }
            MpiTask::Leave { finalised_by, done } => {
                // Finalising is collective. Until all are leaving, turn away those that start a
                // run.
                while count_starters(frames, false) > 0 {}
                for channel in communicators {
                    // SAFETY: the process has left, so no run uses them again.
                    unsafe { channel.close() };
                }
                // Dropping the universe is what finalises MPI.
                match finalised_by {
                    Party::Library => drop(universe),
                    Party::Program => mem::forget(universe),
                }
                return drop(done);
            }
        }
    }
}

/// Waits until every process starts a run or exits, and returns how many start one.
fn count_starters(all: Channel, starts_run: bool) -> usize {
    let mut backoff = Backoff::default();
    let wait = || {
        if let Some(nap) = backoff.nap(Urgency::Low) {
            thread::sleep(nap);
        }
    };
    all.sum(starts_run.into(), wait) as usize
}

/// An exit in the middle of a run does not finalise, which makes the launcher end the whole job.
fn finalise_at_exit(status: Option<c_int>) {
    let Ok(process) = Process::get() else { return };
    let Some(_turn) = process.turn.try_lock() else { return };
    match process.initialised_by {
        Party::Library => process.leave(Party::Library),
        // The other processes may be waiting in the program's own MPI calls, and would never leave.
        Party::Program if status.is_some_and(|status| status != 0) => {}
        // Multiverso's `MV_ShutDown` finalises MPI whoever initialised it, so programs rely on that.
        Party::Program => {
            process.leave(Party::Program);
            // SAFETY: MPI is initialised, and the MPI thread has ended.
            unsafe { ffi::MPI_Finalize() };
        }
    }
}

/// Has [`before_finalize`] called if the program finalises MPI. The standard's way to ask for that
/// is an attribute of `MPI_COMM_SELF`, which `MPI_Finalize` deletes before it does anything else.
fn watch_for_finalize() {
    unsafe extern "C" fn never_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a valid pointer for the answer.
        unsafe { is_copied.write(0) };
        ffi::MPI_SUCCESS as c_int
    }
    extern "C" fn delete(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        before_finalize();
        ffi::MPI_SUCCESS as c_int
    }
    let mut key = 0;
    // SAFETY: MPI is initialised, and the callbacks use none of the null pointers.
    unsafe {
        checked!(MPI_Comm_create_keyval(Some(never_copy), Some(delete), &mut key, ptr::null_mut()));
        checked!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()));
        checked!(MPI_Comm_free_keyval(&mut key));
    }
}

fn before_finalize() {
    // When it is this library that finalises, the process has left already.
    let Ok(process) = Process::get() else { return };
    if let Some(_turn) = process.turn.try_lock() {
        return process.leave(Party::Program);
    }
    // This is also how mpi4py exits after an exception, so the worker must not count as finished.
    let what = "called MPI_Finalize in the middle of a run";
    fail(format_args!("rank {} {what}, so the job has failed", process.rank))
}
